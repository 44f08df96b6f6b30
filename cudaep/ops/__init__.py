"""ONNX operators, one family a file. Importing a family registers it."""

from cudaep.ops import (
    attention,
    convolution,
    elementwise,
    grouped_attention,
    indexing,
    linear,
    normalization,
    pooling,
    quantized,
    reduction,
    rotary,
    shape,
)

__all__ = [
    "attention",
    "convolution",
    "elementwise",
    "grouped_attention",
    "indexing",
    "linear",
    "normalization",
    "pooling",
    "quantized",
    "reduction",
    "rotary",
    "shape",
]
