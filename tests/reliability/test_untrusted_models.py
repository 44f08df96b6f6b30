"""A damaged or absurd model gets one of our errors, soon."""

import numpy as np
import pytest

import cudaep
from tests.models import model
from tests.reliability import mutations


def test_mutated_node_tests_are_planned_or_refused():
    for case in mutations.seeds():
        mutations.plan(mutations.mutated(case, 0))


def chain(count, node, first="float[N, 4] x0", **constants):
    nodes = " ".join(node.format(x=f"x{i}", y=f"x{i + 1}") for i in range(count))
    return model(f"({first}) => (x{count}) {{ {nodes} }}", **constants)


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (chain(70, "{y} = Unsqueeze({x}, axis)", axis=np.array([0])), "33 axes, where up to 32"),
        (chain(40, "s{y} = Size({x}) p{y} = Mul(s{y}, s{y}) v{y} = Reshape(p{y}, one) {y} = ConstantOfShape(v{y})",
               one=np.array([1])), "a product of sizes has over"),
        (chain(1000, "t{y} = Transpose({x}) {y} = Reshape(t{y}, shape)", "float[6, 10] x0", shape=np.array([6, 10])),
         "only rearrange"),
    ],
    ids=["rank", "sizes", "views"],
)  # fmt: skip
def test_growth_is_refused(proto, message):
    with pytest.raises(cudaep.UnsupportedError, match=message):
        cudaep.Session(proto)
