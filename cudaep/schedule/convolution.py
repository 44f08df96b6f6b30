"""The steps for convolutions: in our own kernels, which take in the functions after them, or in cuDNN."""

import dataclasses
from collections.abc import Container
from dataclasses import dataclass
from enum import Enum, auto

from cudaep import dtypes
from cudaep.dtypes import DType
from cudaep.errors import InputError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.fold import known
from cudaep.ir.values import Conv, Value
from cudaep.kernels import convolution_image
from cudaep.kernels.convolution import NARROW_COUNTS, Axis, OwnConvolution
from cudaep.kernels.convolution_epilogue import Ending
from cudaep.kernels.convolution_image import image_launch, suits_image
from cudaep.kernels.convolution_large import large_launches
from cudaep.kernels.convolution_narrow import narrow_launch
from cudaep.kernels.convolution_patches import patches_launch, suits_patches
from cudaep.kernels.convolution_small import is_small, small_launches
from cudaep.kernels.epilogue import Accumulator
from cudaep.kernels.expression import Affine, Apply, Expression, Load
from cudaep.kernels.generator import Generated, generate
from cudaep.plan.layout import channels_last, dense_strides
from cudaep.plan.sizes import Dim, Shape, concrete, hints, multiple_of, product, same, same_shape
from cudaep.plan.steps import Address, Buffer, Convolution, Launch, Scratch, Step
from cudaep.plan.traits import Traits
from cudaep.schedule.readers import Users, as_epilogue, reordered
from cudaep.schedule.tensors import Tensors, dense_load, describe
from cudaep.schedule.weights import is_weight

WORKSPACE_BYTES = 4 << 20
# For fewer channels a group, cuDNN either joins groups with zeros between them, which spreads a NaN from one to its
# neighbours, or takes an engine that is twenty times slower.
NARROW_GROUP = 16
# cuDNN is about a third faster at narrow floats. Up to this depth, a second pass over the result costs more than that.
SHALLOW = 1152


class _Bulk(Enum):
    """What runs at the sizes that neither convolution_small.cu nor convolution_patches.cu takes."""

    NARROW = auto()
    IMAGE = auto()
    LARGE = auto()
    CUDNN = auto()
    CUDNN_UNLESS_JOINED = auto()  # convolution_large.cu, where that spares a pass over the result


@dataclass(frozen=True, eq=False)
class _Queued:
    convolution: OwnConvolution
    ending: Ending
    label: str
    bulk: _Bulk
    small: Dim  # 1 at the sizes for convolution_small.cu, and else 0
    patches: Dim  # the same for convolution_patches.cu
    x_strides: Shape

    @property
    def rest(self) -> Dim:
        return 1 - self.small - self.patches

    def launches(self, ending: Ending, traits: Traits, label: str) -> list[Launch]:
        convolution, small, rest = self.convolution, self.small, self.rest
        if self.bulk is _Bulk.NARROW:
            return [narrow_launch(convolution, ending, label)]
        if self.bulk is _Bulk.IMAGE:
            return [image_launch(convolution, self.x_strides, ending, traits, label)]
        found = [] if same(small, 0) else small_launches(convolution, ending, traits, label)
        if not same(self.patches, 0):
            found.append(patches_launch(convolution, self.patches, ending, traits, label))
        if self.bulk is _Bulk.LARGE and not same(rest, 0):
            found += large_launches(convolution, rest, ending, traits, label)
        return found


def _only(when: Dim, step: Step) -> Launch:
    assert isinstance(step, Launch) and isinstance(step.blocks, Dim)
    return dataclasses.replace(step, blocks=step.blocks * when)


def _pixel_of_slice(tensors: Tensors, x: Value) -> int | None:
    """The channels of the whole, if `x` lies in memory as an aligned range of those of a tensor with channels last."""
    found = None if is_weight(x) else tensors.expression(x)
    if not isinstance(found, Load) or found.operands or not multiple_of(found.address.offset, 16):
        return None
    pixel = found.at.strides[-1]
    if not isinstance(pixel, int) or not concrete(x.shape[1]) < pixel < NARROW_COUNTS or pixel * x.dtype.itemsize % 16:
        return None
    whole = dense_strides((x.shape[0], pixel, *x.shape[2:]), channels_last(x.rank))
    return pixel if same_shape(found.at.strides, whole) else None


