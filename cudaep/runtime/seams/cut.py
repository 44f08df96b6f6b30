"""Cutting a lowering at a seam: what must be computed now, what is handed on, and what is lowered again later."""

from collections.abc import Iterable, Mapping

from cudaep import dtypes
from cudaep.errors import UnsupportedError
from cudaep.fusion.repeats import share_repeats
from cudaep.graph.model import Node
from cudaep.ir.calls import Call
from cudaep.ir.structures import Absent, Items, Opaque, kind_of
from cudaep.ir.values import Input, Known, Value, in_order
from cudaep.ops.lower import Lowering
from cudaep.ops.reading import base
from cudaep.runtime.seams.entries import Entry, Listed, OnDevice, OnHost, cells_of, form_of


class Cut:
    """A segment computes only what its seam needs. The rest waits, and so still fuses with what reads it."""

    def __init__(self, lowering: Lowering, given: Iterable[str], symbols: Mapping[int, str]) -> None:
        self._done, self._given, self._symbols = lowering.done, list(given), symbols
        names = [*self._given, *(name for node in self._done for name in node.outputs if name)]
        shared = share_repeats([lowering.values[name] for name in names])
        self.values = lowering.values | dict(zip(names, shared, strict=True))
        self.producers = {name: node for node in self._done for name in node.outputs}
        self.outputs: dict[Value, str] = {}  # the plan's, with their slots
        self._varying: set[Value] = set()  # all but what follows from constants and shapes
        for value in in_order(shared):
            if isinstance(value, Input | Call | Opaque) or not self._varying.isdisjoint(value.inputs):
                self._varying.add(value)

    def entry(self, name: str) -> Entry:
        """The plan computes it, if need be."""
        return self._entry(self.values[name], name)

    def _entry(self, value: Value, name: str) -> Entry:
        match value:
            case Known():
                return cells_of(value, self._symbols)
            case Items():
                return Listed(tuple(self._entry(item, f"{name}\0[{i}]") for i, item in enumerate(value.inputs)))
            case Opaque():
                return OnHost(value.slot)
            case Absent():
                return None
        if value.dtype not in dtypes.STORED:
            raise UnsupportedError(f"{name.rpartition(chr(0))[2]!r} is {kind_of(value)}, which is not supported.")
        slot = "" if value.empty else value.name if isinstance(value, Input) else self.outputs.setdefault(value, name)
        return OnDevice(value.dtype, tuple(form_of(size, self._symbols) for size in value.shape), slot)

    def for_later(self, names: Iterable[str], hoist: bool = False) -> tuple[list[Node], dict[str, Entry]]:
        """The nodes to lower again so as to have `names`, and the entries that those and `names` need.

        With `hoist`, as for a loop's body, whatever takes work is computed now.
        """
        computed = set(in_order(self.outputs))
        needed, given = set(names), set(self._given)
        nodes: list[Node] = []
        entries: dict[str, Entry] = {}
        for node in reversed(self._done):
            wanted = [name for name in node.outputs if name in needed and name not in given]
            handed = [name for name in wanted if self._is_handed_on(name, node, computed, hoist)]
            entries |= {name: self.entry(name) for name in handed}
            if len(handed) < len(wanted):
                nodes.append(node)
                needed.update(node.reads)
        entries |= {name: self.entry(name) for name in self._given if name in needed}
        return nodes[::-1], dict(sorted(entries.items()))

    def _is_handed_on(self, name: str, node: Node, computed: set[Value], hoist: bool) -> bool:
        value = self.values[name]
        if isinstance(value, Known | Input | Absent) or value in self.outputs or value.empty:
            return True
        if value not in self._varying:
            return False
        if isinstance(value, Items | Opaque):
            return hoist or isinstance(value, Opaque)
        stem = base(value)
        if any(stem is base(self.values[operand]) for operand in node.reads):
            return False  # a view costs nothing to make again, and may be far larger than what it shows
        return hoist or stem in computed
