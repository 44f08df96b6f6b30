import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import cudaep
from cudaep import custom
from cudaep.ops import registry
from tests.models import draw

SUMS = """
extern "C" __global__ void sums(const float* x, const float* w, float* y, int* ones, i64 columns) {
    float* parts = reinterpret_cast<float*>(dynamic_shared());
    parts[threadIdx.x] = 0;
    for (i64 i = threadIdx.x; i < columns; i += 2) parts[threadIdx.x] += x[blockIdx.x * columns + i] * w[i];
    __syncthreads();
    if (threadIdx.x == 0) y[blockIdx.x] = SCALE * (parts[0] + parts[1]), ones[blockIdx.x] = 1;
}
"""


@pytest.fixture(autouse=True)
def _unregistered_afterwards():
    before = dict(registry.OPERATORS)
    yield
    registry.OPERATORS.clear()
    registry.OPERATORS.update(before)


def sums(x, w, *, scale=1.0):
    rows, columns = x.shape
    outputs = [(x.dtype, [rows]), (np.int32, [rows])]
    return custom.launch(
        SUMS, "sums", inputs=[x, w], outputs=outputs, sizes=[columns], blocks=rows, threads=2,
        defines={"SCALE": scale}, shared_bytes=8,
    )  # fmt: skip


def summing(attributes):
    custom.operator("own", "Sums")(sums)
    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21, "own" : 1]>
        test (float[100, N] x) => (y, ones) {{ t = Transpose(x) s, ones = own.Sums{attributes}(t, w) y = Neg(s) }}
    """)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(draw(100), "w"))
    return proto


def test_the_example_in_the_docs_runs():
    text = (Path(__file__).parents[1] / "docs" / "custom-operators.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    assert names["y"].shape == (1000,)


def test_a_kernel_serves_every_shape_in_one_captured_plan():
    with cudaep.Session(summing("<scale=0.5>"), capture="required") as session:
        for x in (draw(100, 3), draw(100, 7), draw(100, 7)):
            got = session.run({"x": x})
            np.testing.assert_allclose(got["y"], -0.5 * draw(100) @ x, atol=1e-5)
            assert got["ones"].tolist() == [1] * x.shape[1]
        assert (session.metrics().plans, session.metrics().replays) == (1, 1)
        assert session.run({"x": draw(100, 0)})["y"].shape == (0,)


def test_a_models_text_never_reaches_the_source():
    with pytest.raises(cudaep.OptionError, match="a number or a dtype"):
        cudaep.Session(summing('<scale="1); //">'))


def test_built_in_operators_stay():
    with pytest.raises(cudaep.OptionError, match="domain of your own"):
        custom.operator("ai.onnx", "Relu")
