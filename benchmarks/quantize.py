"""Quantizes the benchmark's float models with ONNX Runtime's own tools."""

import logging
from collections import defaultdict
from pathlib import Path

from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from benchmarks import feeds
from benchmarks.engines.reference import widened

STATIC = {"qdq": (QuantFormat.QDQ, QuantType.QInt8), "qoperator": (QuantFormat.QOperator, QuantType.QUInt8)}


class Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, *batches: feeds.Feed) -> None:
        self._batches = iter(batches)

    def get_next(self) -> feeds.Feed | None:
        return next(self._batches, None)


def quantize(source: Path, target: Path, recipe: str) -> None:
    """Writes `target`, and beside it float.onnx, the same model in float32."""
    logging.disable(logging.WARNING)
    plain = target.with_name("float.onnx")
    plain.write_bytes(widened(source).SerializeToString())
    if recipe == "dynamic":
        quantization.quantize_dynamic(plain, target, per_channel=True)
    else:
        form, activations = STATIC[recipe]
        batch = feeds.seeded_feed(plain, defaultdict(lambda: 1))
        quantization.quantize_static(
            plain, target, Calibration(batch), form, per_channel=True, activation_type=activations
        )
