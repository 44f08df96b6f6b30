import io
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import cudaep as library
from cudaep.cli import compare, doctor
from cudaep.graph.files import File
from tests.clients import require
from tests.generation.decoders import decoder
from tests.generation.test_text import TEMPLATE, byte_tokenizer, write
from tests.models import model
from tests.observe import layers


@pytest.mark.parametrize("limit", ["6MiB", "6 mib", "0.0059G", "6.3 mb"])
def test_inspect_foretells_the_placement_with_no_device_and_no_weights_read(cudaep, limit, monkeypatch):
    onnx.save(layers.layers(), "layers.onnx", save_as_external_data=True, location="weights")
    with library.Session("layers.onnx", memory_limit=limit) as session:
        metrics = session.metrics()
    read, read_into = [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda file, to, at: read.append(len(to)) or read_into(file, to, at))
    monkeypatch.setenv("CUDAEP_DEVICE", "cuda:99")
    result = cudaep("inspect", "layers.onnx", "--memory-limit", limit, "--json").json
    placed = result["memory"]["placed_bytes"]
    assert (placed["keep"], placed["stream"]) == (metrics.resident_bytes, metrics.streamed_bytes)
    assert (result["weight_bytes"], result["operators"]["MatMul"]) == (8 << 20, 8)
    assert result["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["N", 512]}]
    assert sum(read) < 64 << 10


def test_inspect_says_what_does_not_fit_or_cannot_run(cudaep):
    onnx.save(layers.layers(), "layers.onnx")
    result = cudaep("inspect", "layers.onnx", "--memory-limit=6M", "--dim", "N=4096")
    assert result.code == 1 and "does not fit a limit of 6.0 MiB" in result.out
    assert "axis 1 must be 512" in cudaep("inspect", "layers.onnx", "--shape", "x=1,2").err
    graph = model("(float[N] x) => (y) { a = com.microsoft.Absent(x)  y = com.microsoft.Unheard(x, a) }")
    onnx.save(graph, "odd.onnx")
    result, refusal = cudaep("inspect", "odd.onnx"), cudaep("run", "odd.onnx")
    assert result.code == 1 and "node 'a' (com.microsoft.Absent)" in result.out and "node 'y'" in result.out
    assert refusal.code == 1 and refusal.err.count("\n") == 1 and "Absent" in refusal.err


def test_inspect_takes_a_model_whose_shapes_depend_on_values(cudaep):
    onnx.save(model("(float[N] x) => (y) { i = NonZero(x)  y = Neg(i) }"), "seam.onnx")
    result = cudaep("inspect", "seam.onnx")
    assert result.code == 0 and "depends on the inputs" in result.out


def test_bench_times_replays_and_writes_what_it_is_asked_for(cudaep):
    words = "bench", "scale.onnx", "--seconds", "0", "--profile"
    result = cudaep(*words, "--trace", "trace.json", "--report", "report.html", "--json").json
    assert result["repeatable"] and 0 < result["median_microseconds"] <= result["p99_microseconds"]
    assert (result["metrics"]["captures"], result["metrics"]["fallbacks"]) == (1, 0)
    assert result["metrics"]["replays"] >= result["calls"] >= 3
    assert any("Mul" in step["label"] for step in result["profile"]["steps"])
    assert (
        json.loads(Path("trace.json").read_text())["traceEvents"]
        and "<h1>scale</h1>" in Path("report.html").read_text()
    )
    assert "the same, bit for bit" in cudaep(*words).out


def test_compare_tells_whether_the_answers_agree(cudaep):
    require("onnxruntime")
    result = cudaep("compare", "scale.onnx", "--seconds", "0", "--json")
    assert result.code == 0 and result.json["agree"] and result.json["outputs"]["y"]["largest"] == 0
    assert result.json["speed_up"] == pytest.approx(
        result.json["onnxruntime"]["median_microseconds"] / result.json["cudaep"]["median_microseconds"]
    )
    onnx.save(model("(float[64] x) => (float[64] y) { y = Erf(x) }"), "erf.onnx")
    np.save("x.npy", np.linspace(-2, 2, 64))
    strict = cudaep("compare", "erf.onnx", "--seconds=0", "-i", "x.npy", "--tolerance", "0")
    largest = float(strict.out.split("\ny ")[1].split()[0])
    assert largest < 1e-6 and (strict.code, "DIFFER" in strict.out) == (largest > 0, largest > 0)


@pytest.mark.parametrize(
    ("ours", "theirs", "agrees"),
    [
        ([1.0, np.nan, -np.inf], [1.001, np.nan, -np.inf], True),
        ([1.0, 2.0], [1.0, 2.1], False),
        ([1.0, np.nan], [1.0, 0.0], False),
        ([np.inf], [-np.inf], False),
        ([2**53 + 1], [2**53], False),
        ([[1.0]], [1.0], False),
        ([], [], True),
    ],
)
def test_what_counts_as_agreement(ours, theirs, agrees):
    assert compare.difference(np.array(ours), np.array(theirs), 0.01).agrees is agrees


def test_generate_streams_what_a_generator_gives(cudaep, tmp_path, monkeypatch):
    require("tokenizers")
    (folder := tmp_path / "chat").mkdir()
    (folder / "model.onnx").write_bytes(decoder("grouped"))
    config = {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": "</s>"}
    write(folder, tokenizer=byte_tokenizer(), tokenizer_config=config)
    with library.Generator(folder) as generator:
        text = "".join(generator.generate("a\nb", 5))
        messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]
        reply = generator.chat(messages, 5, temperature=1.0, seed=3)
        reply = "".join(reply), reply.tokens
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfa\r\nb\r\n")))
    assert cudaep("generate", "chat", "-n", 5).out == text + "\n"
    result = cudaep("generate", "chat", "-n5", "-p", "a", "--system=s", "--temperature=1", "--seed=3", "--json").json
    assert (result["text"], result["tokens"]) == reply
    assert result["metrics"]["generated_tokens"] == len(reply[1])
    assert "but there is --prompt" in cudaep("generate", "chat", "a").err
    refusal = cudaep("generate", "chat", "-p", "a", "--top-p", "7")
    assert refusal.code == 2 and "top_p=7" in refusal.err


def test_doctor_tries_the_device_and_says_what_to_install(cudaep, monkeypatch):
    result = cudaep("doctor", "--json")
    checks = {check["name"]: check for check in result.json["checks"]}
    assert result.code == 0 and "GB/s" in checks["link"]["detail"] and checks["a small model"]["status"] == "ok"
    monkeypatch.setattr(doctor, "_library", lambda *_: 1 / 0)
    result = cudaep("doctor", "--device", "cuda:99")
    assert result.code == 1 and "pip install nvidia-cublas" in result.out and "failed  cuda:99" in result.out


def test_made_up_inputs_have_the_sizes_that_a_decoders_nodes_fix(cudaep):
    proto = onnx.load_from_string(decoder("grouped"))
    names = {"new": "sequence_length", "past": "past_sequence_length", "total": "total_sequence_length"}
    for size in (size for info in proto.graph.input for size in info.type.tensor_type.shape.dim if size.dim_param):
        size.dim_param = names.get(size.dim_param, size.dim_param)
    onnx.save(proto, "decoder.onnx")
    sizes = "--dim", "sequence_length=3", "--dim", "past_sequence_length=5"
    assert cudaep("run", "decoder.onnx", *sizes, "--json").json["outputs"]["new_k0"]["shape"] == [1, 1, 8, 16]
    shapes = cudaep("inspect", "decoder.onnx", *sizes, "--json").json["memory"]["shapes"]
    assert (shapes["attention_mask"], shapes["old_k0"]) == ([1, 8], [1, 1, 5, 16])
