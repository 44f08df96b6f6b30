"""The tests that test_ray.py runs, on a cluster of their own."""

import json
import os
import socket
import urllib.error
import urllib.request

import numpy as np
import onnx
import pytest
import ray
from ray import serve

import cudaep
from cudaep.integrations.ray import Models, Predictor
from tests.documents import run_page
from tests.models import draw, model

LOOPBACK = "127.0.0.1"
ROWS = 1 << 20  # so that a model's weights take 4 MiB


def lookup(seed):
    return model("(int64[N] rows) => (y) { t = Gather(table, rows)  y = Add(t, t) }", table=draw(ROWS, seed=seed))


@pytest.fixture(scope="module")
def cluster():
    assert os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0", "test_ray.py sets up what this needs"
    resources = {"num_cpus": 2, "num_gpus": 1, "object_store_memory": 100 << 20}
    with ray.init(
        "local", include_dashboard=False, _node_ip_address=LOOPBACK, _temp_dir=os.environ["HOME"], **resources
    ):
        yield


@pytest.fixture(scope="module")
def address(cluster):
    """Of Serve's proxy."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"host": LOOPBACK, "port": port})
    yield f"http://{LOOPBACK}:{port}"
    serve.shutdown()


def post(url, body):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url, body.encode(), timeout=120) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def test_a_predictor_converts_columns_and_names_those_that_do_not_fit():
    batch = {"rows": np.array([3, 1], np.int32), "note": np.array(["a", "b"], object)}
    np.testing.assert_equal(Predictor(lookup(0))(batch), batch | {"y": 2 * draw(ROWS)[[3, 1]]})
    with pytest.raises(cudaep.InputError, match=r"input 'rows'. The columns are \['row'\]"):
        Predictor(lookup(0))({"row": batch["rows"]})
    with pytest.raises(cudaep.InputError, match="no column of 2 rows"):
        Predictor(model("(int64[N] rows) => (y) { y = ReduceSum(rows) }"))(batch)


def test_the_examples_of_the_manual_predict_a_dataset_and_serve_two_models(address, tmp_path):
    names = run_page("ray.md", tmp_path)
    with cudaep.Session(tmp_path / "model.onnx") as session:
        expected = session.run({"x": names["x"]})["y"]
    rows = sorted(names["predictions"], key=lambda row: names["x"].tolist().index(row["x"].tolist()))
    np.testing.assert_array_equal([row["y"] for row in rows], expected)
    np.testing.assert_array_equal(names["y"], expected)


def test_serve_answers_for_more_models_than_fit_its_budget(address, tmp_path):
    paths, limit = {name: tmp_path / f"{name}.onnx" for name in ("a", "b", "c/v2")}, 10 << 20
    for seed, path in enumerate(paths.values()):
        path.parent.mkdir(exist_ok=True)
        onnx.save(lookup(seed), path)
    application = Models.bind(paths, memory_limit=limit)
    handle = serve.run(application, route_prefix="/models")
    calls = [(seed, handle.run.remote(name, {"rows": np.array([7, seed])})) for seed, name in [*enumerate(paths)] * 3]
    for seed, call in calls:
        np.testing.assert_array_equal(call.result()["y"], 2 * draw(ROWS, seed=seed)[[7, seed]])
    metrics = handle.metrics.remote().result()
    [device] = metrics["devices"]
    held = device["held_bytes"]["device"]
    assert 0 < sum(held.values()) - held["results"] <= device["limit_bytes"] == limit
    assert [session["name"] for session in metrics["sessions"]] == list(paths)

    assert post(f"{address}/models/c/v2", '{"rows": [5]}') == (200, {"y": [2 * draw(ROWS, seed=2)[5]]})
    for name, body, status, named in (
        ("d", "{}", 404, "no model 'd'"),
        ("a", "rows=5", 400, "not JSON"),
        ("a", '{"row": [5]}', 400, "Did you mean 'rows'"),
        ("a", f'{{"rows": [{ROWS}]}}', 400, "Gather"),
    ):
        found, answer = post(f"{address}/models/{name}", body)
        assert found == status and named in answer["error"]