def _with_reader(ending: Ending, reader: Generated) -> Ending | None:
    found = as_epilogue(reader, ending.out, ending.shape, Apply(ending.out.dtype, (ending.root,), fn.RETYPE))
    if not found or not same(found[1].at.strides[2], ending.out.at.strides[2]):
        return None
    return dataclasses.replace(ending, root=found[0], out=found[1])


def _bulk_of(value: Conv, traits: Traits, tf32: bool) -> _Bulk | None:
    """None where no kernel of ours can serve."""
    x, w = value.inputs[:2]
    channels = concrete(w.shape[1])
    groups, aligned = concrete(x.shape[1]) // channels, channels * value.dtype.itemsize % 16 == 0
    if channels == 1 or (groups > 1 and channels < NARROW_GROUP):
        return _Bulk.NARROW
    if value.dtype == dtypes.FLOAT64 or not (aligned or groups == 1):
        return None
    window = [concrete(taps) for taps in w.shape[2:]]
    if groups == 1 and traits.arch >= 80 and suits_image(channels, window, value.strides, value.dilations):
        return _Bulk.IMAGE
    # cuDNN would take 10 ms to plan for each new length of a sound, and has slow engines for the other two cases.
    if value.rank == 3 or (groups > 1 and channels.bit_count() > 1) or (value.dtype == dtypes.FLOAT32 and not tf32):
        return _Bulk.LARGE
    joins = traits.arch == 90 and product(w.shape[1:]) <= SHALLOW
    return _Bulk.CUDNN_UNLESS_JOINED if joins else _Bulk.CUDNN


