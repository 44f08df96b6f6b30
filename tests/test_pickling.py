import multiprocessing
import operator
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import pytest

import cudaep
from cudaep.runtime.recipe import model_name
from tests.generation.decoders import decoder
from tests.models import draw, model

W, X = draw(4096), {"x": draw(4096, seed=1)}


def scaling(w=W):
    return model("(float[4096] x) => (y) { y = Mul(x, w) }", w=w)


def copy_of(session):
    return pickle.loads(pickle.dumps(session))


def test_a_session_travels_as_its_path_and_options(tmp_path, monkeypatch):
    onnx.save(scaling(), tmp_path / "scale.onnx", save_as_external_data=True)
    monkeypatch.chdir(tmp_path)
    session = cudaep.Session("scale.onnx", capture="off", cancel=threading.Event(), progress=lambda *_: None)
    monkeypatch.undo()
    assert len(pickle.dumps(session)) < 1000
    copy = copy_of(session)
    assert copy.name == "scale" and "capture='off'" in copy.explain()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert np.array_equal(pool.submit(operator.methodcaller("run", X), session).result(120)["y"], X["x"] * W)


@pytest.mark.parametrize("form", ["bytes", "proto", "path"])
def test_a_copy_is_the_model_that_was_opened_whatever_its_owner_did_since(form, tmp_path):
    proto, w = scaling(), np.full(4096, 3, np.float32)
    onnx.save(proto, tmp_path / "model.onnx")
    graph = {"bytes": proto.SerializeToString(), "proto": proto, "path": tmp_path}[form]
    session = cudaep.Session(graph, initializers={"w": w})
    proto.graph.node[0].op_type, w[:] = "Add", 0
    assert np.array_equal(copy_of(copy_of(session)).run(X)["y"], 3 * X["x"])


def test_a_session_whose_file_has_changed_is_not_pickled(tmp_path):
    onnx.save(scaling(), path := tmp_path / "model.onnx")
    session = cudaep.Session(path)
    onnx.save(scaling(2 * W), path)
    with pytest.raises(cudaep.ModelError, match="changed"):
        pickle.dumps(session)


def test_a_generator_pickles_with_its_context_length():
    with cudaep.Generator(decoder("grouped"), context_length=20) as generator, copy_of(generator) as copy:
        assert copy.context_length == 20
        assert list(copy.generate([5, 6], 3)) == list(generator.generate([5, 6], 3))


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/m/bert.onnx", "bert"),
        ("/m/bert/onnx/model.onnx", "bert"),
        ("/m/Llama-3.2/", "Llama-3.2"),
        ("/hub/models--acme--bert/snapshots/0123/onnx/model.onnx", "acme/bert"),
        (b"\x08", "model"),
    ],
)
def test_a_session_is_named_as_a_person_would_name_it(path, name):
    assert model_name(path) == name
