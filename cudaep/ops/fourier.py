"""Fourier transforms and the Mel matrix. A complex tensor has a last axis of two numbers, and a real one of one."""

import math

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import DType
from cudaep.errors import InputError
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.compute import cast, require, retype, widen
from cudaep.ir.fold import contents, dims, ints, known
from cudaep.ir.formula import Formula
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.ops.attributes import TypeCode
from cudaep.ops.elementwise import UNARY, named_type
from cudaep.ops.registry import operator
from cudaep.plan.sizes import Dim, ceil_div, concrete, hint, hints, minimum, product
from cudaep.plan.steps import Kernel, Launch

THREADS = 256
ROW_BYTES = 16 << 10  # of the longest transform that a block holds, twice over and with its roots
LARGEST_RADIX = 64  # a pass takes its radix in operations for each element
MOST_POINTS = 1 << 30


def _radices(n: int) -> list[int] | None:
    found = []
    for radix in (4, *range(2, LARGEST_RADIX + 1)):
        while n % radix == 0:
            found.append(radix)
            n //= radix
    return found if n == 1 else None


def _roots(turns: Formula, n: int, dtype: DType) -> Value:
    """exp(-2 pi i turns / n), for integers with a last axis of size 1. Quarter turns come out exact."""
    last = turns.value.rank - 1
    quarters = (turns * 4 + Formula.count(2, last, last + 1) * n) % (4 * n)
    angle = (n - abs(quarters - 2 * n)).to(dtypes.FLOAT64) * (-math.pi / 2 / n)
    return cast(angle.apply(UNARY["Sin"]).value, dtype)


def _complex(x: Value) -> Value:
    return views.pad(x, x.rank - 1, 0, 2 - x.shape[-1], known(0, x.dtype))


def _conjugate(x: Value) -> Value:
    return x if x.shape[-1] == 1 else (Formula(x) * known([1, -1], x.dtype)).value


def _times(x: Value, y: Value) -> Value:
    real, imaginary = (Formula(views.narrow(y, y.rank - 1, part, 1)) for part in range(2))
    swapped = views.flip(_complex(x), x.rank - 1)
    return (real * _complex(x) + imaginary * known([-1, 1], x.dtype) * swapped).value


def _fitted(x: Value, n: Dim) -> Value:
    """With its last signal axis cut or padded to `n`."""
    axis = x.rank - 2
    return views.pad(views.narrow(x, axis, 0, minimum(n, x.shape[axis])), axis, 0, n - x.shape[axis], known(0, x.dtype))


