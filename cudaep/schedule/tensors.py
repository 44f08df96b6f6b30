"""Each value as an expression, and the generated kernels that bring values to memory."""

import dataclasses
from collections.abc import Iterable, Sequence

from cudaep import dtypes
from cudaep.dtypes import DType
from cudaep.graph.model import Node
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.codes import unpacked
from cudaep.ir.fold import known, uniform
from cudaep.ir.quantized import expanded, format_of
from cudaep.ir.values import Concat, Input, Iota, Known, Map, Nibbles, Quantized, Reduce, Reshape, Take, Value, View
from cudaep.kernels.expression import (
    Affine,
    Apply,
    Expression,
    Inside,
    Load,
    Lookup,
    Number,
    Position,
    Total,
    moved,
    parts,
    reshaped,
)
from cudaep.kernels.generator import Generated, generate
from cudaep.kernels.tiling import main_load, memory_order
from cudaep.plan.faults import Faults
from cudaep.plan.layout import Order, dense_strides, row_major
from cudaep.plan.plan import input_buffer
from cudaep.plan.sizes import Dim, Shape, bounds, multiple_of, product, same, same_shape
from cudaep.plan.steps import Address, Buffer, Given, Scratch, Step
from cudaep.plan.traits import Traits
from cudaep.schedule.groups import Group
from cudaep.schedule.weights import is_weight, is_zero, weight_of


def describe(what: str, origins: Iterable[Node]) -> str:
    nodes = list({id(node): node for node in origins}.values())
    return f"{what}: {' + '.join(node.op for node in nodes)}, ending at {nodes[-1].name!r}" if nodes else what


def dense_load(dtype: DType, shape: Shape, order: Order, buffer: Buffer | None = None) -> Load:
    """Of new scratch, unless a buffer is given."""
    size = product(shape)
    if isinstance(buffer, Given):
        buffer = Given(buffer.name, size * dtype.itemsize)
    return Load(dtype, (), Affine(0, dense_strides(shape, order)), buffer or Scratch(size * dtype.itemsize), size)


def _advance(at: Affine, steps: Sequence[Dim]) -> Dim:
    return at.offset + sum(step * stride for step, stride in zip(steps, at.strides, strict=True))


