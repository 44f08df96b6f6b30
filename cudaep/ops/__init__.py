"""ONNX operators, one family a file. Importing a family registers it."""

from cudaep.ops import convolution, elementwise, indexing, linear, normalization, pooling, quantized, reduction, shape

__all__ = [
    "convolution",
    "elementwise",
    "indexing",
    "linear",
    "normalization",
    "pooling",
    "quantized",
    "reduction",
    "shape",
]