def _launch(site: Site, n: int, kept: int) -> list[Launch]:
    x, each = site.call.inputs[0], max(512 // n, 1)
    radices = ", ".join(map(str, _radices(n) or [1]))
    constants = {"N": n, "KEPT": kept, "ROWS": each, "PARTS": concrete(x.shape[-1]), "THREADS": THREADS}
    source = sources.configured("fourier.cu", T=dtypes.c_name(x.dtype), RADICES=radices, **constants)
    rows = product(x.shape[:-2])
    arguments = *site.inputs, *site.results, rows
    return [Launch(Kernel("fourier", source), ceil_div(rows, each), THREADS, arguments, label="Fourier transform")]


def _transform(x: Value, n: int, kept: int) -> Value:
    """The first `kept` frequencies of x[..., n, 1 or 2]."""
    batch, axis, radices = x.shape[:-2], x.rank - 2, _radices(n)
    if radices is None:  # Bluestein's: a convolution with a chirp, by transforms of a better length
        size = 1 << (2 * n - 2).bit_length()
        at = Formula.count(size, 0, 2)
        at = at.where(at < n, (0 - at) + size)
        chirp = _roots(at * at % (2 * n), 2 * n, x.dtype)
        spread = _transform(_fitted(_times(x, views.narrow(chirp, 0, 0, n)), size), size, size)
        both = _times(spread, _transform(_conjugate(chirp), size, size))
        back = Formula(_conjugate(_transform(_conjugate(both), size, kept))) / size
        return _times(back.value, views.narrow(chirp, 0, 0, kept))
    if 2 * n * x.dtype.itemsize <= ROW_BYTES:
        roots = _roots(Formula.count(n, 0, 2), n, x.dtype)
        return call(_launch, [x, roots], [(x.dtype, (*batch, kept, 2))], n, kept)[0]
    rows = math.prod(radices[::2])  # as a matrix: its columns, a turn of each element, then its rows
    columns, swap = n // rows, [*range(axis), axis + 1, axis, axis + 2]
    first = _transform(views.permute(views.reshape(x, (*batch, rows, columns, x.shape[-1])), swap), rows, rows)
    turned = _times(first, _roots(Formula.count(columns, 0, 3) * Formula.count(rows, 1, 3), n, x.dtype))
    second = _transform(views.permute(turned, swap), columns, columns)
    return views.narrow(views.reshape(views.permute(second, swap), (*batch, n, 2)), axis, 0, kept)


def _check_signal(x: Value) -> None:
    require(x, dtypes.FLOATS)
    if x.rank < 2 or not (x.shape[-1] == 1 or x.shape[-1] == 2):
        raise InputError(f"the shape {hints(x.shape)} is no signal: its last axis must hold one number or two")


def _spectrum(x: Value, length: Dim, inverse: bool, onesided: bool) -> Value:
    """Along the last signal axis of a widened `x`."""
    n, axis = concrete(length), x.rank - 2
    if not 1 <= n <= MOST_POINTS:
        raise InputError(f"a transform has {n} points, where 1 to 2**30 are accepted")
    kept = n // 2 + 1 if onesided and not inverse else n
    if x.empty:
        return views.full((*x.shape[:axis], kept, 1 if onesided and inverse else 2), 0, x.dtype)
    if not inverse:
        return _transform(_fitted(x, n), n, kept)
    if onesided:  # the frequencies that are left out mirror these, so the real part counts them twice
        at = Formula.count(n, 0, 2)
        twice = ((at > 0) & (at * 2 < n)).to(x.dtype) + 1
        x = (Formula(_fitted(_fitted(x, n // 2 + 1), n)) * twice).value
    result = (Formula(_conjugate(_transform(_conjugate(_fitted(x, n)), n, n))) / n).value
    return views.narrow(result, axis + 1, 0, 1) if onesided else result


def _number(value: Value, role: str) -> Dim:
    if value.size != 1:
        raise InputError(f"its {role} has the shape {hints(value.shape)}, where one number is accepted")
    return dims(value, role)[0]


@operator("DFT")
def dft(
    x: Value,
    length: Value | None = None,
    along: Value | None = None,
    *,
    opset: int,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    _check_signal(x)
    axis = views.normalize_axis(concrete(_number(along, "axis")) if along else -2 if opset >= 20 else axis, x.rank)
    if axis == x.rank - 1:
        raise InputError("its last axis holds the parts of complex numbers, and cannot be transformed")
    usual = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    n = _number(length, "length") if length else usual
    result = _spectrum(widen(views.move_axis(x, axis, -2)), n, bool(inverse), bool(onesided))
    return retype(views.move_axis(result, -2, axis), x.dtype)


@operator("STFT")
def stft(
    x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    x = views.unsqueeze(x, [2]) if x.rank == 2 else x  # as PyTorch exports a real signal
    _check_signal(x)
    hop = concrete(_number(step, "frame step"))
    n = _number(length, "frame length") if length else window.size if window else x.shape[-2]
    if x.rank != 3 or hop < 1 or not 1 <= n <= x.shape[1] or (window and window.shape != (n,)):
        raise InputError(f"frames of {hint(n)} every {hop} do not fit its window, or the shape {hints(x.shape)}")
    shape = x.shape[0], (x.shape[1] - n) // hop + 1, n, x.shape[2]
    frames = Formula.wide(views.view(x, shape, [(0, 1), (1, hop), (1, 1), (2, 1)]))
    if window:
        frames *= Formula(views.unsqueeze(window, [1])).to(frames.value.dtype)
    # Exporters spell a phase as atan(imaginary / real), and turn it by pi where imaginary > 0. Exact zeros would make
    # it NaN for a constant signal, and -pi where atan2 gives pi. ONNX Runtime's rounding errors hide both.
    spectrum = Formula(_spectrum(frames.value, n, False, bool(onesided)))
    return retype((spectrum + float(np.finfo(spectrum.value.dtype).tiny)).value, x.dtype)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    bands: Value, length: Value, rate: Value, lowest: Value, highest: Value, *, output_datatype: TypeCode = 1
) -> Value:
    if any(value.size != 1 for value in (bands, length, rate, lowest, highest)):
        raise InputError("each of its inputs must be one number")
    count, n, hertz = (ints(value, "size")[0] for value in (bands, length, rate))
    low, high = (float(contents(value, "edge").reshape(())) for value in (lowest, highest))
    if not (0 <= count <= 1 << 20 and n > 0 and hertz > 0 and 0 <= low <= high < math.inf):
        raise InputError(f"no {count} bands lie from {low} to {high} Hz in {n} points at {hertz} Hz")
    mels = np.linspace(math.log1p(low / 700), math.log1p(high / 700), count + 2, endpoint=False)
    edges = (n + 1) * 700 * np.expm1(mels) // hertz
    left, peak, right = (Formula(known(edges[i : i + count], dtypes.FLOAT64)) for i in range(3))
    at = Formula.count(n // 2 + 1, 0, 2).to(dtypes.FLOAT64)
    slope = ((at - left) / (peak - left)).where(at < peak, (right - at) / (right - peak))
    weights = slope.where((at > left) & (at < right), at.equals(peak).to(dtypes.FLOAT64))
    return cast(weights.value, named_type(output_datatype))
