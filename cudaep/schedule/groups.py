"""Which values go to memory. All others are computed inside the kernel that needs them."""

from collections import defaultdict
from dataclasses import dataclass, field

from cudaep.ir import views
from cudaep.ir.calls import Call, Result
from cudaep.ir.integer import IntegerProduct, Kept
from cudaep.ir.values import (
    Attention,
    Concat,
    Conv,
    Map,
    Nibbles,
    Present,
    Product,
    Quantized,
    Reduce,
    Reshape,
    Take,
    Value,
    View,
)
from cudaep.plan.layout import Order, channels_last, row_major
from cudaep.plan.sizes import same_shape
from cudaep.schedule.joins import Joins
from cudaep.schedule.weights import is_weight

MOST_OPERANDS = 96  # bounds a kernel's parameters and its time to compile
LONG_CHAIN = 10  # of functions. A lookup by indices that took so many is not repeated for each reader


@dataclass(eq=False)
class Group:
    """The values of one kernel."""

    root: Value
    order: Order | None  # the layout that a consumer wants
    members: list[Value] = field(default_factory=list)  # the last one first
    operands: int = 0
    reduction: Reduce | None = None

    def admits(self, value: Reduce) -> bool:
        """A kernel walks one set of rows, and gives a result for each row or for each point of them."""
        rows = value.inputs[0].shape
        if self.reduction is not None:
            return self.reduction.axes == value.axes and same_shape(self.reduction.inputs[0].shape, rows)
        return same_shape(self.root.shape, rows) or same_shape(self.root.shape, value.shape)

    def add(self, value: Value) -> None:
        self.members.append(value)
        self.operands += len(value.inputs)
        if isinstance(value, Reduce):
            self.reduction = value


def _keeps_points(value: Value) -> bool:
    return isinstance(value, Map | Reduce) or (isinstance(value, View) and value.broadcasts)


def _repeats(value: Value | None) -> bool:
    return isinstance(value, View) and views.compact(value) is not value


def _order_below(value: View | Reshape, order: Order | None) -> Order | None:
    rank = value.inputs[0].rank
    if order is None or isinstance(value, Reshape):
        return row_major(rank) if order == row_major(value.rank) else None
    moved = dict.fromkeys(source[0] for axis in order if (source := value.sources[axis]))
    return (*(axis for axis in range(rank) if axis not in moved), *moved)


def _wanted_order(consumer: Value, operand: Value) -> Order | None:
    if isinstance(consumer, Conv) and operand.rank > 1:
        return channels_last(operand.rank)
    dense = isinstance(consumer, Attention | Call | IntegerProduct) or operand is consumer.inputs[0]
    return row_major(operand.rank) if dense else None


def find_groups(values: list[Value], outputs: list[Value], joins: Joins) -> dict[Value, Group]:
    """The groups, by their root. `values` has each value after its inputs. `joins` gains what needs no group."""
    follows_reduction: set[Value] = set()
    chain: dict[Value, int] = {}
    for value in values:
        if isinstance(value, Map | View | Take):
            chain[value] = isinstance(value, Map) + max(chain.get(operand, 0) for operand in value.inputs)
        if isinstance(value, Reduce) or (_keeps_points(value) and not follows_reduction.isdisjoint(value.inputs)):
            follows_reduction.add(value)

    groups: dict[Value, Group] = {}
    wanted: dict[Value, Order | None] = {value: row_major(value.rank) for value in outputs}
    # Each reader is a group, and the nearest value on the way there that moves points about, if any.
    readers: dict[Value, set[tuple[Group, Value | None]]] = defaultdict(set)

    def want(value: Value, order: Order | None) -> None:
        wanted[value] = wanted.get(value) or order

    for value in reversed(values):
        mine = readers.pop(value, set())
        if (
            value.empty
            or not value.inputs
            or isinstance(value, Nibbles | Quantized | Present | Result)
            or is_weight(value)
        ):
            continue
        if isinstance(value, Product | IntegerProduct | Attention | Call):
            for operand in value.inputs:
                want(operand, _wanted_order(value, operand))
            continue
        if joins.admit(value, wanted.get(value)):
            for piece in joins.pieces[value]:
                want(piece, wanted[value])
            continue
        if isinstance(value, View | Reshape) and value not in joins.places:
            if value in wanted:
                want(value.inputs[0], _order_below(value, wanted[value]))
        else:
            group, through = next(iter(mine)) if len(mine) == 1 else (None, None)
            if (
                group is None
                or value in wanted
                or isinstance(value, Kept)
                or group.operands > MOST_OPERANDS
                or (value in follows_reduction and through is not None)
                or (isinstance(value, Take) and _repeats(through) and chain[value] >= LONG_CHAIN)
                or (isinstance(value, Reduce) and not group.admits(value))
            ):
                group = groups[value] = Group(value, wanted.get(value))
                mine = {(group, None)}
            group.add(value)
        operands = value.inputs
        if isinstance(value, Take):
            want(operands[0], None)
            operands = operands[1:]
        for operand in operands:
            if isinstance(value, Concat) and operands.count(operand) > 1:
                want(operand, None)  # or the kernel would hold its code once for each place
            in_step = _keeps_points(value) or (isinstance(value, Take) and operand not in follows_reduction)
            readers[operand] |= mine if in_step else {(group, value) for group, _ in mine}
    return groups
