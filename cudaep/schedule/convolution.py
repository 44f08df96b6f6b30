"""The steps for convolutions."""

from cudaep import dtypes
from cudaep.ir import views
from cudaep.ir.values import Conv
from cudaep.plan.layout import channels_last
from cudaep.plan.sizes import Dim, Shape, multiple_of, product
from cudaep.plan.steps import Address, Convolution, Scratch
from cudaep.schedule.tensors import Tensors, describe

WORKSPACE_BYTES = 4 << 20


def _bias(tensors: Tensors, value: Conv) -> Address | None:
    bias = value.bias
    if bias is None and (value.relu or value.residual):
        bias = views.full(value.shape[1:2], 0, value.dtype)  # cuDNN's precompiled epilogues all begin with one
    return tensors.dense(bias, (0,)).address if bias else None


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
