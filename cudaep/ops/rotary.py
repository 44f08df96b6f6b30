"""RotaryEmbedding, ONNX's and com.microsoft's."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias

import numpy as np

from cudaep import dtypes
from cudaep.errors import InputError, ModelError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.attention import join_heads, split_heads
from cudaep.ir.compute import apply, cast, require, require_alike
from cudaep.ir.fold import known
from cudaep.ir.rotary import never_from_the_end, rotate, rows_at
from cudaep.ir.values import Value
from cudaep.ops.attributes import one_of
from cudaep.ops.registry import operator
from cudaep.plan.sizes import concrete, hint, hints

UnitScale: TypeAlias = Annotated[float, one_of([1.0], "Multiply it into the tables")]


def _embed(x: Value, cos: Value, sin: Value, heads: int, size: int, interleaved: int) -> Value:
    """`size` features turn, or all if it is 0."""
    require(x, dtypes.FLOATS)
    require_alike(x, cos, sin)
    split = x if x.rank == 4 else split_heads(x, heads)
    pairs = (size or split.shape[3]) // 2
    if cos.rank != 3 or sin.rank != 3 or cos.shape[2] != pairs:
        raise InputError(
            f"its cosines have the shape {hints(cos.shape)}, where [batch, positions, {hint(pairs)}] is needed"
        )
    turned = rotate(split, cos, sin, bool(interleaved))
    return turned if x.rank == 4 else join_heads(turned)


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    if positions is not None:
        cos, sin = rows_at(cos, positions), rows_at(sin, positions)
    return _embed(x, cos, sin, num_heads, rotary_embedding_dim, interleaved)


def _check(x: Value, num_heads: int, rotary_embedding_dim: int) -> None:
    if rotary_embedding_dim and not num_heads:
        raise ModelError("rotary_embedding_dim needs num_heads")
    if x.rank not in (3, 4):
        raise InputError(f"its input has the shape {hints(x.shape)}, where 3 or 4 axes are needed")


def _embed_rows(x: Value, cos: Value, sin: Value, num_heads: int, rotary_embedding_dim: int, interleaved: int) -> Value:
    if rotary_embedding_dim:  # the tables may be as wide as for whole heads
        cos, sin = (views.narrow(t, 2, 0, min(t.shape[2], rotary_embedding_dim // 2)) for t in (cos, sin))
    heads = num_heads or concrete(x.shape[-1] // max(2 * cos.shape[-1], 1))
    return _embed(x, cos, sin, heads, rotary_embedding_dim, interleaved)


@operator("RotaryEmbedding", "com.microsoft")
def contrib_rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: UnitScale = 1.0,
) -> Value:
    _check(x, num_heads, rotary_embedding_dim)
    if positions.rank < 2:  # the first token's position, for the whole batch
        first = cast(views.reshape(positions, (1, 1)), dtypes.INT64)
        positions = apply(fn.ADD, first, views.iota(x.shape[-2]))
    cos, sin = rows_at(cos, positions), rows_at(sin, positions)
    return _embed_rows(x, cos, sin, num_heads, rotary_embedding_dim, interleaved)


@operator("MRotaryEmbedding", "com.microsoft")
def multimodal_rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Sequence[int],
    mrope_layout: Literal[0, 1] = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: UnitScale = 1.0,
) -> Value:
    """A token has a position in time, height and width, and each pair of features turns by one of them."""
    _check(x, num_heads, rotary_embedding_dim)
    if positions.rank != 3 or positions.shape[0] != 3 or cos.rank != 2 or cos.shape != sin.shape:
        raise InputError(f"its positions {hints(positions.shape)} or its tables {hints(cos.shape)} have a wrong shape")
    pairs = min(concrete(cos.shape[1]), rotary_embedding_dim // 2 or concrete(cos.shape[1]))
    if len(mrope_section) != 3 or min(mrope_section) < 0 or sum(mrope_section) != pairs:
        raise ModelError(f"mrope_section must be 3 counts that add up to {pairs}")
    streams = np.repeat(np.arange(3), mrope_section)
    if mrope_layout:
        turns, streams = np.divmod(np.arange(pairs), 3)
        streams = np.where(turns < np.take(mrope_section, streams), streams, 0)
    shape = (*positions.shape[1:], pairs)
    rows = views.take(positions, [known(streams), views.positions(shape, 0), views.positions(shape, 1)])
    places = [never_from_the_end(cast(rows, dtypes.INT64), cos.shape[0]), views.positions(shape, 2)]
    return _embed_rows(
        x, views.take(cos, places), views.take(sin, places), num_heads, rotary_embedding_dim, interleaved
    )
