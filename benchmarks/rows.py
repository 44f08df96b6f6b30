"""What is measured, and the target of each measurement."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Literal, get_args

from benchmarks.models import DECODERS, WIDE_DECODERS

DecoderKind = Literal["decode", "growing", "prompt"]
GeneratorKind = Literal["greedy", "sampled", "growth", "prefix"]
Kind = Literal["limits", "forward", "requests", "call", DecoderKind, GeneratorKind]
DECODER_KINDS, GENERATOR_KINDS = get_args(DecoderKind), get_args(GeneratorKind)
# Beside the main rows: their models at other sizes, other families by every way of calling, published and 8-bit models.
Group = Literal["main", "untuned", "wide", "published", "integer"]


@dataclass(frozen=True)
class Row:
    kind: Kind
    model: str
    shape: tuple[int, ...]  # the model's free dimensions; for requests, their largest values; else batch, tokens
    tf32: bool = False
    target: float | None = None  # speed-up over the best peer; for `Generator`, over the bare step
    target_us: float | None = None
    packed_target: float | None = None  # `target` is for raw weights
    group: Group = "main"

    @property
    def name(self) -> str:
        shape = "x".join(map(str, self.shape))
        return "/".join(filter(None, (self.group, self.kind, self.model, shape, "tf32" * self.tf32)))

    @property
    def precision(self) -> str:
        return "tf32" if self.tf32 else self.model.rpartition("-")[2]


def _no_slower(group: Group, *shapes: tuple[str, tuple[int, ...]], kind: Kind = "forward") -> list[Row]:
    return [Row(kind, model, shape, target=1.0, group=group) for model, shape in shapes]


KV_SLACK, KV_SLACK_BYTES = 0.1, 64 << 20  # how far the committed cache may exceed what is used
NUMPY_TARGET = 2.5  # geometric mean over the main forward rows, NumPy in and out, default options on both sides
WIDE_TARGET = 1.5  # geometric mean over the wide rows
LIMITS = Row("limits", "", ())
ROWS = (
    LIMITS,
    Row("forward", "bert-base-fp16", (1, 128), target=1.5),
    Row("forward", "bert-base-fp16", (32, 128), target=1.6),
    Row("forward", "resnet50-fp16", (1,), target=1.25),
    Row("forward", "resnet50-fp16", (64,), target=1.35),
    Row("forward", "vit-base-fp16", (1,), target=1.5),
    Row("forward", "vit-base-fp16", (64,), target=2.2),
    Row("forward", "minilm-fp32", (1, 128), target=1.5),
    Row("forward", "minilm-fp32", (1, 128), tf32=True, target=1.5),
    Row("forward", "minilm-fp32", (32, 128), target=2.0),
    Row("forward", "minilm-fp32", (32, 128), tf32=True, target=1.6),
    Row("requests", "minilm-fp32", (16, 256), tf32=True, target=1.5),
    Row("requests", "bert-base-fp16", (16, 256), target=2.0),
    Row("call", "relu-fp32", (1,), target_us=25),
    Row("decode", "qwen2-05b-int4", (1, 512), target=2.2),
    Row("decode", "llama-1b-fp16", (1, 512), target=1.35, packed_target=1.7),
    Row("decode", "llama-8b-int4", (1, 512), target=1.45),
    Row("decode", "llama-8b-bf16", (1, 512), target=1.15, packed_target=1.55),
    Row("decode", "llama-8b-bf16", (8, 512), target=1.1, packed_target=1.45),
    Row("decode", "llama-8b-bf16", (1, 8000), target=1.1, packed_target=1.45),
    Row("growing", "qwen2-05b-int4", (1, 512), target=2.5),
    Row("growing", "llama-1b-fp16", (1, 512), target=1.6),
    Row("prompt", "llama-8b-bf16", (1, 64), target=1.05, packed_target=1.05),
    Row("prompt", "llama-8b-bf16", (1, 2048), target=1.15, packed_target=1.0),
    *(Row("prompt", model, (1, 2048), target=1.1) for model in DECODERS[:3]),
    *(Row("decode", model, (batch, 512), group="untuned") for model in DECODERS for batch in (16, 32)),
    *(Row("prompt", model, (1, length), group="untuned") for model in DECODERS for length in (9, 77, 300)),
    *(Row(kind, model, (1, 512), target=0.97) for model in DECODERS[:2] for kind in ("greedy", "sampled")),
    Row("growth", "qwen2-05b-int4", (1, 8000)),
    Row("prefix", "qwen2-05b-int4", (8, 4000)),
    Row("forward", "bert-base-fp16", (3, 77), group="untuned"),
    Row("forward", "bert-base-fp32", (8, 128), group="untuned"),
    Row("forward", "resnet50-fp16", (7,), group="untuned"),
    Row("forward", "vit-base-fp16", (5,), group="untuned"),
    Row("forward", "minilm-fp32", (5, 200), group="untuned"),
    *_no_slower(
        "wide",
        ("clip-text-fp16", (3, 77)),
        ("deberta-v3-fp32", (3, 77)),
        ("vit-huge-fp16", (3,)),
        ("swin-tiny-fp16", (3,)),
        ("convnext-tiny-fp32", (3,)),
        ("efficientnet-v2-fp32", (3,)),
        ("yolo11s-fp32", (1, 640, 640)),
    ),
    Row("forward", "yolo11s-fp32", (1, 640, 640), tf32=True, target=1.0, group="wide"),
    *_no_slower("wide", *((model, (1, 333)) for model in WIDE_DECODERS), kind="decode"),
    *_no_slower("wide", *((model, (32, 200)) for model in WIDE_DECODERS[:2]), kind="decode"),
    *_no_slower("wide", *((model, (3, 77)) for model in WIDE_DECODERS), kind="prompt"),
    *_no_slower(
        "published",
        ("minilm-int8", (1, 128)),
        ("whisper-tiny-encoder-fp32", (1,)),
        ("whisper-tiny-step-fp32", (1, 32, 1500)),
        ("t5-small-encoder-fp32", (1, 128)),
        ("t5-small-step-fp32", (1, 128, 32)),
        ("detr-resnet50-fp32", (1, 800, 800)),
        ("wav2vec2-base-fp32", (1, 160000)),
        ("dinov2-small-fp32", (1, 224, 224)),
        ("piper-fp32", (1, 100)),
        ("mobilenet-v2-fp32", (32, 224, 224)),
        ("mobilenet-v3-fp32", (1, 224, 224)),
        ("unet-fp16", (2, 64, 64)),
    ),
    *_no_slower(
        "integer",
        *(("minilm-dynamic-int8", (batch, 128)) for batch in (1, 32)),
        *(("bert-dynamic-int8", (batch, 128)) for batch in (1, 8)),
        *((f"resnet50-{recipe}-int8", (batch,)) for recipe in ("qdq", "qoperator") for batch in (1, 32)),
    ),
)


def select(patterns: Sequence[str]) -> list[Row]:
    """The rows whose names contain any of the shell patterns."""
    return [row for row in ROWS if any(fnmatch(row.name, f"*{pattern}*") for pattern in patterns)]
