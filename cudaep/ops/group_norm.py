"""com.microsoft's group norms, as diffusion models have them."""

from typing import Any, Literal

from cudaep.errors import InputError
from cudaep.ir import views
from cudaep.ir.compute import plus
from cudaep.ir.values import Value
from cudaep.ops.attributes import Positive, attributes_of
from cudaep.ops.channels import from_channels_last, to_channels_last
from cudaep.ops.elementwise import swish
from cudaep.ops.normalization import group_norm
from cudaep.ops.registry import operator
from cudaep.plan.sizes import hints


@operator("GroupNorm", "com.microsoft")
def activated_group_norm(
    x: Value,
    scale: Value,
    shift: Value,
    *,
    groups: Positive,
    activation: Literal[0, 1],
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    result = group_norm(from_channels_last(x, channels_last), scale, shift, num_groups=groups, epsilon=epsilon)
    return to_channels_last(swish(result) if activation else result, channels_last)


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
