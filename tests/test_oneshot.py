import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import cudaep
from cudaep import oneshot
from tests.models import model

ZEROS = {"x": np.zeros(512, np.float32)}


def adding(value):
    return model("(float[512] x) => (y) { y = Add(x, c) }", c=np.arange(512, dtype=np.float32) + value)


def first(graph, **options):
    return cudaep.run(graph, ZEROS, **options)["y"][0]


@pytest.fixture(autouse=True)
def opened(monkeypatch):
    """A weak reference to each session that `run` opens."""
    references = []

    def open_session(*arguments, **options):
        session = cudaep.Session(*arguments, **options)
        references.append(weakref.ref(session))
        return session

    cudaep.clear_sessions()
    monkeypatch.setattr(oneshot, "Session", open_session)
    yield references
    cudaep.clear_sessions()


@pytest.mark.parametrize("form", ["path", "folder", "bytes", "proto"])
def test_the_same_model_is_loaded_once(opened, tmp_path, form):
    onnx.save(adding(1), tmp_path / "model.onnx")
    for _ in range(3):
        forms = {"path": tmp_path / "model.onnx", "folder": tmp_path, "bytes": adding(1).SerializeToString()}
        assert first(forms.get(form, adding(1))) == 1
    assert [reference().metrics().replays for reference in opened] == [2]


def test_other_options_get_another_session(opened):
    for options in ({"capture": "off"}, {"capture": "required"}, {"capture": "off"}):
        first(adding(1), **options)
    assert [reference().metrics().launches for reference in opened] == [2, 1]


def test_an_option_that_spells_out_its_default_shares_the_session(opened):
    assert first(adding(1)) == first(adding(1), allow_tf32=False) == first(adding(1), initializers={}) == 1
    assert len(opened) == 1
    with pytest.raises(cudaep.OptionError, match="allow_tf32=0"):
        first(adding(1), allow_tf32=0)


def test_a_file_that_is_rewritten_with_its_size_and_time_kept(opened, tmp_path):
    path = tmp_path / "model.onnx"
    for value in range(4):
        onnx.save(adding(value), path)
        os.utime(path, ns=(0, 0))
        assert first(path) == value
    assert [reference() is not None for reference in opened] == [False, False, False, True]
    path.unlink()
    with pytest.raises(cudaep.ModelError, match="does not exist"):
        first(path)


def test_external_data_that_is_rewritten(tmp_path):
    onnx.save(adding(1), tmp_path / "model.onnx", save_as_external_data=True, location="data")
    assert first(tmp_path) == 1
    np.full(512, 2, np.float32).tofile(tmp_path / "data")
    assert first(tmp_path) == 2


def test_a_name_that_comes_to_mean_another_file(tmp_path, monkeypatch):
    for value in (1, 2):
        (folder := tmp_path / str(value)).mkdir()
        onnx.save(adding(value), folder / "model.onnx")
        monkeypatch.chdir(folder)
        (tmp_path / "link").unlink(missing_ok=True)
        (tmp_path / "link").symlink_to(folder)
        assert first("model.onnx") == first(tmp_path / "link") == value


def test_a_proto_or_buffer_that_is_changed_in_place():
    proto = adding(1)
    buffer = bytearray(proto.SerializeToString())
    assert first(proto) == first(buffer) == 1
    proto.graph.initializer[0].raw_data = adding(2).graph.initializer[0].raw_data
    assert first(proto) == 2
    proto.graph.node[0].op_type = "Sub"
    buffer[:] = proto.SerializeToString()
    assert first(proto) == first(buffer) == -2
    assert first(adding(1)) == 1


def test_the_least_recently_used_session_is_closed(opened):
    for value in (0, 1, 0, *range(2, oneshot.CACHED_SESSIONS + 1)):
        assert first(adding(value)) == value
    assert [index for index, reference in enumerate(opened) if reference() is None] == [1]
    cudaep.clear_sessions()
    assert not any(reference() for reference in opened)


def test_threads_that_miss_together_load_one_copy(opened):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(first, [adding(1)] * 4)) == [1] * 4
    assert len(opened) == 1


def test_a_progress_callback_may_run_another_model():
    seen = []
    assert first(adding(1), progress=lambda *_: seen.append(first(adding(2)))) == 1
    assert set(seen) == {2}
