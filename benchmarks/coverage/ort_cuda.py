"""ONNX Runtime's CUDA provider: as most users call it, and in the fastest of the set-ups that work for a model."""

import itertools
import timeit
from functools import cache, partial
from pathlib import Path

from benchmarks.coverage import timing
from benchmarks.coverage.cases import CASES, feed_for, path_of
from benchmarks.engines import ort_cuda
from benchmarks.feeds import Feed
from benchmarks.measure import Measure, Measurement, Prepare
from benchmarks.results import LOOSE_LIMIT, relative_error
from benchmarks.rows import Row

TRIALS = 5

facts = ort_cuda.facts


@cache
def _default(row: Row, path: Path) -> tuple[timing.Call, Feed]:
    """The call, and its outputs."""
    session, feed = ort_cuda.open_session(path, {"use_tf32": int(not row.full_precision)}, {}), feed_for(row, path)
    call = timing.Call(lambda _: session.run(None, feed), list)
    return call, dict(zip((output.name for output in session.get_outputs()), call.run(None), strict=True))


def _tuned(row: Row, path: Path, optimized: bool, nhwc: bool, graph: bool) -> timing.Call:
    """Its free dimensions are fixed, so that the arithmetic on shapes folds away."""
    case, feed, (_, outputs) = CASES[row.model], feed_for(row, path), _default(row, path)
    model = ort_cuda.optimized(path, case.optimizer) if optimized else path
    provider = {"use_tf32": int(not row.full_precision), "prefer_nhwc": int(nhwc), "enable_cuda_graph": int(graph)}
    session = ort_cuda.open_session(model, provider, {}, sizes=case.sizes(row.shape))
    if case.sized_by_data:
        call = timing.Call(lambda _: session.run(None, feed), list)
    else:
        call = timing.on_device(feed, outputs, partial(ort_cuda.bind, session))
    for _ in range(3):
        result = call.run(None)
    if max(map(relative_error, call.fetch(result), outputs.values())) > 5 * LOOSE_LIMIT:
        raise ArithmeticError("its outputs are not those of the default set-up")
    return call


def _fastest(row: Row, path: Path) -> Measure:
    case = CASES[row.model]
    calls, refused = {"default": _default(row, path)[0]}, {}
    for optimized, nhwc in itertools.product({False, bool(case.optimizer)}, {False, case.convolves}):
        for graph in (False,) if case.sized_by_data else (True, False):
            name = ", ".join(itertools.compress(("fixed", "optimized", "NHWC", "graph"), (1, optimized, nhwc, graph)))
            try:
                calls[name] = _tuned(row, path, optimized, nhwc, graph)
                break
            except Exception as error:  # its errors have no common base
                refused[name] = str(error)[:200]

    def measure() -> Measurement:
        trials = {
            name: 1e3 * min(timeit.repeat(partial(call.run, None), number=1, repeat=TRIALS))
            for name, call in calls.items()
        }
        best = min(trials, key=trials.__getitem__)
        return calls[best].measured(lambda: {"set_up": best, "trial_ms": trials, "refused": refused})

    return measure


def ways(row: Row, folder: Path) -> dict[str, Prepare]:
    path = path_of(row, folder)
    return {
        "ort-numpy": lambda: partial(_default(row, path)[0].measured, dict),
        "ort-best": partial(_fastest, row, path),
    }
