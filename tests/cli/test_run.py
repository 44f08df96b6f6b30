import json
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.cli.files import COUNTS, X, Y, scaling
from tests.models import model

BOTH = {"x": X.tolist(), "counts": COUNTS.tolist()}


@pytest.fixture
def files(cudaep):
    np.save("x.npy", X)
    np.save("x as saved.npy", np.asfortranarray(X.astype(">f8")))
    np.save("counts.npy", COUNTS.astype(np.int32))
    np.savez_compressed("both.npz", x=X, counts=COUNTS)
    Path("both.json").write_text(json.dumps(BOTH))
    Path("notepad.json").write_text(json.dumps(BOTH, indent=1), "utf-8-sig", newline="\r\n")
    Path("powershell.txt").write_text(json.dumps(BOTH), "utf-16")
    Path("counts.json").write_text("[1.0, 10]")
    np.save("wide.npy", np.zeros((2, 3)))
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-3])
    Path("halves.json").write_text("[1.5, 2]")
    Path("ragged.json").write_text("[[1, 2], [3]]")
    Path("huge.json").write_text("[[1, 2], [3, 1e300]]")


@pytest.mark.parametrize(
    "inputs",
    [
        ["both.npz"],
        ["both.json"],
        ["notepad.json"],
        ["powershell.txt"],
        ["x=x.npy", "counts=counts.json"],
        ["x=x as saved.npy", "counts=counts.npy"],
        ["x=both.npz", "counts=both.json"],
    ],
)
def test_files_as_people_save_them_give_one_answer(cudaep, files, inputs):
    result = cudaep("run", "scale.onnx", "--json", *(f"--input={each}" for each in inputs))
    assert (result.code, result.err) == (0, "")
    assert result.json["outputs"]["y"] == {"dtype": "float32", "shape": [2, 2], "values": Y}


def test_outputs_are_saved_or_glimpsed(cudaep, files):
    result = cudaep("run", ".", "-i", "both.npz", "-o", "out.npz")
    assert result.out.splitlines()[0].split() == ["y", "float32", "[2,", "2]", "1", "2", "30", "45"]
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {"y": Y, "file": [-1, -10]}
    cudaep("run", ".", "-i", "both.npz", "-o", "y.npy", "--only", "y")
    assert np.load("y.npy").tolist() == Y


def test_bfloat16_and_infinities_survive_the_files(cudaep):
    onnx.save(model("(bfloat16[2] x) => (y) { y = Reciprocal(x) }"), "narrow.onnx")
    np.save("x.npy", np.array([0, 4], ml_dtypes.bfloat16))
    cudaep("run", "narrow.onnx", "-i", "x.npy", "-o", "y.json")
    assert json.loads(Path("y.json").read_text()) == {"y": ["Infinity", 0.25]}
    cudaep("run", "narrow.onnx", "-i", "x=y.json", "-o", "back.npy")
    assert np.load("back.npy").tolist() == [0, 4]


def test_random_inputs_follow_the_sizes_that_are_given(cudaep, files):
    def shape(*words):
        return cudaep("run", "scale.onnx", "--json", *words).json["outputs"]["y"]["shape"]

    assert shape() == [1, 2]
    assert shape("--dim", "batch=5") == shape("--shape", "x=5x2") == shape("--shape", "x=[5, 2]") == [5, 2]
    assert shape("-i", "counts=counts.npy", "--random") == [2, 2]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--memory-limt", "1G"], "no option '--memory-limt', but there is --memory-limit"),
        (["--memory-limit", "8 gigs"], "'8 gigs'"),
        (["--device", "gpu"], "'gpu'"),
        (["--seed", "-1"], "'-1' is not a whole number"),
        (["--dim", "bach=2"], "no dimension 'bach'. Did you mean 'batch'?"),
        (["--dim", "batch=two"], "'batch=two'"),
        (["--dim", "batch=99999999999"], "cannot be made up"),
        (["--only", "z"], "no output 'z'"),
        (["-o", "absent/y.npz"], "absent/y.npz"),
        (["-o", "y.npy"], "--only"),
        (["-i", "absent.npy"], "absent.npy cannot be read"),
        (["-i", "x.npy"], "say which input"),
        (["-i", "z=x.npy"], "no input 'z'"),
        (["-i", "x=x.npy"], "'counts' is in no file"),
        (["-i", "x=x.npy", "-i", "both.npz"], "'x' is given twice"),
        (["-i", "x=wide.npy", "--random"], "'x' has shape [2, 3], but the model takes [batch, 2]"),
        (["-i", "x=objects.npy"], "objects.npy is not"),
        (["-i", "x=cut.npy"], "cut.npy is not"),
        (["-i", "x=scale.onnx"], "scale.onnx is not"),
        (["-i", "x=ragged.json"], "unequal length"),
        (["-i", "x=huge.json"], "1e+300, which does not fit float32"),
        (["-i", "counts=halves.json"], "1.5, which does not fit int64"),
    ],
)
def test_bad_input_gets_one_line_that_names_it(cudaep, files, words, named):
    result = cudaep("run", "scale.onnx", *words)
    [line] = (line for line in result.err.splitlines() if not line.startswith("Random inputs"))
    assert (result.code, result.out) == (2, "") and named in line


def test_made_up_inputs_that_the_model_refuses_are_blamed(cudaep):
    onnx.save(model("(int64[1, N] ids) => (y) { y = Gather(table, ids) }", table=np.ones(3, np.float32)), "few.onnx")
    Path("ids.json").write_text("[[7]]")
    assert "made up: give their sizes with --shape" in cudaep("run", "few.onnx").err
    given = cudaep("run", "few.onnx", "-i", "ids.json").err
    assert "index 7" in given and "made up" not in given