class Convolutions:
    def __init__(self, tensors: Tensors, traits: Traits, tf32: bool) -> None:
        self._tensors, self._traits, self._tf32 = tensors, traits, tf32
        self._queued: list[tuple[_Queued, list[Launch], list[Step]]] = []

    def emit(self, value: Conv) -> None:
        tensors, bulk = self._tensors, _bulk_of(value, self._traits, self._tf32)
        x, w = value.inputs[:2]
        if bulk not in (None, _Bulk.NARROW, _Bulk.IMAGE) and (
            extra := -concrete(w.shape[1]) % (16 // w.dtype.itemsize)
        ):
            x, w = (views.pad(operand, 1, 0, extra, known(0, value.dtype)) for operand in (x, w))
        out = tensors.allocate(value, order := channels_last(value.rank))
        if bulk is None:
            tensors.steps.append(_in_cudnn(tensors, value, tensors.dense(x, order), x.shape, w, out, 1, self._tf32))
            return
        pixel = None if bulk in (_Bulk.NARROW, _Bulk.IMAGE) else _pixel_of_slice(tensors, x)
        x_at = tensors.in_memory(x) if pixel or bulk is _Bulk.IMAGE else tensors.dense(x, order)
        convolution, ending = self._own(value, x_at.address, x.shape, pixel, w, bulk), self._ending(value, out)
        small: Dim = 0
        patches: Dim = 0
        if bulk not in (_Bulk.NARROW, _Bulk.IMAGE):
            small = is_small(convolution, self._traits)
            patches = (1 - small) * suits_patches(convolution, self._traits)
        label = describe("own convolution", value.origins)
        queued = _Queued(convolution, ending, label, bulk, small, patches, x_at.at.strides)
        library: list[Step] = []
        if bulk in (_Bulk.CUDNN, _Bulk.CUDNN_UNLESS_JOINED) and not same(queued.rest, 0):
            if pixel:
                job = Generated(x_at, x.shape, x_at := dense_load(x.dtype, x.shape, order))
                library.append(
                    _only(queued.rest, generate(job, describe("copy, since cuDNN reads no slice", x.origins)))
                )
            library.append(_in_cudnn(tensors, value, x_at, x.shape, w, out, queued.rest, self._tf32))
        launches = queued.launches(ending, self._traits, queued.label)
        tensors.steps += [*launches, *library]
        self._queued.append((queued, launches, library))

    def _own(
        self, value: Conv, x_at: Address, shape: Shape, pixel: int | None, w: Value, bulk: _Bulk
    ) -> OwnConvolution:
        tensors, order = self._tensors, channels_last(value.rank)
        features, channels, *window = map(concrete, w.shape)
        groups = concrete(shape[1]) // channels
        fields = shape[2:], value.shape[2:], window, value.strides, value.dilations, value.pads_before
        axes = tuple(Axis(*each) for each in zip(*fields, strict=True))
        if any(sum(each) >= NARROW_COUNTS for each in zip(shape[2:], value.pads_before, value.pads_after, strict=True)):
            raise InputError(f"{describe('convolution', value.origins)}: an axis of {hints(shape)} exceeds 2**30")
        split = value.dtype == dtypes.FLOAT32 and not self._tf32 and self._traits.arch >= 80
        if bulk is _Bulk.IMAGE:
            w = views.pad(w, 1, 0, convolution_image.CHANNELS - channels, known(0, value.dtype))
        w_at = tensors.dense(w, (*order[1:], 0) if bulk is _Bulk.NARROW else order).address
        sizes = groups, channels, features // groups, pixel or groups * channels
        return OwnConvolution(value.dtype, x_at, w_at, shape[0], axes, *sizes, split)

    def _ending(self, value: Conv, out: Load) -> Ending:
        tensors, dtype, order = self._tensors, value.dtype, channels_last(value.rank)
        shape = value.shape[0], product(value.shape[2:]), concrete(value.shape[1])

        def by_tokens(load: Load) -> Load:
            found = reordered(load, value.shape, order, shape)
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
        return Ending(result, by_tokens(out), shape)

    def take_in_readers(self, outputs: Container[Buffer]) -> None:
        """Where one generated kernel alone reads a convolution, that takes its place and does its work."""
        if not self._queued:
            return
        tensors = self._tensors
        users = Users(tensors.steps, outputs)
        replaced: dict[Step, list[Launch]] = {}
        for queued, launches, library in reversed(self._queued):
            reader = users.only_other(queued.ending.out.buffer, queued.ending.out.dtype, (*launches, *library))
            if reader is None or reader not in tensors.generated:
                continue
            if queued.bulk is _Bulk.CUDNN_UNLESS_JOINED:
                queued = dataclasses.replace(queued, bulk=_Bulk.LARGE)
            elif queued.bulk is _Bulk.CUDNN and not launches:
                continue
            if ending := _with_reader(queued.ending, tensors.generated[reader]):
                del tensors.generated[reader]
                replaced |= {step: [] for step in launches}
                replaced[reader] = queued.launches(ending, self._traits, f"{queued.label}; then {reader.label}")
                if library and queued.bulk is _Bulk.CUDNN:
                    replaced[reader].append(_only(queued.rest, reader))
                else:
                    replaced |= {step: [] for step in library}
        tensors.steps[:] = [new for step in tensors.steps for new in replaced.get(step, [step])]


def _bias(tensors: Tensors, value: Conv) -> Address | None:
    bias = value.bias
    if bias is None and (value.relu or value.residual):
        bias = views.full(value.shape[1:2], 0, value.dtype)  # cuDNN's precompiled epilogues all begin with one
    return tensors.dense(bias, (0,)).address if bias else None


def _in_cudnn(
    tensors: Tensors, value: Conv, x: Load, shape: Shape, w: Value, out: Load, when: Dim, tf32: bool
) -> Convolution:
    """It is skipped where `when` is 0."""
    order = channels_last(value.rank)
    bias, residual = _bias(tensors, value), tensors.dense(value.residual, order).address if value.residual else None
    height = value.rank == 3  # cuDNN has no convolution along one axis, so it gets a second of size 1
    x_shape, w_shape, out_shape = (
        (each[0] * factor, each[1], *[1] * height, *each[2:])
        for each, factor in ((shape, when), (w.shape, 1), (value.shape, when))
    )
    workspace_bytes = when * _workspace_bytes(value.dtype, shape, w.shape, value.shape)
    return Convolution(
        value.dtype, x.address, x_shape, tensors.dense(w, order).address, w_shape, out.address, out_shape,
        (0,) * height + value.pads_before, (0,) * height + value.pads_after,
        (1,) * height + value.strides, (1,) * height + value.dilations,
        Address(Scratch(workspace_bytes)), workspace_bytes, bias, residual, value.relu,
        tf32 and value.dtype == dtypes.FLOAT32, describe("cuDNN, channels last", value.origins),
    )  # fmt: skip


def _workspace_bytes(dtype: DType, x: Shape, w: Shape, out: Shape) -> Dim:
    """cuDNN's tensor-core engines copy tensors whose channels are not aligned, and need room to pad them."""
    if multiple_of(x[1], 4) and multiple_of(out[1], 8):
        return WORKSPACE_BYTES
    padded = (product(size + 7 * (axis == 1) for axis, size in enumerate(shape)) for shape in (x, w, out))
    return WORKSPACE_BYTES + sum(padded) * 2 * dtype.itemsize
