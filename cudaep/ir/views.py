"""Making values that rearrange elements, and compute nothing."""

import dataclasses
import itertools
from collections.abc import Sequence

from cudaep import dtypes
from cudaep.dtypes import DType
from cudaep.errors import InputError, ModelError
from cudaep.graph.model import PackedSource, Stored
from cudaep.ir.fold import folded, known, uniform
from cudaep.ir.values import Concat, Constant, Iota, Nibbles, Reshape, Source, Take, Value, View
from cudaep.plan.layout import reshape_groups
from cudaep.plan.sizes import Dim, Shape, Size, hints, is_empty, product, same, same_shape

EAGER_FLOATS = 64  # scalars and the like; longer vectors are weights
CONCAT_WIDTH = 16  # a kernel tests each part in turn, and has an argument for each


def constant(stored: Stored) -> Value:
    if isinstance(stored.source, PackedSource):
        return Nibbles(stored.dtype, stored.shape, (constant(stored.source.packed),))
    value = Constant(stored.dtype, stored.shape, (), stored)
    return value if stored.dtype in dtypes.FLOATS and value.size > EAGER_FLOATS else folded(value)


def full(shape: Sequence[Dim], number: object, dtype: DType) -> Value:
    return broadcast(known(number, dtype), shape)


def iota(count: Dim, start: Dim = 0, step: Dim = 1) -> Value:
    return Iota(dtypes.INT64, (_extent(count),), (), start, step)


def positions(shape: Sequence[Dim], axis: int) -> Value:
    """Each element's index along `axis`."""
    return view(iota(shape[axis]), shape, [(0, 1) if i == axis else None for i in range(len(shape))])


def _extent(size: Dim) -> Dim:
    return size if size > 0 else 0


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> list[int]:
    found = [normalize_axis(axis, rank) for axis in axes]
    if len(set(found)) != len(found):
        raise InputError(f"the axes {list(axes)} name one axis twice")
    return found


def view(x: Value, shape: Sequence[Dim], sources: Sequence[Source], starts: Sequence[Dim] | None = None) -> Value:
    """See `View`. The caller keeps it within bounds."""
    shape = tuple(map(_extent, shape))
    sources = [
        None if same(n, 1) or s is None or same(x.shape[s[0]], 1) else s for n, s in zip(shape, sources, strict=True)
    ]
    starts = list(starts or [0] * x.rank)
    if x.empty or is_empty(shape):
        return folded(View(x.dtype, shape, (known(0, x.dtype),), (None,) * len(shape), ()))
    if isinstance(x, View):
        inner = list(x.starts)
        for source, start in zip(x.sources, starts, strict=True):
            if source is not None:
                inner[source[0]] += start * source[1]
        through = [s and x.sources[s[0]] for s in sources]
        composed = [(t[0], t[1] * s[1]) if s and t else None for s, t in zip(sources, through, strict=True)]
        return view(x.inputs[0], shape, composed, inner)
    if isinstance(x, Concat) and (narrowed := _within_one_part(x, shape, sources, starts)):
        return narrowed
    result = View(x.dtype, shape, (x,), tuple(sources), tuple(starts))
    if same_shape(shape, x.shape) and result.broadcasts:
        return x
    if isinstance(x, Reshape) and result.permutes and (swapped := _permute_before_merging(x, result)):
        return swapped
    # Repeating stays a view, so that whoever reads it sees that it is constant along those axes.
    repeats = any(source is None and not same(size, 1) for source, size in zip(sources, shape, strict=True))
    return result if repeats else folded(result)


def _within_one_part(x: Concat, shape: Shape, sources: list[Source], starts: list[Dim]) -> Value | None:
    if any(source and source[0] == x.axis for source in sources):
        return None
    for part in x.inputs:
        start, length = starts[x.axis], part.shape[x.axis]
        if isinstance(start, Size) or isinstance(length, Size):
            break
        if start < length:
            return view(part, shape, sources, starts)
        starts = [*starts[: x.axis], start - length, *starts[x.axis + 1 :]]
    return None


def _permute_before_merging(x: Reshape, permuted: View) -> Value | None:
    """Exporters merge axes, transpose and split again. With the transpose first, the two reshapes cancel."""
    groups = reshape_groups(x.inputs[0].shape, x.shape)
    if any(len(new) != 1 for _, new in groups):
        return None
    members = {new[0]: old for old, new in groups}
    order = [axis for source in permuted.sources if source for axis in members[source[0]]]
    return reshape(permute(x.inputs[0], order), permuted.shape)


def permute(x: Value, order: Sequence[int]) -> Value:
    """Axes that `order` leaves out have size 1."""
    return view(x, [x.shape[axis] for axis in order], [(axis, 1) for axis in order])


def move_axis(x: Value, source: int, target: int) -> Value:
    """As `numpy.moveaxis`."""
    order = list(range(x.rank))
    order.insert(target % x.rank, order.pop(source))
    return permute(x, order)


