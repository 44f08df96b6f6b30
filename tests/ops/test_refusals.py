import re

import numpy as np
import onnx
import pytest

import cudaep
from cudaep.ops.registry import NEWEST_OPSET, OLDEST_OPSET
from cudaep.runtime.seams.calls import MOST_GUESSED_NODES
from tests.models import compute, draw, model


def test_one_error_at_load_lists_every_node_that_cannot_run():
    text = """(float[N, 4] x) => (y, other) {
        first = Guess(x)
        fine = Relu(first)
        second = Guess(fine)
        y = Softmax<colour=1>(second)
        other = Pad<mode="edge", colour=2>(x, pads)
    }"""
    with pytest.raises(cudaep.UnsupportedError) as raised:
        cudaep.Session(model(text, pads=[0, 1, 0, 1]))
    message = str(raised.value)
    assert set(re.findall(r"node '(\w+)'", message)) == {"first", "second", "y", "other"}
    assert all(part in message for part in ("4 of the model's 5 nodes", "'colour'", "docs/operators.md"))


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ('Pad<mode="mirror">(far, x)', "mode='mirror', where 'constant', 'edge', 'reflect' and 'wrap' are"),
        ('Resize<nearest_mode="up">(far, x, x)', "nearest_mode='up'"),
        ("Conv<strides=[1, 0]>(far, x)", r"strides=\[1, 0\], where 1 or more"),
        ("Cast<to=99>(far)", "to=99"),
        ('Einsum<equation="a+b">(far)', "terms of letters"),
        ("HannWindow<colour=1>(far)", "'colour' is not implemented"),
        ("com.microsoft.Attention<num_heads=2, do_rotary=1>(far, x)", "only 0 is accepted. Export with"),
        ("com.microsoft.GatedRelativePositionBias<num_heads=2>(far, x, x, x, x, x, x)", "input token_offset"),
    ],
)
def test_a_bad_attribute_is_refused_at_load_where_planning_does_not_reach(node, cause):
    chain = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(MOST_GUESSED_NODES))
    behind_a_seam = f"v0 = NonZero(x) far = Cast<to=1>(v{MOST_GUESSED_NODES}) y = {node}"
    in_a_branch = f"""y = If<then_branch = a () => (z) {{ far = Neg(x) z = {node} }},
                             else_branch = b () => (z) {{ z = Neg(x) }}>(c)"""
    for body in chain + " " + behind_a_seam, in_a_branch:
        with pytest.raises(cudaep.Error, match=cause):
            cudaep.Session(model(f"(float[N] x, bool c) => (y) {{ {body} }}"))


@pytest.mark.parametrize("opset", [OLDEST_OPSET - 1, NEWEST_OPSET + 1])
def test_an_opset_out_of_range_is_refused(opset):
    with pytest.raises(cudaep.UnsupportedError, match=f"opset {opset}.*version_converter"):
        compute("y = Add(x, x)", {"x": draw(2)}, opset)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Softmax<axis=1.5>(x)", "'axis' has a type"),
        ("y = Transpose<perm=1>(x)", "'perm' has a type"),
        ('y = LeakyRelu<alpha="big">(x)', "'alpha' has a type"),
        ("y = Softmax<axis=3>(x)", "axis 3 does not exist"),
        ("y = Transpose<perm=[0, 0, 1]>(x)", "twice"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ("y = Add(x)", "input is missing"),
        ("y = Relu(x, x)", "at most 1"),
        ("y = Add(x, ints)", "one type"),
        ("y = Exp(ints)", "it gets int64"),
        ("y = ThresholdedRelu<alpha=-1.5>(ints)", "it gets int64"),
        ("i = Cast<to=6>(x) y = Attention<q_num_heads=1, kv_num_heads=1>(i, i, i, floats)", "it gets int32"),
        ("y = Cast<to=99>(x)", "number of an ONNX type"),
        ("y = Cast<to=8>(x)", "it gives object"),
        ("y = LayerNormalization<stash_type=99>(x, x)", "number of an ONNX type"),
        ("y = LayerNormalization<stash_type=8>(x, x)", "stash_type"),
        ("y = MatMul(x, x)", "cannot multiply"),
        ("y = Reshape(x, ints)", "cannot reshape"),
        ("y = Reshape(x, floats)", "integers are accepted"),
        ("y = Gather(x, floats)", "int32 or int64"),
        ("y = Gather(floats, ints)", "index 5 is out of range"),
        ("y = MaxPool<kernel_shape=[5]>(x)", "larger than the padded shape"),
        ("y = MaxPool<kernel_shape=[2], strides=[0]>(x)", "1 or more"),
        ("y = Conv<group=2>(x, x)", "2 groups"),
        ("y = Conv<pads=[1]>(x, x)", "do not fit a window"),
        ("y = Pad(x, ints)", "2 pads do not fit"),
        ("y = Tile(x, ints)", "2 repeats do not fit"),
        ("y, z = Split(x, ints)", "cannot split"),
        ("y = Range(ints, ints, ints)", "cannot reshape"),
        ("y = Gemm<alpha=0.5>(counts, counts)", "alpha and beta"),
        ("y = BitCast<to=10>(x)", "differ in width"),
        ('y = BitShift<direction="UP">(ints, ints)', "'LEFT' and 'RIGHT'"),
        ('y = Einsum<equation="ab,cb->ac">(x, x)', "does not fit"),
        ('y = Einsum<equation="abc->ad">(x)', "no input has"),
        ('y = Einsum<equation="aab->b">(x)', "sizes 2 and 3"),
        ('y = Einsum<equation="a,b">(x)', "no equation"),
        ('y = ScatterND<reduction="xor">(floats, column, floats)', "'xor'"),
        ("y = ScatterND(x, ints, x)", "do not fit"),
        ("y = ScatterElements(floats, ints, big)", "do not fit"),
        ("y, i = TopK(x, ints)", "one number from 0 to 4"),
        ("y = CumSum(x, ints)", "2 axes"),
        ("y = Det(x)", "no square"),
        ("y = DepthToSpace<blocksize=2>(x)", "is not .batch"),
        ("y, z = CenterCropPad<axes=[0, 1]>(x, ints)", "2 outputs, where ONNX defines at most 1"),
    ],
)
def test_a_faulty_node_is_named_with_its_cause(body, cause):
    constants = {"ints": [5, 7], "column": [[0], [1]], "floats": draw(2), "counts": np.ones((2, 2), np.uint32)}
    with pytest.raises(cudaep.Error, match=rf"node 'y' \(\w+\).*{cause}"):
        compute(body, {"x": draw(2, 3, 4), "big": draw(100)}, **constants)


@pytest.mark.skipif(not onnx.defs.has("CausalConvWithState"), reason="this release of onnx lacks the operator")
def test_a_node_that_onnx_cannot_define_is_named():
    opset = onnx.defs.get_schema("CausalConvWithState").since_version
    body = 'y, state = CausalConvWithState<activation="unknown">(x, w)'
    with pytest.raises(cudaep.UnsupportedError, match=r"node 'y'.*ONNX does not define it"):
        compute(body, {"x": draw(2, 4, 8)}, opset, w=draw(4, 1, 3))