class Tensors:
    """Values must be visited in order, so that each finds the groups and products under it already in memory."""

    def __init__(self, faults: Faults, input_names: Sequence[str]) -> None:
        self.steps: list[Step] = []
        self.generated: dict[Step, Generated] = {}  # those that no product has taken in yet
        self._faults = faults
        self._input_names = input_names
        self._expressions: dict[Value, Expression] = {}
        self._copies: dict[tuple[Value, Order], Load] = {}
        self._arrivals: Address | None = None

    def allocate(self, value: Value, order: Order) -> Load:
        """Where the next step must write `value`."""
        out = self._expressions[value] = dense_load(value.dtype, value.shape, order)
        return out

    def arrivals(self, traits: Traits) -> Address:
        """A 32-bit zero for each multiprocessor, on which kernels count their blocks. Each leaves them zero.

        They are cleared once a run, since other plans use the same scratch.
        """
        if self._arrivals is None:
            zeros = views.full((traits.multiprocessors,), 0, dtypes.INT32)
            out = dense_load(zeros.dtype, zeros.shape, (0,))
            self._arrivals = self.copy(zeros, out, "split kernels count their blocks from zero").address
        return self._arrivals

    def bind(self, value: Value, load: Load) -> None:
        """Says where a step has written `value`."""
        self._expressions[value] = load

    def in_place_of(self, old: Input, shape: Shape) -> Load:
        """The input's memory, as a tensor that may be longer if the input has strides."""
        buffer = input_buffer(self._input_names.index(old.name))
        if old.strides is None:
            return dense_load(old.dtype, shape, row_major(old.rank), buffer)
        at = Affine(0, tuple(0 if same(size, 1) else stride for size, stride in zip(shape, old.strides, strict=True)))
        return Load(old.dtype, (), at, buffer, _advance(at, [size - 1 for size in shape]) + 1)

    def generate(self, job: Generated, label: str) -> None:
        self.steps.append(generate(job, label))
        self.generated[self.steps[-1]] = job

    def run(self, group: Group, out: Load | None = None) -> None:
        value = group.root
        expression = self.expression(value)
        if out is None and isinstance(expression, Load) and not expression.operands:
            return
        leader = main_load(parts(expression))
        follows = leader is not None and all(
            same(n, 1) or not same(s, 0) for n, s in zip(value.shape, leader.at.strides, strict=True)
        )
        natural = memory_order(leader.at.strides, range(value.rank)) if leader and follows else range(value.rank)
        out = out or self.allocate(value, group.order or tuple(natural))
        label = describe("generated", (node for member in reversed(group.members) for node in member.origins))
        self.generate(Generated(expression, value.shape, out), label)

    def copy(self, value: Value, out: Load, reason: str) -> Load:
        label = describe(f"copy, since {reason}", value.origins)
        self.generate(Generated(self.expression(value), value.shape, out), label)
        return out

    def in_memory(self, value: Value) -> Load:
        """With any strides."""
        expression = self.expression(value)
        if isinstance(expression, Load) and not expression.operands:
            return expression
        return self.dense(value, row_major(value.rank))

    def dense(self, value: Value, order: Order) -> Load:
        """With no gaps, and aligned."""
        if (value, order) not in self._copies:
            if is_weight(value):
                return dense_load(value.dtype, value.shape, order, weight_of(value, order))
            found = self.expression(value)
            out = dense_load(value.dtype, value.shape, order)
            plain = isinstance(found, Load) and not found.operands and same_shape(found.at.strides, out.at.strides)
            if plain and isinstance(found, Load) and multiple_of(found.address.offset, 16):
                return found
            self._copies[value, order] = self.copy(value, out, "its reader needs another layout")
        return self._copies[value, order]

    def expression(self, value: Value) -> Expression:
        chain, link = [], value  # views of views may go on for longer than Python can recurse
        while link not in self._expressions:
            chain.append(link)
            if not isinstance(link, View | Reshape) or uniform(link) is not None:
                break
            link = link.inputs[0]
        for link in reversed(chain):
            self._expressions[link] = self._build(link)
        return self._expressions[value]

    def _build(self, value: Value) -> Expression:
        if (number := uniform(value)) is not None:
            return Number(value.dtype, (), number)
        if is_weight(value) and not isinstance(value, View):
            return self.dense(value, row_major(value.rank))
        match value:
            case Input():
                return self.in_place_of(value, value.shape)
            case Iota():
                return Position(value.dtype, (), Affine(value.start, (0 if same(value.shape[0], 1) else value.step,)))
            case Known():
                return self._sizes(value)
            case Map():
                operands = tuple(map(self.expression, value.inputs))
                if value.function.name == fn.BIT_CAST and isinstance(operands[0], Load):
                    return dataclasses.replace(operands[0], dtype=value.dtype)
                return Apply(value.dtype, operands, value.function)
            case Nibbles():
                return self.expression(unpacked(value))
            case Reduce():
                operand = value.inputs[0]
                return Total(value.dtype, (self.expression(operand),), value.function, operand.shape, value.axes)
            case Quantized():
                return self.expression(expanded(value.inputs, format_of(value)))
            case View():
                return self._view(value)
            case Reshape():
                return self.reshape(value.inputs[0], value.shape)
            case Concat():
                return self._concat(value)
        assert isinstance(value, Take)
        return self._take(value)

    def _sizes(self, value: Known) -> Expression:
        """Sizes that a kernel reads as data."""
        cells = [Iota(dtypes.INT64, (1,), (), size, 0) for size in value.array.flat]
        joined: Value = cells[0] if len(cells) == 1 else Concat(dtypes.INT64, (len(cells),), tuple(cells), 0)
        return Apply(value.dtype, (self.reshape(joined, value.shape),), fn.CAST)

    def _view(self, value: View) -> Expression:
        def move(at: Affine) -> Affine:
            strides = tuple(at.strides[source[0]] * source[1] if source else 0 for source in value.sources)
            return Affine(_advance(at, value.starts), strides)

        return moved(self.expression(value.inputs[0]), move)

    def reshape(self, value: Value, shape: Shape) -> Expression:
        result = reshaped(self.expression(value), value.shape, shape)
        if result is None:
            copied = self.dense(value, row_major(value.rank))
            result = Load(
                value.dtype,
                (),
                Affine(copied.at.offset, dense_strides(shape, row_major(len(shape)))),
                copied.buffer,
                copied.extent,
            )
        return result

    def _concat(self, value: Concat) -> Expression:
        length = value.shape[value.axis]

        def along(amount: Dim) -> Shape:
            return tuple(amount if axis == value.axis else 0 for axis in range(value.rank))

        result: Expression | None = None
        end = length
        for part in reversed(value.inputs):
            start = end - part.shape[value.axis]
            before_end = () if result is None else (Inside(dtypes.BOOL, (), Affine(end - 1, along(-1)), length),)
            from_start = () if same(start, 0) else (Inside(dtypes.BOOL, (), Affine(-start, along(1)), length),)
            shift = along(-start)
            shifted = moved(
                self.expression(part),
                lambda at, shift=shift: Affine(_advance(at, shift), at.strides),  # type: ignore[misc]
                (*from_start, *before_end),
            )
            if isinstance(shifted, Load) and sum(not is_zero(other) for other in value.inputs) == 1:
                return shifted  # where its conditions fail, a load gives the zeros of the padding by itself
            result = shifted if result is None else Apply(value.dtype, (*before_end, shifted, result), fn.WHERE)
            end = start
        assert result is not None
        return result

    def _take(self, value: Take) -> Expression:
        table = self.in_memory(value.inputs[0])
        offset = table.at.offset
        strides: list[Dim] = [0] * value.rank
        lookups, indices = [], []
        for given, size, stride in zip(value.inputs[1:], value.inputs[0].shape, table.at.strides, strict=True):
            vetted = _vetted(given, size)
            index = self.expression(vetted or given)
            if isinstance(index, Position) and _stays_within(index.at, value.shape, size):
                offset += index.at.offset * stride
                strides = [total + step * stride for total, step in zip(strides, index.at.strides, strict=True)]
            else:
                lookups.append(Lookup(stride, size, 0 if vetted else self._faults.code(value.origins, size)))
                indices.append(index)
        return Load(
            value.dtype, tuple(indices), Affine(offset, tuple(strides)), table.buffer, table.extent, tuple(lookups)
        )


def _vetted(index: Value, size: Dim) -> Value | None:
    """The same as int32 that are not negative, if the host holds the indices and finds them all in range."""
    source = index.inputs[0] if isinstance(index, View) else index
    if not isinstance(source, Known) or source.array.dtype == object or not isinstance(size, int) or size >= 2**31:
        return None
    if source.array.min() < -size or source.array.max() >= size:
        return None
    counted = known(source.array.astype(dtypes.INT64) % size, dtypes.INT32)
    return dataclasses.replace(index, dtype=counted.dtype, inputs=(counted,)) if isinstance(index, View) else counted


def _stays_within(at: Affine, shape: Shape, size: Dim) -> bool:
    rising = all(bounds(part)[0] >= 0 for part in (at.offset, *at.strides))
    return rising and _advance(at, [length - 1 for length in shape]) < size
