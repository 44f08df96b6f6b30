"""What is measured, and the target of each measurement."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Literal, get_args

DecoderKind = Literal["decode", "growing", "prompt"]
GeneratorKind = Literal["greedy", "sampled", "growth", "prefix"]
Kind = Literal["forward", "untuned", "requests", "call", "startup", DecoderKind, GeneratorKind]
DECODER_KINDS, GENERATOR_KINDS = get_args(DecoderKind), get_args(GeneratorKind)


@dataclass(frozen=True)
class Row:
    kind: Kind
    model: str
    shape: tuple[int, ...]  # the model's free dimensions; for requests, their largest values; else batch, tokens
    tf32: bool = False
    target: float | None = None  # speed-up over the best peer; for `Generator`, over the bare step
    target_us: float | None = None
    packed_target: float | None = None  # `target` is for raw weights
    error_limit: float | None = None  # where the usual ones do not apply

    @property
    def name(self) -> str:
        note = "/tf32" if self.tf32 else "/untuned" if self.kind in DECODER_KINDS and not self.target else ""
        return f"{self.kind}/{self.model}/{'x'.join(map(str, self.shape))}{note}"

    @property
    def full_precision(self) -> bool:
        return self.model.endswith("fp32") and not self.tf32


DECODERS = ("qwen2-05b-int4", "llama-1b-fp16", "llama-8b-int4", "llama-8b-bf16")
LATER_WAVES = (DECODERS[1:3], DECODERS[3:])  # 80 GB do not hold their sessions beside those of the other models
KV_SLACK, KV_SLACK_BYTES = 0.1, 64 << 20  # how far the committed cache may exceed what is used
NUMPY_TARGET = 2.5  # geometric mean over the forward rows, NumPy in and out, default options on both sides
ROWS = (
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
    Row("startup", "bert-base-fp16", (1, 128)),
    Row("startup", "resnet50-fp16", (1,)),
    Row("startup", "vit-base-fp16", (1,)),
    Row("startup", "minilm-fp32", (1, 128)),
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
    *(Row("decode", model, (batch, 512)) for model in DECODERS for batch in (16, 32)),
    *(Row("prompt", model, (1, length)) for model in DECODERS for length in (9, 77, 300)),
    *(Row(kind, model, (1, 512), target=0.97) for model in DECODERS[:2] for kind in ("greedy", "sampled")),
    Row("growth", "qwen2-05b-int4", (1, 8000)),
    Row("prefix", "qwen2-05b-int4", (8, 4000)),
    Row("untuned", "bert-base-fp16", (3, 77)),
    Row("untuned", "bert-base-fp32", (8, 128)),
    Row("untuned", "resnet50-fp16", (7,)),
    Row("untuned", "vit-base-fp16", (5,)),
    Row("untuned", "minilm-fp32", (5, 200)),
)


def select(patterns: Sequence[str]) -> list[Row]:
    """The rows whose names contain any of the shell patterns."""
    return [row for row in ROWS if any(fnmatch(row.name, f"*{pattern}*") for pattern in patterns)]