def swap_last(x: Value) -> Value:
    return permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def narrow(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    here = [i == axis for i in range(x.rank)]
    shape = [count if chosen else size for chosen, size in zip(here, x.shape, strict=True)]
    sources = [(i, step if chosen else 1) for i, chosen in enumerate(here)]
    return view(x, shape, sources, [start if chosen else 0 for chosen in here])


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    old = iter(range(x.rank))
    sources = [None if axis in axes else (next(old), 1) for axis in range(x.rank + len(axes))]
    return view(x, [x.shape[source[0]] if source else 1 for source in sources], sources)


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    if any(x.shape[axis] != 1 for axis in axes):
        raise InputError(f"cannot drop axes {list(axes)} of shape {hints(x.shape)}: their size is not 1")
    return permute(x, [axis for axis in range(x.rank) if axis not in axes])


def pick(x: Value, axis: int, index: Dim) -> Value:
    """One slice, without that axis."""
    return squeeze(narrow(x, axis, index, 1), [axis])


def flip(x: Value, axis: int) -> Value:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def split(x: Value, axis: int, lengths: Sequence[Dim]) -> list[Value]:
    if sum(lengths) != x.shape[axis] or any(length < 0 for length in lengths):
        raise InputError(f"cannot split axis {axis} of {hints(x.shape)} into parts of {hints(lengths)}")
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            # Identity and literal ones come first, since they record no guard.
            if same(size, result[axis]) or same(size, 1):
                continue
            if same(result[axis], 1):
                result[axis] = size
            elif size == result[axis]:
                result[axis] = size if isinstance(size, int) else result[axis]
            elif result[axis] == 1:
                result[axis] = size
            elif size != 1:
                raise InputError(f"the shapes {' and '.join(str(hints(shape)) for shape in shapes)} do not broadcast")
    return tuple(result)


def broadcast(x: Value, shape: Sequence[Dim]) -> Value:
    if same_shape(x.shape, shape):
        return x
    extra = len(shape) - x.rank
    sources: list[Source] = [None] * max(extra, 0)
    for axis, (old, new) in enumerate(zip(x.shape, shape[extra:], strict=False)):
        if not same(old, 1) and old == new:
            sources.append((axis, 1))
        elif old == 1:
            sources.append(None)
    if extra < 0 or len(sources) != len(shape):
        raise InputError(f"the shape {hints(x.shape)} does not broadcast to {hints(shape)}")
    return view(x, shape, sources)


def compact(x: Value) -> Value:
    """`x` with size 1 along the axes where it only repeats."""
    if not isinstance(x, View) or x.empty:
        return x
    shape = [size if source else 1 for size, source in zip(x.shape, x.sources, strict=True)]
    return x if same_shape(shape, x.shape) else view(x.inputs[0], shape, x.sources, x.starts)


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    shape = tuple(shape)
    if any(size < 0 for size in shape) or product(shape) != x.size:
        raise InputError(f"cannot reshape {hints(x.shape)} to {hints(shape)}")
    if x.empty or uniform(x) is not None:
        return view(x, shape, [None] * len(shape))
    if isinstance(x, Reshape):
        x = x.inputs[0]
    if isinstance(x, Constant) and all(isinstance(size, int) for size in shape):
        return Constant(x.dtype, shape, (), dataclasses.replace(x.stored, shape=tuple(hints(shape))))
    old = [axis for axis, size in enumerate(x.shape) if not same(size, 1)]
    if same_shape([x.shape[axis] for axis in old], [size for size in shape if not same(size, 1)]):
        axes = iter(old)
        return view(x, shape, [None if same(size, 1) else (next(axes), 1) for size in shape])
    return folded(Reshape(x.dtype, shape, (x,)))


def concat(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    for part in parts:
        if part.dtype != first.dtype:
            raise ModelError(f"cannot join {first.dtype} and {part.dtype}")
        if part.rank != first.rank or any(part.shape[i] != first.shape[i] for i in range(first.rank) if i != axis):
            raise InputError(f"cannot join the shapes {hints(first.shape)} and {hints(part.shape)} on axis {axis}")
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    parts = [part for part in parts if not part.empty]
    if len(parts) <= 1:
        return parts[0] if parts else full(shape, 0, first.dtype)
    if len(parts) > CONCAT_WIDTH:
        return concat([concat(parts[i : i + CONCAT_WIDTH], axis) for i in range(0, len(parts), CONCAT_WIDTH)], axis)
    return folded(Concat(first.dtype, shape, tuple(parts), axis))


def laid_out(x: Value) -> Value:
    """The same. If it is a view of a constant, that is loaded in this order, and not read through strides."""
    return folded(Concat(x.dtype, x.shape, (x,), x.rank - 1))


def pad(x: Value, axis: int, before: Dim, after: Dim, filler: Value) -> Value:
    """A negative amount adds nothing."""

    def margin(length: Dim) -> list[Value]:
        return [] if same(length, 0) else [broadcast(filler, (*x.shape[:axis], _extent(length), *x.shape[axis + 1 :]))]

    return concat([*margin(before), x, *margin(after)], axis)


def take(x: Value, indices: Sequence[Value]) -> Value:
    """`x[indices[0], indices[1], ...]`, as NumPy reads that."""
    if not indices:
        return x
    if any(index.dtype not in dtypes.SIGNED for index in indices):
        raise ModelError("indices must be int32 or int64")
    shape = broadcast_shapes(*(index.shape for index in indices))
    result = Take(x.dtype, shape, (x, *(broadcast(index, shape) for index in indices)))
    if result.empty:
        return full(shape, 0, x.dtype)
    if x.empty:
        raise InputError(f"every index is out of range for the empty shape {hints(x.shape)}")
    return folded(result)
