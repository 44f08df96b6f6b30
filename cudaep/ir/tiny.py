"""Conversions of the types of a byte or less. Nothing computes in those: kernels move their codes, a byte each."""

import functools

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import Array, DType
from cudaep.ir.functions import Function

_SPECIALS = {
    "float8_e5m2": "BOTH",
    "float8_e4m3fn": "TOP_NAN",
    "float8_e4m3fnuz": "ZERO_NAN",
    "float8_e5m2fnuz": "ZERO_NAN",
}
_CARRIES = {"up": 1, "nearest": 1 << 22, "down": 1 << 23}  # the least mantissa of a float32 that rounds up


def _format(dtype: DType) -> str:
    """Its name in kernels/tiny.cuh."""
    info = dtypes.limits(dtype)
    return f"TinyFloat<{info.bits}, {info.nmant}, {1 - info.minexp}, Special::{_SPECIALS.get(dtype.name, 'NONE')}>"


def _rounded_to_odd(x: Array) -> Array:
    """As `round_to_odd` in kernels/primitives.cuh, but for integers past 2^53."""
    exact, near = x.astype(np.float64), x.astype(np.float32)
    odd = (near.view(np.uint32) - (abs(near) > abs(exact)).astype(np.uint32)) | np.uint32(1)
    return np.where((near == exact) | np.isnan(near), near, odd.view(np.float32))


@functools.cache
def decoder(dtype: DType) -> Function:
    """Gives `dtypes.decoded(dtype)`."""
    wide, unused = dtypes.decoded(dtype), 8 - dtypes.bits(dtype)
    if dtype in dtypes.TINY_INTEGERS:
        code = f"{{T}}({{T}}({{0}} << {unused}) >> {unused})"
    else:
        code = "decode_exponent({0})" if dtype == dtypes.EXPONENT else _format(dtype) + "::decode({0})"
    return Function("decode", code, lambda x: x.astype(wide), frozenset({dtype}), wide)


@functools.cache
def encoder(dtype: DType, saturate: bool, round_mode: str) -> Function:
    """Tiny integers are made from integers, whose higher bits are dropped."""
    mask, carry = (1 << dtypes.bits(dtype)) - 1, _CARRIES[round_mode]

    def integer(x: Array) -> Array:
        return (x.astype(np.uint8) & np.uint8(mask)).view(dtype)

    def exponent(x: Array) -> Array:
        size = abs(_rounded_to_odd(x))
        fraction, power = np.frexp(size)
        code = np.where(np.isinf(size), 255, power + 126 + ((2 * fraction - 1) * 2**23 >= carry))
        inside = (size >= 2.0**-127) & (size <= 2.0**127)
        code = np.where(size < 2.0**-127, 0, np.minimum(code, 254)) if saturate else np.where(inside, code, 255)
        return np.asarray(np.where(np.isnan(size), 255, code), np.uint8).view(dtype)

    def real(x: Array) -> Array:
        x, largest = _rounded_to_odd(x), float(dtypes.limits(dtype).max)
        x = x if dtype.name in _SPECIALS else np.where(np.isnan(x), 0, x)
        return np.asarray(np.clip(x, -largest, largest) if saturate else x).astype(dtype)

    if dtype in dtypes.TINY_INTEGERS:
        return Function("encode", f"u8({{0}} & {mask})", integer, dtypes.INTEGERS, dtype)
    if dtype == dtypes.EXPONENT:
        code = f"encode_exponent<{carry}, {int(saturate)}>({{0}})"
        return Function("encode", code, exponent, dtypes.SUPPORTED, dtype, jumps=True)
    return Function(
        "encode", f"{_format(dtype)}::encode<{int(saturate)}>({{0}})", real, dtypes.SUPPORTED, dtype, jumps=True
    )
