"""ONNX's own node tests, for each operator that is registered."""

import re
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases

import cudaep
from cudaep import dtypes
from cudaep.ops.registry import NEWEST_OPSET, OLDEST_OPSET, OPERATORS

# Every case that does not run: a pattern of its name, and what the error says.
REFUSED = {
    "batchnorm_.*_training_mode|training_dropout(_default)?(_mask)?": "training mode is not supported",
    "maxpool_with_argmax_.*": "only its first 1 of 2 outputs",
    "(edge|reflect|wrap)_pad|negative_pad_(axes|reflect|wrap)": "where 'constant' is supported",
}
# onnx 1.24 expects the part of a window that hangs over the padding to count here, unlike its earlier releases.
AS_ONNX_RUNTIME = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}


def array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def in_scope(case):
    graph = case.model.graph
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    if any(not imported.domain and imported.version > NEWEST_OPSET for imported in case.model.opset_import):
        return False
    return all((node.domain, node.op_type) in OPERATORS or node.op_type == "Constant" for node in graph.node) and all(
        code and onnx.helper.tensor_dtype_to_np_dtype(code) in dtypes.SUPPORTED for code in types
    )


with warnings.catch_warnings(), np.errstate(all="ignore"):
    warnings.simplefilter("ignore")
    CASES = [case for case in collect_testcases(None) if in_scope(case)]


def check(case):
    for imported in case.model.opset_import:  # a case names the opset in which its operator last changed
        imported.version = max(imported.version, OLDEST_OPSET)
    with cudaep.Session(case.model) as session:
        for inputs, expected in case.data_sets:
            feeds = {info.name: array(value) for info, value in zip(session.inputs, inputs, strict=True)}
            if case.name in AS_ONNX_RUNTIME:
                expected = onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, feeds)
            for got, want in zip(session.run(feeds).values(), map(array, expected), strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape)
                if want.dtype in dtypes.FLOATS:
                    # The expected values of narrow floats were rounded after every step.
                    rtol = {dtypes.FLOAT16: 4e-3, dtypes.BFLOAT16: 3e-2}.get(want.dtype, case.rtol)
                    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, max(case.atol, 1e-6))
                else:
                    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_"))
def test_a_case_passes_or_is_refused(case):
    reason = next((reason for pattern, reason in REFUSED.items() if re.fullmatch(f"test_({pattern})", case.name)), None)
    if reason is None:
        check(case)
    else:
        with pytest.raises(cudaep.UnsupportedError, match=reason):
            check(case)


def test_every_standard_operator_has_a_case():
    tested = {node.op_type for case in CASES for node in case.model.graph.node}
    assert tested >= {name for domain, name in OPERATORS if onnx.defs.has(name, domain)}
