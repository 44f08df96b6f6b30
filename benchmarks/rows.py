"""What is measured, and the target of each measurement."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Literal

Kind = Literal["forward", "untuned", "requests", "call", "startup"]


@dataclass(frozen=True)
class Row:
    kind: Kind
    model: str
    shape: tuple[int, ...]  # the model's free dimensions; for requests, their largest values
    tf32: bool = False
    target: float | None = None  # speed-up over the best peer
    target_us: float | None = None

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.model}/{'x'.join(map(str, self.shape))}{'/tf32' if self.tf32 else ''}"

    @property
    def full_precision(self) -> bool:
        return self.model.endswith("fp32") and not self.tf32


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
    Row("untuned", "bert-base-fp16", (3, 77)),
    Row("untuned", "bert-base-fp32", (8, 128)),
    Row("untuned", "resnet50-fp16", (7,)),
    Row("untuned", "vit-base-fp16", (5,)),
    Row("untuned", "minilm-fp32", (5, 200)),
)


def select(patterns: Sequence[str]) -> list[Row]:
    """The rows whose names contain any of the shell patterns."""
    return [row for row in ROWS if any(fnmatch(row.name, f"*{pattern}*") for pattern in patterns)]
