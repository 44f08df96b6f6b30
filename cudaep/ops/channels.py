"""Between ONNX's order of an image's axes, and the one with channels last."""

from cudaep.errors import InputError
from cudaep.ir import views
from cudaep.ir.values import Conv, Value
from cudaep.plan.sizes import hints

NEAR = 64  # how many values back a convolution is looked for


def from_channels_last(x: Value, wanted: int = 1) -> Value:
    if wanted and x.rank < 2:
        raise InputError(f"the shape {hints(x.shape)} has no channels")
    return views.move_axis(x, -1, 1) if wanted else x


def to_channels_last(x: Value, wanted: int = 1) -> Value:
    return views.move_axis(x, 1, -1) if wanted else x


def follows_convolution(x: Value) -> bool:
    """Then it most likely lies with its channels last. Only speed depends on the answer."""
    seen = [x]
    for value in seen:
        if isinstance(value, Conv) or len(seen) > NEAR:
            return isinstance(value, Conv)
        seen += [operand for operand in value.inputs if operand.rank > 2]
    return False
