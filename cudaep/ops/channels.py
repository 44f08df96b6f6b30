"""Between ONNX's order of an image's axes, and the one with channels last."""

from cudaep.errors import InputError
from cudaep.ir import views
from cudaep.ir.values import Value
from cudaep.plan.sizes import hints


def from_channels_last(x: Value, wanted: int = 1) -> Value:
    if wanted and x.rank < 2:
        raise InputError(f"the shape {hints(x.shape)} has no channels")
    return views.move_axis(x, -1, 1) if wanted else x


def to_channels_last(x: Value, wanted: int = 1) -> Value:
    return views.move_axis(x, 1, -1) if wanted else x
