import os
import time

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from cudaep.errors import ModelError
from cudaep.graph import files
from cudaep.graph.read import identity, open_model

WEIGHT = np.arange(12, dtype=np.float32)


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def save(path, **entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[12], data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    output = helper.make_tensor_value_info("w", TensorProto.FLOAT, [12])
    return write(path, helper.make_model(helper.make_graph([], "g", [], [output], [tensor])).SerializeToString())


def weight(opened):
    return opened.model.constants["w"].read().tolist()


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "data", WEIGHT.tobytes())
    return save(tmp_path / "model.onnx", location="data")


def test_subfolders_unaligned_offsets_gaps_and_hard_links(tmp_path):
    write(tmp_path / "elsewhere", b"gap" + WEIGHT.tobytes() + b"tail")
    path = save(tmp_path / "m/model.onnx", location="./sub/data", offset=3)
    (tmp_path / "m/sub").mkdir()
    os.link(tmp_path / "elsewhere", tmp_path / "m/sub/data")
    assert weight(open_model(path)) == WEIGHT.tolist()


@pytest.mark.parametrize("stores", [("repo/blobs",) * 2, ("repo/blobs/aa", "repo/blobs/bb"), ("blobs/aa", "blobs/bb")])
def test_hugging_face_snapshots(stores, tmp_path):
    snapshot = tmp_path / "repo/snapshots/0123/onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(save(tmp_path / stores[0] / "1", location="data"))
    (snapshot / "data").symlink_to(write(tmp_path / stores[1] / "2", WEIGHT.tobytes()))
    opened = open_model(snapshot.parent)
    assert weight(opened) == WEIGHT.tolist()
    (snapshot / "data").unlink()
    (snapshot / "data").symlink_to(write(tmp_path / "other", WEIGHT.tobytes()))
    assert opened.changed()
    with pytest.raises(ModelError, match="outside the model's folder"):
        open_model(snapshot)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "{root}/outside"}, "not accepted"),
        ({"location": "../outside"}, "not accepted"),
        ({}, "not accepted"),
        ({"location": "link"}, "outside the model's folder"),
        ({"location": "up/outside"}, "outside the model's folder"),
        ({"location": "pipe"}, "not a regular file"),
        ({"location": "."}, "not a regular file"),
        ({"location": "absent"}, "does not exist"),
        ({"location": "pointer"}, "git lfs pull"),
        ({"location": "data", "offset": 1}, "past the end"),
        ({"location": "data", "offset": -4}, "no count of bytes"),
        ({"location": "data", "length": 44}, "has 44 bytes"),
    ],
)
def test_bad_references_are_refused_and_leave_nothing_open(entries, message, tmp_path):
    folder = write(tmp_path / "m/data", WEIGHT.tobytes()).parent
    (folder / "link").symlink_to(write(tmp_path / "outside", WEIGHT.tobytes()))
    (folder / "up").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    write(folder / "pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 48\n")
    path = save(folder / "model.onnx", **{key: str(value).format(root=tmp_path) for key, value in entries.items()})
    with pytest.raises(ModelError, match=f"tensor 'w': .*{message}"):
        open_model(path)
    open_paths = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    assert not [name for name in open_paths if name.startswith(str(tmp_path))]


def test_a_model_in_memory_needs_a_folder(path):
    for graph in (path.read_bytes(), onnx.load(path, load_external_data=False)):
        with pytest.raises(ModelError, match="data_folder"):
            open_model(graph)
        assert weight(open_model(graph, path.parent)) == WEIGHT.tolist()


def test_an_ir_model_keeps_its_ranges_and_its_folder(path, tmp_path):
    ir = pytest.importorskip("onnx_ir")
    opened = open_model(ir.load(path))
    assert isinstance(opened.model.constants["w"].source, files.File)
    assert weight(opened) == WEIGHT.tolist()
    assert identity(ir.load(path)) != identity(ir.load(save(tmp_path / "other/model.onnx", location="data")))


@pytest.mark.parametrize("name", ["data", "model.onnx"])
def test_an_immediate_rewrite_of_the_same_size_and_mtime_is_noticed(name, path):
    file = path.with_name(name)
    for _ in range(5):
        opened, before = open_model(path), file.stat()
        assert not opened.changed()
        file.write_bytes(file.read_bytes())
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert opened.changed()


def test_a_young_file_with_whole_second_timestamps_counts_as_changed(path, monkeypatch):
    def in_whole_seconds(stat):
        def rounded(*arguments, **keywords):
            status = stat(*arguments, **keywords)
            times = {name: getattr(status, name) // 10**9 * 10**9 for name in ("st_mtime_ns", "st_ctime_ns")}
            return os.stat_result(tuple(status), times)

        return rounded

    monkeypatch.setattr(os, "stat", in_whole_seconds(os.stat))
    monkeypatch.setattr(os, "fstat", in_whole_seconds(os.fstat))
    now = path.stat().st_ctime_ns
    monkeypatch.setattr(time, "time_ns", lambda: now + 10**8)
    young = open_model(path)
    monkeypatch.setattr(time, "time_ns", lambda: now + 3 * 10**9)
    assert young.changed()
    assert not open_model(path).changed()


@pytest.mark.parametrize("data", [(-WEIGHT).tobytes(), b"cut"], ids=["rewritten", "truncated"])
def test_reading_a_changed_file_is_an_error(data, path):
    opened = open_model(path)
    path.with_name("data").write_bytes(data)
    with pytest.raises(ModelError, match="changed or truncated"):
        weight(opened)


@pytest.mark.parametrize("action", [lambda file: file.rename(f"{file}.old"), lambda file: file.chmod(0o400)])
def test_a_file_with_a_new_name_or_mode_is_still_readable(action, path):
    opened = open_model(path)
    action(path.with_name("data"))
    assert weight(opened) == WEIGHT.tolist()
    opened.close()


@pytest.mark.parametrize("replaced", [False, True])
def test_a_removed_or_replaced_file_is_changed_but_still_readable(replaced, path):
    opened = open_model(path)
    path.with_name("data").unlink()
    if replaced:
        write(path.with_name("data"), (-WEIGHT).tobytes())
    assert opened.changed()
    assert weight(opened) == WEIGHT.tolist()
    opened.close()
    opened.close()
    with pytest.raises(ModelError, match="closed"):
        weight(opened)
