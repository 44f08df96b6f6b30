"""Random tensors. Element i of a stream is a hash of the stream's state and i, so it fuses like any function."""

import math
import os
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import ml_dtypes
import numpy as np
from onnx import TensorProto

from cudaep import dtypes
from cudaep.dtypes import Array, DType
from cudaep.errors import InputError, ModelError
from cudaep.graph.model import Node
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.compute import cast, reduce, require
from cudaep.ir.fold import known, uniform
from cudaep.ir.formula import Formula
from cudaep.ir.functions import Function
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.ops.attributes import Count, OptionalTypeCode, TypeCode, between
from cudaep.ops.elementwise import UNARY, named_type
from cudaep.ops.reduction import position_of
from cudaep.ops.registry import OWN_DOMAIN, Expansion, operator
from cudaep.ops.writer import Writer
from cudaep.plan.layout import dense_strides, row_major
from cudaep.plan.sizes import Dim, hints
from cudaep.plan.steps import FAULT, Kernel, Launch

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def _mix(z: Array) -> Array:
    z = z.astype(np.uint64)
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return np.asarray(z ^ z >> 31).astype(np.int64)


# SplitMix64's finalizer.
_MIX = Function(
    "mix",
    "[](u64 z) {{ z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull; z = (z ^ z >> 27) * 0x94d049bb133111ebull;"
    " return i64(z ^ z >> 31); }}({0})",
    _mix,
    frozenset({dtypes.INT64}),
)
_TOP_BITS = Function("top_bits", "i64(u64({0}) >> (64 - {1}))", lambda z, n: z >> (64 - n) & (1 << n) - 1, _MIX.accepts)


def _start(site: Site, seed: int, node: object) -> list[Launch]:
    """`node` only keeps equal nodes apart."""
    kernel = Kernel("start_stream", sources.read("random.cu"))
    return [Launch(kernel, 1, 32, (site.results[0], FAULT, seed), label="start a random stream")]


class _Stream:
    """Each run has another. With a seed, a new session gives the same ones in the same order."""

    def __init__(self, seed: float | None) -> None:
        bits = os.urandom(8) if seed is None else np.float64(seed).tobytes()
        start = int(_mix(np.frombuffer(bits, np.int64))[0])
        (state,) = call(_start, [known(0)], [(dtypes.INT64, ())], start, object())
        self._state, self._drawn = Formula(state), 0

    def uniform(self, shape: Sequence[Dim], dtype: DType) -> Formula:
        """In [0, 1), widened, and exact in `dtype`."""
        self._drawn += 1
        key = (self._state + self._drawn).apply(_MIX)
        index = Formula(views.full(shape, 0, dtypes.INT64))
        for axis, stride in enumerate(dense_strides(shape, row_major(len(shape)))):
            index += Formula.count(shape[axis], axis, len(shape)) * stride
        bits = ml_dtypes.finfo(dtype).nmant + 1  # type: ignore[no-untyped-call]
        drawn = (index * _GOLDEN + key).apply(_MIX).apply(_TOP_BITS, bits)
        return drawn.to(dtypes.widened(dtype)) * 2.0**-bits

    def exponential(self, shape: Sequence[Dim], dtype: DType) -> Formula:
        return 0 - (1 - self.uniform(shape, dtype)).apply(fn.LOG)


def _float_type(code: int | None, like: Value | None = None) -> DType:
    dtype = like.dtype if like and code is None else named_type(1 if code is None else code)
    if dtype not in dtypes.FLOATS:
        raise ModelError(f"its dtype is {dtype}, where floats are accepted")
    return dtype


@operator("RandomUniformLike")
def uniform_like(
    x: Value, *, dtype: OptionalTypeCode = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    kind = _float_type(dtype, x)
    return cast((_Stream(seed).uniform(x.shape, kind) * (high - low) + low).value, kind)


@operator("RandomNormalLike")
def normal_like(
    x: Value, *, dtype: OptionalTypeCode = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    """Box and Muller's transform."""
    kind, stream = _float_type(dtype, x), _Stream(seed)
    radius = (stream.exponential(x.shape, dtypes.widened(kind)) * 2).apply(fn.SQRT)
    angle = stream.uniform(x.shape, dtypes.widened(kind)) * (2 * math.pi)
    return cast((radius * angle.apply(UNARY["Cos"]) * scale + mean).value, kind)


@operator("RandomUniform")
def random_uniform(
    *,
    shape: Annotated[Sequence[int], between(0)],
    dtype: TypeCode = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    return uniform_like(views.full(shape, 0, dtypes.FLOAT32), dtype=dtype, low=low, high=high, seed=seed)


@operator("RandomNormal")
def random_normal(
    *,
    shape: Annotated[Sequence[int], between(0)],
    dtype: TypeCode = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return normal_like(views.full(shape, 0, dtypes.FLOAT32), dtype=dtype, mean=mean, scale=scale, seed=seed)


@operator("Bernoulli")
def bernoulli(x: Value, *, dtype: OptionalTypeCode = None, seed: float | None = None) -> Value:
    require(x, dtypes.FLOATS)
    drawn = _Stream(seed).uniform(x.shape, dtypes.widened(x.dtype)) < Formula.wide(x)
    return cast(drawn.value, x.dtype if dtype is None else named_type(dtype))


@operator("Multinomial")
def multinomial(x: Value, *, dtype: Literal[6, 7] = 6, sample_size: Count = 1, seed: float | None = None) -> Value:
    """With Gumbel noise on each logit, each class is the greatest in proportion to its probability."""
    require(x, dtypes.FLOATS)
    if x.rank != 2 or x.shape[1] == 0:
        raise InputError(f"the shape {hints(x.shape)} is no batch of logits")
    logits = Formula.wide(views.unsqueeze(x, [1]))
    logits -= reduce(fn.MAXIMUM, logits.value, [2])
    noise = _Stream(seed).exponential((x.shape[0], sample_size, x.shape[1]), logits.value.dtype)
    scores = logits - noise.apply(fn.MAXIMUM, 1e-30).apply(fn.LOG)
    return cast(position_of(fn.MAXIMUM, scores.value, axis=2, keepdims=0), named_type(dtype))


@operator("Dropout")
def dropout(
    x: Value,
    share: Value | None = None,
    training: Value | None = None,
    *,
    node: Node,
    ratio: float = 0.5,
    seed: int | None = None,
) -> list[Value] | Expansion:
    """Before opset 10, the mask has the input's type."""
    if training is None or uniform(training) == 0 or (share and uniform(share) == 0):
        return [x, views.full(x.shape, True, dtypes.BOOL if node.opset >= 10 else x.dtype)]
    # A seam may lie between the two outputs, and what is lowered again behind it would draw again.
    new, seeded = Writer(node, node.scope), dict[str, Any]() if seed is None else {"seed": seed}
    noise = new.add("RandomUniformLike", node.inputs[0], dtype=TensorProto.FLOAT, **seeded)
    new.add("Drop", noise, *node.inputs, to=node.outputs, domain=OWN_DOMAIN)
    return Expansion(new.nodes)


@operator("Drop", OWN_DOMAIN)
def drop(noise: Value, x: Value, share: Value | None, training: Value) -> list[Value]:
    wide = Formula.wide(x)
    dropped = Formula(views.reshape(share, ()) if share else known(0.5, x.dtype)).to(wide.value.dtype)
    dropped = dropped.where(Formula(views.reshape(training, ())), 0)
    kept = Formula(noise).to(wide.value.dtype) >= dropped
    return [(wide * kept.to(wide.value.dtype) / (1 - dropped)).to(x.dtype).value, kept.value]
