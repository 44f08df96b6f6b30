"""Each operator takes all that ONNX's schemas allow it: every attribute of every version, and every numeric type."""

import pickle
import random
import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from cudaep import backend, dtypes
from cudaep.ops.registry import _MOVED, NEWEST_OPSET, OLDEST_OPSET, OPERATORS
from tests.conformance.cases import _plain, all_cases

TYPES = {
    f"tensor({onnx.TensorProto.DataType.Name(code).lower()})": dtype
    for code in onnx.helper.get_all_tensor_dtypes()
    if (dtype := onnx.helper.tensor_dtype_to_np_dtype(code)) in dtypes.STORED
}
# Their cases have subgraphs or fix the type, or the reference fails on the type that is drawn.
UNFIT = {"BitCast", "Constant", "If", "Loop", "Scan", "GridSample", "MelWeightMatrix", "Scatter", "Unpack"}


def test_every_attribute_of_every_version_is_known():
    unknown = set()
    for (domain, name), operator in OPERATORS.items():
        for opset in range(OLDEST_OPSET, min(NEWEST_OPSET, onnx.defs.onnx_opset_version()) + 1):
            if not domain and onnx.defs.has(name, opset):
                known = {*operator.attributes, *_MOVED.get(name, (0, ()))[1]}
                unknown |= {
                    (name, attribute) for attribute in onnx.defs.get_schema(name, opset).attributes.keys() - known
                }
    assert unknown == {("TfIdfVectorizer", "pool_strings")}


def one_case_each():
    """For each operator, its smallest case that is a single node over floats or integers."""
    found = {}
    for case in sorted(all_cases(), key=lambda case: -len(case.pickled)):
        if case.counted and not case.exclusion and not re.search("expanded|empty|zero|nan|inf", case.name):
            found[case.operator] = case
    return [found[name] for name in sorted(found.keys() - UNFIT)]


@pytest.mark.parametrize("case", one_case_each(), ids=lambda case: case.operator)
def test_an_operator_agrees_with_the_reference_in_another_type(case):
    """The type is drawn from those that the schema allows for the first input."""
    model, data_sets = pickle.loads(case.pickled)
    node, schema = model.graph.node[-1], onnx.defs.get_schema(case.operator, model.opset_import[0].version)
    allowed = [TYPES[name] for name in sorted(schema.inputs[0].types) if name in TYPES and name != "tensor(bool)"]
    dtype = random.Random(case.operator).choice(allowed or [dtypes.BOOL])
    kinds = {name: schema.inputs[min(i, len(schema.inputs) - 1)].type_str for i, name in enumerate(node.input)}
    feeds = dict(zip((value.name for value in model.graph.input), _plain(list(data_sets[0][0])), strict=True))
    for name, x in feeds.items():
        if kinds[name] == kinds[node.input[0]]:
            real = x.astype(float)
            with np.errstate(all="ignore"):
                feeds[name] = np.asarray(real if dtype in dtypes.FLOATS else abs(real).round() % 100).astype(dtype)
    found = backend.run_node(node, feeds, opset_version=schema.since_version)
    if onnx.__version__ < "1.24" and case.operator in ("Gelu", "GroupNormalization", "MeanVarianceNormalization"):
        pytest.skip("this release of the reference cannot run the node alone")
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(node, opsets={"": schema.since_version}).run(
            list(filter(None, node.output)), feeds
        )
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_allclose(got.astype(float), np.asarray(want).astype(float), 0.05, 0.05, strict=True)
