"""The steps for matrix products, convolutions and attention, with copies only where strides will not do."""

import dataclasses

from cudaep import dtypes
from cudaep.ir import views
from cudaep.ir.values import Attention, Conv, MatMul, Value
from cudaep.kernels.attention import Strided, attention
from cudaep.kernels.expression import Load
from cudaep.plan.layout import channels_last, row_major
from cudaep.plan.sizes import Dim, Shape, multiple_of, product, same
from cudaep.plan.steps import Address, Convolution, Gemm, Matrix, Scratch
from cudaep.plan.traits import Traits
from cudaep.schedule.tensors import Tensors, describe, reshaped
from cudaep.schedule.weights import is_weight

WORKSPACE_BYTES = 4 << 20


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


def _bias(tensors: Tensors, value: MatMul | Conv) -> Address | None:
    bias = value.bias
    if bias is None and isinstance(value, Conv) and (value.relu or value.residual):
        bias = views.full(value.shape[1:2], 0, value.dtype)  # cuDNN's precompiled epilogues all begin with one
    return tensors.dense(bias, (0,)).address if bias else None


def emit_matmul(tensors: Tensors, value: MatMul, tf32: bool) -> None:
    a, b = value.inputs[:2]
    k, n = b.shape[-2:]
    batch = product(b.shape[:-2])
    m = product(value.shape[:-1]) if b.rank == 2 else value.shape[-2]
    left, right = _matrix(tensors, a, (batch, m, k)), None
    if b.rank == 2 and is_weight(b):
        # With each output's weights in a row, tensor cores read both operands along k.
        right = _as_matrix(tensors.dense(b, (1, 0)), b.shape, (1, k, n))
    right = right or _matrix(tensors, b, (batch, k, n))
    bias = _bias(tensors, value)
    residual = _matrix(tensors, value.residual, (batch, m, n), may_transpose=False) if value.residual else None
    out = Matrix(tensors.allocate(value, row_major(value.rank)).address, n, m * n)
    workspace = Address(Scratch(WORKSPACE_BYTES))
    tensors.steps.append(
        Gemm(
            value.dtype, batch, m, n, k, left, right, out, workspace, WORKSPACE_BYTES,
            value.alpha, bias, residual, tf32 and value.dtype == dtypes.FLOAT32, describe("cuBLASLt", value.origins),
        )
    )  # fmt: skip


def emit_conv(tensors: Tensors, value: Conv, tf32: bool) -> None:
    order = channels_last(value.rank)
    x, w = value.inputs[:2]
    x_at, w_at = (tensors.dense(operand, order).address for operand in (x, w))
    bias, residual = _bias(tensors, value), tensors.dense(value.residual, order).address if value.residual else None
    height = value.rank == 3  # cuDNN has no convolution along one axis, so it gets a second of size 1

    def planar(shape: Shape) -> Shape:
        return (*shape[:2], *[1] * height, *shape[2:])

    tensors.steps.append(
        Convolution(
            value.dtype, x_at, planar(x.shape), w_at, planar(w.shape),
            tensors.allocate(value, order).address, planar(value.shape),
            (0,) * height + value.pads_before, (0,) * height + value.pads_after,
            (1,) * height + value.strides, (1,) * height + value.dilations,
            *_convolution_workspace(value), bias, residual, value.relu,
            tf32 and value.dtype == dtypes.FLOAT32, describe("cuDNN, channels last", value.origins),
        )
    )  # fmt: skip


def _convolution_workspace(value: Conv) -> tuple[Address, Dim]:
    """cuDNN's tensor-core engines copy tensors whose channels are not aligned, and need room to pad them."""
    x, w = value.inputs[:2]
    nbytes: Dim = WORKSPACE_BYTES
    if not (multiple_of(x.shape[1], 4) and multiple_of(value.shape[1], 8)):
        for tensor in x, w, value:
            nbytes += (
                product(size + 7 * (axis == 1) for axis, size in enumerate(tensor.shape)) * 2 * tensor.dtype.itemsize
            )
    return Address(Scratch(nbytes)), nbytes


def _rows(tensors: Tensors, value: Value) -> Strided:
    load = tensors.in_memory(value)
    aligned = all(multiple_of(size * value.dtype.itemsize, 16) for size in (load.at.offset, *load.at.strides[:3]))
    if not aligned or not same(load.at.strides[3], 1):
        load = tensors.dense(value, row_major(4))
    return Strided(load.address, load.at.strides[:3])


def emit_attention(tensors: Tensors, value: Attention, traits: Traits, tf32: bool) -> None:
    q, k, v = (_rows(tensors, operand) for operand in value.inputs[:3])
    mask = tensors.in_memory(value.inputs[3]) if len(value.inputs) > 3 else None
    out = tensors.allocate(value, (0, 2, 1, 3))  # heads side by side, as the next product reads them
    batch, heads, queries, value_size = value.shape
    keys, head_size = value.inputs[1].shape[2:]
    assert isinstance(head_size, int) and isinstance(value_size, int)
    launches = attention(
        traits, value.dtype, batch=batch, heads=heads, queries=queries, keys=keys,
        head_size=head_size, value_size=value_size, q=q, k=k, v=v, out=Strided(out.address, out.at.strides[:3]),
        mask=Strided(mask.address, mask.at.strides) if mask else None,
        scale=value.scale, zero_nan_rows=value.zero_nan_rows, tf32=tf32 and value.dtype == dtypes.FLOAT32,
    )  # fmt: skip
    label = describe("flash attention", value.origins)
    tensors.steps += [dataclasses.replace(launch, label=label) for launch in launches]
