"""The models, the sizes at which they are timed, and their seeded inputs."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.feeds import Feed
from benchmarks.rows import Row
from cudaep.graph.read import open_model

TARGET = 1.0  # speed-up over ONNX Runtime's fastest set-up


@dataclass(frozen=True)
class Case:
    file: str  # under the folder of models. Its first part names one of exports.EXPORTS
    axes: tuple[str, ...]  # the dimensions that a row's shape gives
    shape: tuple[int, ...]
    fixed: Mapping[str, int] = field(default_factory=dict)
    optimizer: str | None = None  # its type in ONNX Runtime's offline optimizer
    convolves: bool = False
    sized_by_data: bool = False  # so no output can be allocated ahead of the call
    error_limit: float | None = None

    def sizes(self, shape: tuple[int, ...]) -> dict[str, int]:
        return {**self.fixed, **dict(zip(self.axes, shape, strict=True))}


def _step(folder: str, source: int, optimizer: str | None) -> Case:
    axes = "batch_size", "past_decoder_sequence_length", "encoder_sequence_length"
    file = f"{folder}/decoder_with_past_model.onnx"
    return Case(file, axes, (1, 32, source), {"decoder_sequence_length": 1}, optimizer)


_IMAGE, _RGB = ("batch_size", "height", "width"), {"num_channels": 3}
_TRACED_IMAGE = "batch", "height", "width"
_SEQUENCE = "batch_size", "sequence_length"
CASES = {
    # The last bit of one activation can move its code by one, and so all the codes behind it.
    "minilm-int8": Case("minilm-int8/model.onnx", _SEQUENCE, (1, 128), error_limit=0.2),
    "whisper-tiny-encoder-fp32": Case("whisper-tiny/encoder_model.onnx", ("batch_size",), (1,), {}, "bart", True),
    "whisper-tiny-step-fp32": _step("whisper-tiny", 1500, "bart"),
    "t5-small-encoder-fp32": Case(
        "t5-small/encoder_model.onnx", ("batch_size", "encoder_sequence_length"), (1, 128), {}, "t5"
    ),
    "t5-small-step-fp32": _step("t5-small", 128, "t5"),
    "detr-resnet50-fp32": Case("detr-resnet50/model.onnx", _IMAGE, (1, 800, 800), _RGB, None, True),
    "wav2vec2-base-fp32": Case("wav2vec2-base/model.onnx", _SEQUENCE, (1, 160000), {}, "bert", True),
    "dinov2-small-fp32": Case("dinov2-small/model.onnx", _IMAGE, (1, 224, 224), _RGB, "vit"),
    "piper-fp32": Case("piper/model.onnx", ("batch_size", "phonemes"), (1, 100), {}, None, True, True),
    "mobilenet-v2-fp32": Case("mobilenet-v2/model.onnx", _TRACED_IMAGE, (32, 224, 224), {}, None, True),
    "mobilenet-v3-fp32": Case("mobilenet-v3/model.onnx", _TRACED_IMAGE, (1, 224, 224), {}, None, True),
    "unet-fp16": Case("unet-fp16/model.onnx", _TRACED_IMAGE, (2, 64, 64), {"tokens": 77}, "unet", True),
}
ROWS = tuple(
    Row("forward", model, case.shape, tf32, TARGET, error_limit=case.error_limit)
    for model, case in CASES.items()
    for tf32 in ((False, True) if model.endswith("fp32") else (False,))
)


def seeded_feed(path: Path, sizes: Mapping[str, int]) -> Feed:
    """Inputs of the kinds that these models take. A voice gets no noise, so that its answer can be checked."""
    rng = np.random.default_rng(0)
    feed: Feed = {}
    with closing(open_model(path)) as opened:  # onnx.load would read the weights too
        inputs = opened.model.inputs
    for value in inputs:
        shape = [size if isinstance(size, int) else sizes[size] for size in value.shape]
        match value.name:
            case "input_ids":
                drawn = rng.integers(1000, 20_000, shape)
            case "input":
                drawn = rng.integers(3, 100, shape)
            case "input_lengths":
                drawn = np.full(shape, sizes["phonemes"])
            case "scales":
                drawn = np.array([0, 1, 0])
            case "timestep":
                drawn = np.full(shape, 10)
            case _ if value.dtype == np.int64:
                drawn = np.full(shape, "mask" in value.name)
            case _:
                drawn = rng.standard_normal(shape, np.float32)
        feed[value.name] = drawn.astype(value.dtype)
    return feed


def path_of(row: Row, folder: Path) -> Path:
    return folder / CASES[row.model].file


def feed_for(row: Row, path: Path) -> Feed:
    return seeded_feed(path, CASES[row.model].sizes(row.shape))
