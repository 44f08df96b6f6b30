"""Check the outputs of a row, and compare its times."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.feeds import Array
from benchmarks.measure import Measurement
from benchmarks.models import MODELS
from benchmarks.rows import DECODER_KINDS, Row
from benchmarks.workers import Outcomes

Record = dict[str, Any]

FULL_PRECISION_LIMIT = 1e-4
SHARE_OF_ORT_ERROR = 1.5
LOOSE_LIMIT = 1e-2  # for the peers, and for fp16 and TF32 when ONNX Runtime is not there to set the limit
LOOSE_DECODER_LIMITS = {"int4": 6e-2, "fp16": 3e-2, "bf16": 2e-1}  # the same, for up to 32 layers of rounding
PLAIN_PEERS = ("ort-numpy", "ort-bound")  # whose errors ours are held to


def relative_error(output: Array, expected: Array) -> float:
    if output.shape != expected.shape:
        raise ValueError(f"the output has shape {output.shape}, where {expected.shape} is expected")
    exact = expected.astype(np.float64)
    error = float(np.linalg.norm(output - exact) / np.linalg.norm(exact))
    if not np.isfinite(error):
        raise ValueError("the error is not finite")
    return error


def _with_errors(outcome: Measurement | str, reference: Measurement | str) -> Record:
    if isinstance(outcome, str):
        return {"failure": outcome}
    expected = outcome.expected or (None if isinstance(reference, str) else reference.outputs)
    if expected is None:
        return {**outcome.figures, "failure": f"no reference: {reference}"}
    try:
        errors = [relative_error(*pair) for pair in zip(outcome.outputs, expected, strict=True)]
    except ValueError as error:
        return {**outcome.figures, "failure": str(error)}
    return {**outcome.figures, "errors": errors}


def _limits(row: Row, way: str, outcomes: Outcomes, engines: dict[str, Record]) -> Sequence[float]:
    count = len(engines[way]["errors"])
    if outcomes[way].expected:
        return [LOOSE_LIMIT] * count
    if limits := outcomes["reference"].figures.get("limits"):
        return limits
    if limit := MODELS[row.model].error_limit:
        return [limit] * count
    if way.startswith("cudaep"):
        if row.precision == "fp32":
            return [FULL_PRECISION_LIMIT] * count
        for peer in PLAIN_PEERS:
            if "errors" in engines.get(peer, {}):
                return [SHARE_OF_ORT_ERROR * error for error in engines[peer]["errors"]]
    return [LOOSE_DECODER_LIMITS[row.precision] if row.kind in DECODER_KINDS else LOOSE_LIMIT] * count


def judge(row: Row, outcomes: Outcomes) -> dict[str, Record]:
    """The figures of each way, with its largest `error`, and its `failure` if it has one."""
    reference = outcomes.get("reference", "its worker gave no answer")
    engines = {way: _with_errors(outcome, reference) for way, outcome in outcomes.items() if way != "reference"}
    checked = {way: engine for way, engine in engines.items() if "errors" in engine}
    for way, engine in checked.items():
        for error, limit in zip(engine["errors"], _limits(row, way, outcomes, engines), strict=True):
            if error > limit:
                engine["failure"] = f"relative error {error:.2e} is over {limit:.2e}"
    for engine in checked.values():
        engine["error"] = max(engine.pop("errors"))

    raw, packed = outcomes.get("cudaep"), outcomes.get("cudaep-packed")
    measured = isinstance(raw, Measurement) and isinstance(packed, Measurement)
    if measured and not all(map(np.array_equal, raw.outputs, packed.outputs)):
        engines["cudaep-packed"]["failure"] = "packed weights gave other bits than raw ones"
    return engines
