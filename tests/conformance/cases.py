"""ONNX's node tests, and how one is judged."""

import functools
import os
import pickle
import re
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import cudaep
from cudaep import backend
from tests.conformance.exclusions import EXCLUSIONS, Refused, Rounding

CACHE = Path(__file__).parents[2] / "build" / f"onnx-{onnx.__version__}-numpy-{np.__version__}-cases.pickle"


@dataclass(frozen=True)
class Case:
    name: str
    operator: str  # for an expanded case, the one whose function body it is
    counted: bool  # it is in the population that the pass rate is taken over
    rtol: float
    atol: float
    pickled: bytes  # the model and the data sets, which only the process that runs the case unpacks

    @property
    def exclusion(self):
        return next((found for found in EXCLUSIONS if re.fullmatch(found.names, self.name)), None)


def _counted(case):
    """Numeric tensors alone, in the default domain. Training, Bernoulli and image decoding are left aside."""
    graph = case.model.graph
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return (
        not types & {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING}
        and not any(imported.domain for imported in case.model.opset_import)
        and not re.search("training_dropout|bernoulli|image_decoder", case.name)
    )


def _generate():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        found = {case.name: case for case in collect_testcases(None)}
    for name, case in found.items():
        operator = found.get(name.partition("_expanded")[0], case).model.graph.node[-1].op_type
        pickled = pickle.dumps((case.model, case.data_sets))
        yield Case(name.removeprefix("test_"), operator, _counted(case), case.rtol, case.atol, pickled)


@functools.cache
def all_cases():
    """Generating them takes seconds, so they are kept on disk."""
    if not CACHE.exists():
        CACHE.parent.mkdir(exist_ok=True)
        partial = CACHE.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(list(_generate())))
        partial.replace(CACHE)
    return pickle.loads(CACHE.read_bytes())


def _plain(value):
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None else np.asarray(value)


def _comparable(got, want):
    """NumPy cannot compare the types of a byte or less, and they must be exact anyway."""
    if want is None:
        assert got is None
        return np.zeros(()), np.zeros(())
    if isinstance(want, list):  # ONNX's runner cannot compare the scalars of a sequence
        assert [x.shape for x in got] == [x.shape for x in want]
        return [np.atleast_1d(x) for x in got], [np.atleast_1d(x) for x in want]
    if want.dtype.isbuiltin != 1 and want.dtype.itemsize == 1:
        assert got.dtype == want.dtype
        got, want = got.astype(np.float32), want.astype(np.float32)
        np.testing.assert_array_equal(got, want)
    return got, want


def _results(case):
    model, data_sets = pickle.loads(case.pickled)
    prepared = backend.prepare(model)
    with prepared.session:
        return [(prepared.run(_plain(list(inputs))), _plain(list(expected))) for inputs, expected in data_sets]


def _compare(results, rtol, atol):
    for outputs, expected in results:
        got, want = zip(*(_comparable(*pair) for pair in zip(outputs, expected, strict=True)), strict=True)
        Runner.assert_similar_outputs(want, got, rtol, atol)


def judge(case):
    """Gives "passed", or the kind of exclusion that held. Anything else raises."""
    exclusion = case.exclusion
    try:
        results = _results(case)
    except cudaep.UnsupportedError as error:
        if isinstance(exclusion, Refused) and re.search(exclusion.says, str(error)):
            return "refused"
        raise
    assert not isinstance(exclusion, Refused), "it is listed as refused, but ran"
    try:
        _compare(results, case.rtol, case.atol)
    except AssertionError:
        if exclusion is None:
            raise
        if isinstance(exclusion, Rounding):
            _compare(results, max(case.rtol, exclusion.rtol), max(case.atol, exclusion.atol))
            return "rounding"
        for outputs, expected in results:
            assert [(x.dtype, x.shape) for x in outputs] == [(x.dtype, x.shape) for x in expected]
        return "differs"
    return "passed"


def attempt(case):
    """As `judge`, and with the traceback of a failure."""
    try:
        return judge(case), ""
    except Exception:
        return "failed", traceback.format_exc()


def summary(outcomes):
    """`outcomes` has a pair for each case that ran: whether it is counted, and how it ended."""
    lines = []
    for title, chosen in ("numeric cases of the default domain", (True,)), ("all cases", (True, False)):
        if ends := [end for counted, end in outcomes if counted in chosen]:
            rest = "".join(f", {ends.count(end)} {end}" for end in sorted(set(ends) - {"passed"}))
            passed = ends.count("passed")
            lines.append(
                f"onnx {onnx.__version__}, {title}: {passed} of {len(ends)} pass ({passed / len(ends):.2%}){rest}"
            )
    return lines
