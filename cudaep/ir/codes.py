"""Reading constants whose elements are packed into less than a byte each."""

from cudaep import dtypes
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, bit_cast, cast
from cudaep.ir.fold import known
from cudaep.ir.values import Nibbles, Value


def unpacked(value: Nibbles) -> Value:
    """Lookups and shifts, which the kernel that reads the elements takes in."""
    (packed,), bits = value.inputs, dtypes.bits(value.dtype)
    first_bit = views.reshape(views.iota(value.size, 0, bits), value.shape)
    place = apply(fn.SHIFT_RIGHT, first_bit, 3)
    word = cast(views.take(packed, [place]), dtypes.INT32)
    if 8 % bits:
        following = views.take(packed, [apply(fn.MINIMUM, apply(fn.ADD, place, 1), known(packed.shape[0] - 1))])
        word = apply(fn.BIT_OR, word, apply(fn.SHIFT_LEFT, cast(following, dtypes.INT32), 8))
    code = apply(fn.SHIFT_RIGHT, word, apply(fn.BIT_AND, cast(first_bit, dtypes.INT32), 7))
    return bit_cast(cast(apply(fn.BIT_AND, code, (1 << bits) - 1), dtypes.UINT8), value.dtype)
