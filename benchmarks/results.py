"""Check the outputs of a row, and compare its times."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from benchmarks.feeds import Array
from benchmarks.measure import Measurement
from benchmarks.rows import DECODER_KINDS, GENERATOR_KINDS, NUMPY_TARGET, Row
from benchmarks.workers import Outcomes

Record = dict[str, Any]

FULL_PRECISION_LIMIT = 1e-4
SHARE_OF_ORT_ERROR = 1.5
LOOSE_LIMIT = 1e-2  # for the peers, and for fp16 and TF32 when ONNX Runtime is not there to set the limit
LOOSE_DECODER_LIMITS = {"int4": 6e-2, "fp16": 3e-2, "bf16": 2e-1}  # the same, for up to 32 layers of rounding

DEVICE_PEERS = ("ort-graph", "ort-bound", "torch-compile")
NUMPY_PEERS = ("ort-numpy", "ort-numpy-tuned")
DECODER_PEERS = ("ort-bound", "ort-graph", "ort-bound-fpa", "ort-graph-fpa", "ort-varying", "ort-varying-fpa")
COUNTERS = ("captures", "replays", "fallbacks", "plans")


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


def _limits(row: Row, way: str, engines: dict[str, Record]) -> list[float]:
    count = len(engines[way]["errors"])
    if row.error_limit:
        return [row.error_limit] * count
    if way.startswith("cudaep"):
        if row.full_precision:
            return [FULL_PRECISION_LIMIT] * count
        for peer in *NUMPY_PEERS, *DECODER_PEERS:
            if "errors" in engines.get(peer, {}):
                return [SHARE_OF_ORT_ERROR * error for error in engines[peer]["errors"]]
    return [LOOSE_DECODER_LIMITS[row.model[-4:]] if row.kind in DECODER_KINDS else LOOSE_LIMIT] * count


def _comparison(engines: dict[str, Record], ours: str, peers: Sequence[str]) -> Record:
    times = {way: engine["ms"] for way, engine in engines.items() if "ms" in engine}
    best = min((peer for peer in peers if peer in times), key=times.__getitem__, default=None)
    return {"ours": ours, "best_peer": best, "ratio": times[best] / times[ours] if best and ours in times else None}


def judge(row: Row, outcomes: Outcomes) -> Record:
    """A row of the results file."""
    reference = outcomes.get("reference", "its worker gave no answer")
    engines = {way: _with_errors(outcome, reference) for way, outcome in outcomes.items() if way != "reference"}
    for way, engine in engines.items():
        if "errors" in engine:
            engine["limits"] = _limits(row, way, engines)
            for error, limit in zip(engine["errors"], engine["limits"], strict=True):
                if error > limit:
                    engine["failure"] = f"relative error {error:.2e} is over {limit:.2e}"

    raw, packed = outcomes.get("cudaep"), outcomes.get("cudaep-packed")
    measured = isinstance(raw, Measurement) and isinstance(packed, Measurement)
    if measured and not all(map(np.array_equal, raw.outputs, packed.outputs)):
        engines["cudaep-packed"]["failure"] = "packed weights gave other bits than raw ones"

    comparison = _comparison(engines, "cudaep-numpy", NUMPY_PEERS)
    if row.kind in ("forward", "untuned"):
        one_shot = _comparison(engines, "cudaep.run", NUMPY_PEERS)
        comparison = {**_comparison(engines, "cudaep", (*DEVICE_PEERS, "ort-best")), "numpy": [comparison, one_shot]}
    elif row.kind in DECODER_KINDS:
        comparison = _comparison(engines, "cudaep", DECODER_PEERS)
        if "cudaep-packed" in engines:
            comparison["packed"] = _comparison(engines, "cudaep-packed", DECODER_PEERS)
    elif row.kind in GENERATOR_KINDS:
        ours = engines.get("cudaep", {})
        comparison = _comparison({"cudaep": ours, "bare step": ours.get("bare_step", {})}, "cudaep", ["bare step"])
    metrics = engines.get(comparison["ours"], {}).get("metrics", {})
    return {
        "name": row.name,
        **asdict(row),
        "passed": not any("failure" in engine for engine in engines.values()),
        **comparison,
        **{counter: metrics.get(counter) for counter in COUNTERS},
        "engines": engines,
    }


def numpy_means(records: Sequence[Record]) -> list[Record]:
    """Geometric means of the forward rows' speed-ups with NumPy in and out."""
    forward = {record["name"]: record for record in records if record["kind"] == "forward"}
    means = []
    for ours in "cudaep-numpy", "cudaep.run":
        matched = [_comparison(record["engines"], ours, NUMPY_PEERS)["ratio"] for record in forward.values()]
        defaults = []
        for name, record in forward.items():
            # By default TF32 is off in cudaep and on in ONNX Runtime.
            theirs = forward.get(f"{name}/tf32" if record["model"].endswith("fp32") else name)
            if theirs and not record["tf32"]:
                pair = {ours: record["engines"].get(ours, {}), "ort": theirs["engines"].get("ort-numpy", {})}
                defaults.append(_comparison(pair, ours, ["ort"])["ratio"])
        for against, ratios, target in (
            ("default options on both sides", defaults, NUMPY_TARGET),
            ("ORT's best set-up, same TF32 setting", matched, None),
        ):
            if known := [ratio for ratio in ratios if ratio]:
                mean = statistics.geometric_mean(known)
                means.append({"ours": ours, "against": against, "rows": len(known), "ratio": mean, "target": target})
    return means
