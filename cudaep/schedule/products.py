"""The steps for matrix products, with copies only where strides will not do."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from cudaep import dtypes
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.quantized import dequantized, format_of
from cudaep.ir.values import MatMul, Quantized, Value
from cudaep.kernels.epilogue import Accumulator
from cudaep.kernels.expression import Affine, Apply, Expression, Load, Number, reshaped
from cudaep.kernels.generator import Generated
from cudaep.kernels.product import ALL_TOKENS, OwnProduct, Weights
from cudaep.kernels.warpgroup_product import Warpgroups
from cudaep.plan.layout import dense_strides, row_major
from cudaep.plan.sizes import Dim, Shape, at_least, hint, hints, multiple_of, product, same
from cudaep.plan.steps import Address, Gemm, Launch, Matrix, Scratch, Step
from cudaep.plan.traits import Traits
from cudaep.plan.weights import Weight
from cudaep.schedule.linear import Cut, Linear
from cudaep.schedule.tensors import Tensors, dense_load, describe
from cudaep.schedule.weights import is_weight

WORKSPACE_BYTES = 4 << 20
EXPANSION_BYTES = 256 << 20  # of a quantized weight, at one time
PART_BYTES = 256 << 20  # a larger weight is read in parts, resident or not, so that a small ring can stream it


def _as_matrix(load: Load, old: Shape, new: Shape, may_transpose: bool = True) -> Matrix | None:
    """`new` is (batch, rows, columns)."""
    folded = reshaped(load, old, new)
    if not isinstance(folded, Load) or folded.at.strides[0] < 0:
        return None
    for transposed in (False, True)[: 1 + may_transpose]:
        outer, inner = (2, 1) if transposed else (1, 2)
        leading = new[inner] if same(new[outer], 1) else folded.at.strides[outer]
        if (same(new[inner], 1) or same(folded.at.strides[inner], 1)) and leading >= new[inner]:
            return Matrix(load.address, leading, folded.at.strides[0], transposed)
    return None


def _matrix(tensors: Tensors, value: Value, shape: Shape, may_transpose: bool = True) -> Matrix:
    matrix = _as_matrix(tensors.in_memory(value), value.shape, shape, may_transpose)
    return matrix or Matrix(tensors.dense(value, row_major(value.rank)).address, shape[2], shape[1] * shape[2])


def _cut(features: int, nbytes: int, most_bytes: int) -> list[tuple[int, int]]:
    """The first and the count of each of a few nearly equal parts, which all begin aligned."""
    each = -(-features // (256 * -(-nbytes // most_bytes))) * 256
    return [(first, min(each, features - first)) for first in range(0, features, each)]


def _rows(w: Weights, first: int, count: int) -> Weights:
    """Some features. The codes say which bytes they are, and the smaller planes count as read whole."""
    if count == w.features:
        return w

    def row_bytes(plane: Address) -> int:
        return hint(plane.buffer.nbytes) // w.features

    scales, zeros = (plane and Address(plane.buffer, first * row_bytes(plane)) for plane in (w.scales, w.zeros))
    span = range(first * row_bytes(w.codes), (first + count) * row_bytes(w.codes))
    codes = Address(w.codes.buffer, span.start, span=span)
    return dataclasses.replace(w, features=count, codes=codes, scales=scales, zeros=zeros)


def _confined(step: Step, codes: Address) -> Step:
    """Declares that a generated kernel reads no more of a weight than `codes` spans."""
    assert isinstance(step, Launch)
    arguments = (
        dataclasses.replace(each, span=codes.span)
        if isinstance(each, Address) and each.buffer == codes.buffer
        else each
        for each in step.arguments
    )
    return dataclasses.replace(step, arguments=tuple(arguments))


def _expansions(
    tensors: Tensors, weight: Quantized, start: int, part: Weights, needed: Dim
) -> Iterator[tuple[int, int, Matrix]]:
    """Queues a part's features as plain numbers in scratch, some at a time: their first, count and place.

    `needed` is 0 for the sizes that our own kernel serves, which then take no such scratch.
    """
    for first, count in _cut(part.features, part.depth * part.features * part.dtype.itemsize, EXPANSION_BYTES):
        planes = [views.narrow(plane, 0, start + first, count) for plane in weight.inputs]
        plain = dequantized(planes, format_of(weight))
        out = dense_load(
            plain.dtype, plain.shape, row_major(plain.rank), Scratch(needed * plain.size * plain.dtype.itemsize)
        )
        tensors.generate(Generated(tensors.expression(plain), plain.shape, out), "expand quantized weights")
        if part.codes.span:
            tensors.steps[-1] = _confined(tensors.steps[-1], part.codes)
        yield first, count, Matrix(out.address, product(plain.shape[1:]), transposed=True)


def _weights(tensors: Tensors, weight: Value, decoder: bool) -> Weights:
    depth, features = hints(weight.shape)
    if not isinstance(weight, Quantized):
        codes = tensors.dense(weight, (1, 0)).address
        return Weights(weight.dtype, features, depth, codes, 8 * weight.dtype.itemsize, often_packed=decoder)
    codes, scales, *zeros = (tensors.dense(plane, (0, 1)).address for plane in weight.inputs)
    found = Weights(weight.dtype, features, depth, codes, weight.bits, weight.block, scales)
    if not zeros:
        return found
    zero_bits = 8 * weight.dtype.itemsize if weight.inputs[2].dtype == weight.dtype else weight.bits
    return dataclasses.replace(found, zeros=zeros[0], zero_bits=zero_bits)


def _own_product(value: MatMul, w: Weights, step: Gemm) -> OwnProduct | None:
    """The same for our own kernel, which reads rows 16 bytes at a time."""
    dtype, weight = value.dtype, value.inputs[1]
    sizes = step.a.address.offset, step.a.leading * dtype.itemsize, step.k * dtype.itemsize
    whole_words = not isinstance(weight, Quantized) or multiple_of(step.k, 8)
    if step.a.transposed or not whole_words or not all(multiple_of(size, 16) for size in sizes):
        return None

    def matrix(address: Address, row_stride: Dim) -> Load:
        strides = dense_strides((step.m, step.n), (0, 1))
        at = Affine(address.offset // dtype.itemsize, (0 if same(step.m, 1) else row_stride, strides[1]))
        return Load(dtype, (), at, address.buffer, step.m * step.out.leading)

    result: Expression = Accumulator(dtype, (), 0)
    if step.alpha != 1:
        result = Apply(dtype, (result, Number(dtypes.FLOAT32, (), np.array(step.alpha, np.float32))), fn.MULTIPLY)
    if step.bias:
        result = Apply(dtype, (result, matrix(step.bias, 0)), fn.ADD)
    if step.residual:
        result = Apply(dtype, (result, matrix(step.residual.address, step.residual.leading)), fn.ADD)
    out = matrix(step.out.address, step.out.leading)
    return OwnProduct(step.a.address, step.a.leading, step.m, w, 1, result, out, step.tf32)


def _columns(step: Gemm, first: int, count: int, b: Matrix) -> Gemm:
    def moved(address: Address) -> Address:
        return Address(address.buffer, address.offset + first * step.dtype.itemsize)

    out, residual = (m and dataclasses.replace(m, address=moved(m.address)) for m in (step.out, step.residual))
    assert out is not None
    bias, workspace = step.bias and moved(step.bias), Address(Scratch(WORKSPACE_BYTES))
    return dataclasses.replace(step, n=count, b=b, out=out, residual=residual, bias=bias, workspace=workspace)


def _surely_served(own: OwnProduct | None, traits: Traits) -> int:
    """The most tokens that our own kernels take of a quantized weight, whatever is fused into them."""
    return min(dataclasses.replace(own, parts=parts).most_tokens(traits) for parts in (1, 2)) if own else 0


def emit_matmul(tensors: Tensors, value: MatMul, traits: Traits, tf32: bool, decoder: bool) -> Linear | None:
    """For a product with a weight, also says what our own kernel could do in place of these steps."""
    a, b = value.inputs[:2]
    k, n = b.shape[-2:]
    batch = product(b.shape[:-2])
    m = product(value.shape[:-1]) if b.rank == 2 else value.shape[-2]
    left = _matrix(tensors, a, (batch, m, k))
    w = _weights(tensors, b, decoder) if isinstance(b, Quantized) or (b.rank == 2 and is_weight(b)) else None
    # With each output's weights in a row, tensor cores read both operands along k.
    right = Matrix(w.codes, k, transposed=True) if w else _matrix(tensors, b, (batch, k, n))
    bias = tensors.dense(value.bias, (0,)).address if value.bias else None
    residual = _matrix(tensors, value.residual, (batch, m, n), may_transpose=False) if value.residual else None
    out = Matrix(tensors.allocate(value, row_major(value.rank)).address, n, m * n)
    step = Gemm(
        value.dtype, batch, m, n, k, left, right, out, Address(Scratch(WORKSPACE_BYTES)), WORKSPACE_BYTES,
        value.alpha, bias, residual, tf32 and value.dtype == dtypes.FLOAT32, describe("cuBLASLt", value.origins),
    )  # fmt: skip
    if w is None:
        tensors.steps.append(step)
        return None
    if value.alpha != 1 or any("Gemm" in node.op for node in value.origins):
        w = dataclasses.replace(w, whole_sums=True)
    stored = all(isinstance(plane.buffer, Weight) for plane in (w.codes, w.scales, w.zeros) if plane)
    nbytes = -(-w.features * w.depth * w.bits // 8)
    own, cuts = _own_product(value, w, step), []
    for first, count in _cut(w.features, nbytes, PART_BYTES if stored else nbytes):
        rows = _rows(w, first, count)
        own_rows = own and own.narrowed(first, rows)
        if own and own_rows and any(isinstance(tile, Warpgroups) for tile in own_rows.variants(traits)):
            own = dataclasses.replace(own, arrivals=tensors.arrivals(traits))
        start, library = len(tensors.steps), _columns(step, first, count, Matrix(rows.codes, k, transposed=True))
        # Where our own kernels serve any number of tokens, the library's step only keeps their place.
        if isinstance(b, Quantized) and (most := _surely_served(own_rows, traits)) < ALL_TOKENS:
            for expansion in _expansions(tensors, b, first, rows, at_least(m, most + 1)):
                tensors.steps.append(_columns(library, *expansion))
        else:
            tensors.steps.append(library)
        cuts.append(Cut(first, rows, tensors.steps[start:]))
    return Linear(own, cuts, describe("own product", value.origins)) if own else None
