"""com.microsoft's group norms, as diffusion models have them."""

from typing import Any

from cudaep import dtypes
from cudaep.errors import InputError, ModelError
from cudaep.ir import views
from cudaep.ir.compute import require, retype, widen
from cudaep.ir.values import Value
from cudaep.ops.elementwise import quick_gelu
from cudaep.ops.normalization import layer_norm
from cudaep.ops.registry import operator
from cudaep.ops.transformers import plus
from cudaep.ops.variants import attributes_of, from_channels_last, to_channels_last
from cudaep.plan.sizes import hints


@operator("GroupNorm", "com.microsoft")
def activated_group_norm(
    x: Value, scale: Value, shift: Value, *, groups: int, activation: int, channels_last: int = 1, epsilon: float = 1e-5
) -> Value:
    if activation not in (0, 1):
        raise ModelError(f"activation={activation}, where 0 (none) and 1 (SiLU) are accepted")
    require(x, dtypes.FLOATS)
    x = from_channels_last(x, channels_last)
    if x.rank < 3 or groups < 1 or x.shape[1] % groups != 0 or not scale.shape == shift.shape == x.shape[1:2]:
        raise InputError(f"{groups} groups and a scale of shape {hints(scale.shape)} do not fit {hints(x.shape)}")
    cut = (groups, x.shape[1] // groups)
    rows = widen(views.reshape(x, (x.shape[0], *cut, *x.shape[2:])))
    scale, shift = (views.reshape(each, (*cut, *[1] * (x.rank - 2))) for each in (scale, shift))
    result = layer_norm(rows, scale, shift, axis=2, epsilon=epsilon)[0]
    result = retype(quick_gelu(result, alpha=1.0) if activation else result, x.dtype)
    return to_channels_last(views.reshape(result, x.shape), channels_last)


@operator("SkipGroupNorm", "com.microsoft")
@attributes_of(activated_group_norm)
def skip_group_norm(
    x: Value, scale: Value, shift: Value, skip: Value, bias: Value | None = None, **attributes: Any
) -> list[Value]:
    if x.rank != 4 or skip.rank not in (2, 4):
        raise InputError(f"it needs images, and has the shapes {hints(x.shape)} and {hints(skip.shape)}")
    last = attributes.get("channels_last", 1)
    skip = views.unsqueeze(skip, (1, 2) if last else (2, 3)) if skip.rank == 2 else skip
    total = plus(x, skip, bias if last or bias is None else views.unsqueeze(bias, (1, 2)))
    return [activated_group_norm(total, scale, shift, **attributes), total]
