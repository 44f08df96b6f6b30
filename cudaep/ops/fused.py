"""com.microsoft's products and convolutions with their neighbours fused in. They are taken apart, and fuse again."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

from cudaep import dtypes
from cudaep.errors import InputError, ModelError
from cudaep.ir import views
from cudaep.ir.compute import matmul, plus, require
from cudaep.ir.fold import known
from cudaep.ir.values import Value
from cudaep.ops.attributes import attributes_of, one_of
from cudaep.ops.channels import from_channels_last, to_channels_last
from cudaep.ops.convolution import conv
from cudaep.ops.elementwise import clip, gelu
from cudaep.ops.linear import gemm, scaled_matmul
from cudaep.ops.pooling import max_pool
from cudaep.ops.registry import NEWEST_OPSET, OPERATORS, operator
from cudaep.plan.sizes import hints

# Each with its attributes, in the order of a convolution's `activation_params`.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
Activation: TypeAlias = Annotated[str, one_of(["", *_ACTIVATIONS])]


def _activated(x: Value, name: str, given: dict[str, float]) -> Value:
    if not name:
        return x
    if unknown := given.keys() - _ACTIVATIONS[name]:
        raise ModelError(f"{name} has no parameter {min(unknown)}")
    if name == "Clip":
        return clip(x, *(known(given[side], x.dtype) if side in given else None for side in _ACTIVATIONS[name]))
    result = OPERATORS["", name].lower(x, **given)
    assert isinstance(result, Value)
    return result


def _turned(x: Value, matrix: int, batch: int) -> Value:
    """With `batch`, the first axis is that of the matrix's rows, and so moves behind those of the batch."""
    if batch:
        if x.rank < 3:
            raise InputError(f"the shape {hints(x.shape)} has no batch to transpose")
        x = views.move_axis(x, 0, -2)
    return views.swap_last(x) if matrix and x.rank > 1 else x


@operator("FusedMatMul", "com.microsoft")
@operator("TransposeMatMul", "com.microsoft")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    require(a, dtypes.FLOATS)
    return scaled_matmul(_turned(a, transA, transBatchA), _turned(b, transB, transBatchB), alpha)


@operator("FusedGemm", "com.microsoft")
@attributes_of(gemm, "opset")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    numbers = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    given = {name: number for name, number in numbers.items() if number is not None}
    return _activated(gemm(a, b, c, opset=NEWEST_OPSET, **attributes), activation, given)


@operator("GemmFastGelu", "com.microsoft")
def gemm_fast_gelu(x: Value, w: Value, bias: Value | None = None) -> Value:
    return gelu(plus(matmul(x, w), bias), approximate="tanh")


@operator("FusedConv", "com.microsoft")
@attributes_of(conv)
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: Activation = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    result = plus(conv(x, w, bias, **window), residual)
    names = _ACTIVATIONS.get(activation, ())
    if names and len(activation_params) != len(names):
        raise ModelError(f"{activation} needs {len(names)} activation_params")
    return _activated(result, activation, dict(zip(names, activation_params, strict=False)))


@operator("NhwcFusedConv", "com.microsoft")
@attributes_of(fused_conv)
def nhwc_fused_conv(
    x: Value, w: Value, bias: Value | None = None, residual: Value | None = None, **attributes: Any
) -> Value:
    residual = residual and from_channels_last(residual)
    return to_channels_last(fused_conv(from_channels_last(x), w, bias, residual, **attributes))


@operator("NhwcConv", "com.microsoft")
@attributes_of(conv)
def nhwc_conv(x: Value, w: Value, bias: Value | None = None, **window: Any) -> Value:
    """Here the filters have their channels last too."""
    return to_channels_last(conv(from_channels_last(x), from_channels_last(w), bias, **window))


@operator("NhwcMaxPool", "com.microsoft")
@attributes_of(max_pool, "storage_order")
def nhwc_max_pool(x: Value, **window: Any) -> Value:
    return to_channels_last(max_pool(from_channels_last(x), **window)[0])
