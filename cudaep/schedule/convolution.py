"""The steps for convolutions: in our own kernels, which take in the functions after them, or in cuDNN."""

import dataclasses
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

from cudaep import dtypes
from cudaep.errors import InputError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.fold import known
from cudaep.ir.values import Conv
from cudaep.kernels.convolution import NARROW_COUNTS, Axis, OwnConvolution
from cudaep.kernels.convolution_epilogue import Ending
from cudaep.kernels.epilogue import Accumulator, fits_epilogue
from cudaep.kernels.expression import Affine, Apply, Expression, Load, moved, parts, reshaped, substituted
from cudaep.kernels.generator import Generated
from cudaep.kernels.tiling import memory_order
from cudaep.plan.layout import Order, channels_last
from cudaep.plan.sizes import Dim, Shape, concrete, hints, multiple_of, product, same, same_shape
from cudaep.plan.steps import Address, Buffer, Convolution, Launch, Scratch, Step, buffers_of
from cudaep.plan.traits import Traits
from cudaep.schedule.tensors import Tensors, describe

WORKSPACE_BYTES = 4 << 20
# For fewer channels a group, cuDNN either joins groups with zeros between them, which spreads a NaN from one to its
# neighbours, or takes an engine that is twenty times slower.
NARROW_GROUP = 16
# cuDNN is about a third faster at narrow floats. Up to this depth, a second pass over the result costs more than that.
SHALLOW = 1152


@dataclass(frozen=True, eq=False)
class _Queued:
    convolution: OwnConvolution
    ending: Ending
    label: str
    steps: list[Step]  # that run unless it takes in a reader


def _by_tokens(part: Expression, old: Shape, order: Order, new: Shape) -> Expression | None:
    """Over (image, position, feature), which is `old` taken in that order."""
    permuted = moved(part, lambda at: Affine(at.offset, tuple(at.strides[axis] for axis in order)))
    return reshaped(permuted, tuple(old[axis] for axis in order), new)


def _with_reader(ending: Ending, reader: Generated) -> Ending | None:
    """If the reader maps the result element by element."""

    def own_loads(root: Expression) -> list[Load]:
        return [part for part in parts(root) if isinstance(part, Load) and part.buffer is ending.out.buffer]

    if not fits_epilogue(reader.root) or not same(product(reader.shape), product(ending.shape)):
        return None
    order = tuple(memory_order(own_loads(reader.root)[0].at.strides, range(len(reader.shape))))
    root, out = (_by_tokens(part, reader.shape, order, ending.shape) for part in (reader.root, reader.out))
    if root is None or not isinstance(out, Load) or not same(out.at.strides[2], ending.out.at.strides[2]):
        return None
    loads = own_loads(root)
    if not all(same(load.at.offset, 0) and same_shape(load.at.strides, ending.out.at.strides) for load in loads):
        return None
    result = Apply(ending.out.dtype, (ending.root,), fn.RETYPE)
    return dataclasses.replace(ending, root=substituted(root, dict.fromkeys(loads, result)), out=out)