def test_names_cannot_command_the_terminal(cudaep):
    graph = model("(float[1] x) => (y) { y = Neg(x) }")
    graph.graph.node[0].output[0] = graph.graph.output[0].name = "\x1b[2J\ny"
    onnx.save(graph, "odd.onnx")
    assert cudaep("run", "odd.onnx").out.startswith("\\x1b[2J\\ny  float32")
    assert "\x1b" not in cudaep("inspect", "odd.onnx").out + cudaep("bench", "odd.onnx", "--profile", "--seconds=0").out


@pytest.fixture
def hub(cudaep, tmp_path, monkeypatch):
    """Stands in for the hub, with the folders in store/ as its repositories."""
    store, cache = tmp_path / "store", tmp_path / "cache"

    def download(repository, name, revision):
        if not (store / repository / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(f"no {name}\nand more")
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(store / repository / name, cache / name))

    def listing(repository, revision):
        if not (store / repository).exists():
            raise huggingface_hub.errors.EntryNotFoundError("404 Client Error")
        return sorted(str(path.relative_to(store / repository)) for path in (store / repository).rglob("*"))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
    for name in "one/onnx/model.onnx", "one/onnx/model_q4.onnx", "two/a.onnx", "two/b.onnx":
        (path := store / "acme" / name).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(scaling(), path, save_as_external_data=True, location=f"{path.stem}.bin", size_threshold=0)
    return cache


def test_a_name_on_the_hub_brings_one_model_with_its_data(cudaep, files, hub):
    assert cudaep("run", "acme/one", "-i", "both.npz", "--json").json["outputs"]["y"]["values"] == Y
    assert sorted(path.name for path in (hub / "onnx").iterdir()) == ["model.bin", "model.onnx"]
    assert cudaep("run", "acme/two/b.onnx").code == 0


@pytest.mark.parametrize(
    ("name", "held", "brought"),
    [
        ("", "decoder_model decoder_model_merged", "decoder_model_merged"),
        ("", "decoder_model decoder_model_merged encoder_model", "decoder_model_merged encoder_model"),
        ("/decoder_with_past_model.onnx", *["decoder_model decoder_with_past_model encoder_model"] * 2),
    ],
)
def test_generate_brings_the_parts_of_an_export(cudaep, hub, monkeypatch, name, held, brought):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: None)
    (folder := hub.parent / "store/acme/parts").mkdir()
    for part in held.split():
        onnx.save(scaling(), folder / f"{part}.onnx")
    cudaep("generate", f"acme/parts{name}", "-p", "a")
    assert sorted(path.stem for path in hub.iterdir()) == brought.split()


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("acme/two", "several models. Add one to its name: a.onnx, b.onnx"),
        ("acme/three", "acme/three is no path, and the Hugging Face hub did not give it: 404"),
        ("acme/two/c.onnx", "no c.onnx."),
        ("acme/absent.onnx", "acme/absent.onnx does not exist"),
        ("store/absent", "store/absent does not exist"),
    ],
)
def test_an_unknown_model_gets_one_line(cudaep, hub, name, named):
    result = cudaep("run", name)
    assert result.code == 2 and named in result.err and result.err.count("\n") == 1


def test_a_closed_pipe_ends_it_quietly(cudaep):
    command = [sys.executable, "-m", "cudaep", "inspect", "scale.onnx"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_the_data_of_constants_in_subgraphs_is_brought_too(cudaep, hub):
    branch = "b () => (float[2] v) { v = Constant<value = float[2] {0, 0}>() }"
    proto = model(f"(bool x) => (y) {{ y = If<then_branch = {branch}, else_branch = {branch}>(x) }}")
    for attribute in proto.graph.node[0].attribute:
        attribute.g.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32([3, 4])))
    path = hub.parent / "store/acme/two/c.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="c.bin", size_threshold=0, convert_attribute=True)
    assert cudaep("run", "acme/two/c.onnx", "--json").json["outputs"]["y"]["values"] == [3, 4]


def test_a_size_that_the_shell_has_split(cudaep, files):
    for words in ("--memory-limit", "8", "gb", "scale.onnx"), ("scale.onnx", "--memory-limit=8", "GB"):
        assert cudaep("inspect", *words, "--json").json["memory"]["limit_bytes"] == 8 * 10**9


def test_files_that_are_damaged_or_say_two_things(cudaep, files):
    np.savez_compressed("damaged.npz", x=X, counts=COUNTS)
    with open("damaged.npz", "r+b") as file:
        file.seek(60)
        file.write(b"\xff" * 20)
    with open("twice.json", "w") as file:
        file.write('{"x": [1], "x": [2]}')
    for name, reason in ("damaged.npz", "decompressing"), ("twice.json", "'x' is given twice"):
        result = cudaep("run", "scale.onnx", "-i", name)
        assert result.code == 2 and reason in result.err and result.err.count("\n") == 1


def test_no_report_is_written_over_a_model(cudaep, files):
    assert "end it in .html" in cudaep("bench", "scale.onnx", "--report", "scale.onnx").err
    assert cudaep("run", "scale.onnx").code == 0


def test_generate_brings_a_tokenizer_that_lies_beside_the_model(cudaep, hub, monkeypatch):
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *_, allow_patterns, **__: asked.extend(allow_patterns)
    )
    cudaep("generate", "acme/one", "-p", "a")
    assert {"tokenizer.json", "onnx/tokenizer.json"} <= set(asked)
