"""A damaged or absurd model gets one of our errors, soon."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cudaep
from tests.models import draw, model
from tests.reliability import absurd, mutations


def test_mutated_node_tests_are_planned_or_refused():
    for name, make in mutations.seeds().items():
        mutations.plan(mutations.mutated(name, make, 0)[0])


def test_mutated_models_stay_within_their_buffers():
    sample = list(mutations.seeds().items())[::-8]
    assert sum(mutations.run(*mutations.mutated(name, make, 1)) for name, make in sample) > len(sample) / 4


@pytest.mark.parametrize("scale", [np.inf, np.nan])
def test_attention_with_a_scale_that_is_not_finite_gives_nan(scale):
    proto = model("(float[1, 1, 2, 8] x) => (y) { y = Attention<scale=1.0>(x, x, x) }", opset=23)
    proto.graph.node[0].attribute[0].f = scale
    with cudaep.Session(proto) as session:
        assert np.isnan(session.run({"x": np.ones((1, 1, 2, 8), np.float32)})["y"]).all()


def test_what_passes_a_limit_is_refused_under_a_cap_on_memory_and_time():
    lines = subprocess.check_output([sys.executable, "-m", absurd.__name__], cwd=Path(__file__).parents[2])
    refusals = {name: message for name, _, message in map(json.loads, lines.splitlines())}
    assert [name for name in absurd.MODELS if name not in refusals.get(name, "")] == []


def test_branches_as_deep_as_the_limit_run():
    with cudaep.Session(absurd.branches(64)) as session:
        assert session.run({"x": np.float32([2]), "c": np.array(True)})["y"] == -2


def test_a_file_that_nests_too_deep_for_protobuf_is_told_so():
    with pytest.raises(cudaep.ModelError, match="nest deeper than protobuf reads"):
        cudaep.Session(absurd.branches(40).SerializeToString())


def test_a_long_chain_of_views_runs():
    x = expected = draw(6, 10)
    for _ in range(1200):
        expected = expected.T.reshape(6, 10)
    proto = absurd.chain(1200, "t{y} = Transpose({x}) {y} = Reshape(t{y}, shape)", "float[6, 10] x0", shape=[6, 10])
    with cudaep.Session(proto) as session:
        assert np.array_equal(session.run({"x0": x})["x1200"], expected)


def test_joins_of_weights_that_go_deeper_than_the_loader_takes_run():
    weight = draw(100)
    with cudaep.Session(absurd.chain(40, "{y} = Concat<axis=0>({x}, x0)", "float u", x0=weight)) as session:
        assert np.array_equal(session.run({"u": np.float32(0)})["x40"], np.tile(weight, 41))