class Convolutions:
    def __init__(self, tensors: Tensors, traits: Traits, tf32: bool) -> None:
        self._tensors, self._traits, self._tf32 = tensors, traits, tf32
        self._queued: list[_Queued] = []

    def emit(self, value: Conv) -> None:
        x, w = value.inputs[:2]
        channels = concrete(w.shape[1])
        groups = concrete(x.shape[1]) // channels
        aligned = channels * value.dtype.itemsize % 16 == 0
        if channels == 1 or (groups > 1 and channels < NARROW_GROUP):
            self._emit_own(value, groups, narrow=True)
        elif value.dtype == dtypes.FLOAT64 or not (aligned or groups == 1):
            _emit_cudnn(self._tensors, value, self._tf32)
        elif self._beats_cudnn(value, groups, channels):
            self._emit_own(value, groups)
        elif aligned and self._traits.arch == 90 and product(w.shape[1:]) <= SHALLOW:
            self._emit_own(value, groups, only_with_reader=True)
        else:
            _emit_cudnn(self._tensors, value, self._tf32)

    def _beats_cudnn(self, value: Conv, groups: int, channels: int) -> bool:
        """It would take 10 ms to plan for each new length of a sound, and has slow engines for the other two cases."""
        odd_groups = groups > 1 and channels.bit_count() > 1
        return value.rank == 3 or odd_groups or (value.dtype == dtypes.FLOAT32 and not self._tf32)

    def _emit_own(self, value: Conv, groups: int, narrow: bool = False, only_with_reader: bool = False) -> None:
        tensors, dtype, order = self._tensors, value.dtype, channels_last(value.rank)
        x, w = value.inputs[:2]
        if not narrow and (extra := -concrete(w.shape[1]) % (16 // dtype.itemsize)):
            x, w = (views.pad(operand, 1, 0, extra, known(0, dtype)) for operand in (x, w))
        features, channels, *window = map(concrete, w.shape)
        fields = x.shape[2:], value.shape[2:], window, value.strides, value.dilations, value.pads_before
        axes = tuple(Axis(*each) for each in zip(*fields, strict=True))
        if any(
            sum(each) >= NARROW_COUNTS for each in zip(x.shape[2:], value.pads_before, value.pads_after, strict=True)
        ):
            raise InputError(f"{describe('convolution', value.origins)}: an axis of {hints(x.shape)} exceeds 2**30")
        convolution = OwnConvolution(
            dtype, tensors.dense(x, order).address, tensors.dense(w, (*order[1:], 0) if narrow else order).address,
            x.shape[0], axes, groups, channels, features // groups, narrow, self._tf32,
        )  # fmt: skip
        shape = x.shape[0], product(value.shape[2:]), features

        def by_tokens(load: Load) -> Load:
            found = _by_tokens(load, value.shape, order, shape)
            assert isinstance(found, Load)
            return found

        result: Expression = Accumulator(dtype, (), 0)
        if value.bias:
            bias = tensors.dense(value.bias, (0,))
            spread = dataclasses.replace(bias, at=Affine(bias.at.offset, (0, 0, *bias.at.strides)))
            result = Apply(dtype, (result, spread), fn.ADD)
        if value.residual:
            result = Apply(dtype, (result, by_tokens(tensors.dense(value.residual, order))), fn.ADD)
        if value.relu:
            result = Apply(dtype, (result,), fn.RELU)
        label = describe("own convolution", value.origins)
        if only_with_reader:
            _emit_cudnn(tensors, value, self._tf32)
            ending, steps = Ending(result, by_tokens(tensors.in_memory(value)), shape), tensors.steps[-1:]
        else:
            ending = Ending(result, by_tokens(tensors.allocate(value, order)), shape)
            steps = [*convolution.launches(ending, self._traits, label)]
            tensors.steps += steps
        self._queued.append(_Queued(convolution, ending, label, steps))

    def take_in_readers(self, outputs: Container[Buffer]) -> None:
        """Where one generated kernel alone reads a convolution, that takes its place and does its work."""
        tensors = self._tensors
        users: dict[Buffer, dict[Step, None]] = defaultdict(dict)
        for step in tensors.steps if self._queued else ():
            for buffer in buffers_of(step):
                users[buffer][step] = None
        replaced: dict[Step, list[Launch]] = {}
        for queued in reversed(self._queued):
            buffer = queued.ending.out.buffer
            others = [step for step in users[buffer] if step not in queued.steps]
            if len(others) != 1 or others[0] not in tensors.generated or buffer in outputs:
                continue
            if ending := _with_reader(queued.ending, tensors.generated[others[0]]):
                label = f"{queued.label}; then {others[0].label}"
                replaced |= {step: [] for step in queued.steps}
                replaced[others[0]] = queued.convolution.launches(ending, self._traits, label)
                del tensors.generated[others[0]]
        tensors.steps[:] = [new for step in tensors.steps for new in replaced.get(step, [step])]


def _bias(tensors: Tensors, value: Conv) -> Address | None:
    bias = value.bias
    if bias is None and (value.relu or value.residual):
        bias = views.full(value.shape[1:2], 0, value.dtype)  # cuDNN's precompiled epilogues all begin with one
    return tensors.dense(bias, (0,)).address if bias else None


def _emit_cudnn(tensors: Tensors, value: Conv, tf32: bool) -> None:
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
