"""Segments are found as calls reach them: each is lowered as far as the host's knowledge goes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from cudaep import watch
from cudaep.dtypes import BOOL
from cudaep.errors import CaptureError
from cudaep.graph.inline import inlined
from cudaep.graph.model import Node, Subgraph
from cudaep.ir.structures import Items
from cudaep.ir.values import Constant, Input, Value, in_order
from cudaep.ops import reading
from cudaep.ops.control import unrolled
from cudaep.ops.registry import Handover
from cudaep.plan.collector import rarely_collecting
from cudaep.plan.plan import Plan
from cudaep.plan.sizes import Trace
from cudaep.runtime.linked import Linked, Shaped
from cudaep.runtime.planner import Planner
from cudaep.runtime.plans import CACHED_PLANS, CACHED_SHAPES
from cudaep.runtime.recent import Recent
from cudaep.runtime.seams.cut import Cut
from cudaep.runtime.seams.entries import Cells, Entry, OnDevice, OnHost, Sizes, slots_of, symbols_of, value_of

Arrivals: TypeAlias = tuple[tuple[str, Entry], ...]  # what a call has learned since the last segment, by slot


class Sequel:
    """The nodes that are left after a seam. What arrives there picks the segment."""

    def __init__(self, nodes: Sequence[Node], entries: Mapping[str, Entry], results: Sequence[str]) -> None:
        self.nodes, self.entries, self.results = nodes, entries, tuple(results)
        self.slots = list({slot: None for entry in entries.values() for slot in slots_of(entry)})
        self.segments: Recent[Arrivals, Segment] = Recent(CACHED_PLANS)


class Segment:
    def __init__(self, sequel: Sequel, arrivals: Arrivals) -> None:
        arrived = dict(arrivals)
        self.nodes, self.results = sequel.nodes, sequel.results
        self.entries = {
            name: arrived.get(entry.slot, entry) if isinstance(entry, OnDevice | OnHost) else entry
            for name, entry in sequel.entries.items()
        }
        self.symbols = list({name: None for entry in self.entries.values() for name in symbols_of(entry)})
        self.pieces: Recent[Piece, None] = Recent(CACHED_PLANS)
        self.shapes: Recent[tuple[int, ...], tuple[Piece, Shaped]] = Recent(CACHED_SHAPES)


@dataclass(frozen=True, eq=False)
class Loop:
    """Slots that the body does not read are empty."""

    body: Sequel  # its results are the body's outputs
    unrolled: Sequel | None  # `stride` trips, with their rows stacked
    stride: int  # 0 if the body may break
    counter: str
    carried: list[str]
    sequences: list[str]  # those that it captures, which follow the node's inputs


@dataclass(frozen=True, eq=False)
class Work:
    """A node that the host runs."""

    node: Node
    inputs: tuple[Entry, ...]
    falls_back: bool
    loop: Loop | None = None
    cache: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Piece:
    """One plan of a segment, and what follows it: a sequel, or the results."""

    linked: Linked
    inputs: list[str]  # slots
    outputs: list[tuple[str, tuple[int | None, ...]]]  # slots, with the sizes that never vary
    to_host: frozenset[str]  # the slots that only the host reads next
    reads: list[str]
    works: list[Work]
    reasons: list[str]  # why there is a seam. Reading an input is none
    sequel: Sequel | None
    results: tuple[Entry, ...]


def arriving(names: Sequence[str]) -> dict[str, Entry]:
    """Entries for values that a call describes only when it has them."""
    return {name: OnHost(name) for name in names if name}


def _attribute_key(value: object) -> Hashable:
    if isinstance(value, Subgraph):
        return tuple(map(_node_key, value.nodes)), value.inputs, value.outputs, tuple(value.captured.items())
    return value if isinstance(value, int | float | str | tuple) or not hasattr(value, "DESCRIPTOR") else str(value)


def _node_key(node: Node) -> Hashable:
    return node.op, node.inputs, node.outputs, *((name, _attribute_key(v)) for name, v in node.attributes.items())


class Cutter:
    """Makes the pieces of one model. Equal sequels are shared, so that no plan multiplies those after it."""

    def __init__(self, planner: Planner, link: Callable[[int, Plan], Linked], seamless: bool) -> None:
        self._planner, self._link, self._seamless = planner, link, seamless
        self._sequels: WeakValueDictionary[Hashable, Sequel] = WeakValueDictionary()

    def sequel(self, nodes: Sequence[Node], entries: Mapping[str, Entry], results: Sequence[str]) -> Sequel:
        key = tuple(map(_node_key, nodes)), tuple(entries.items()), tuple(results)
        return self._sequels.setdefault(key, Sequel(nodes, entries, results))

    @rarely_collecting()
    def piece(self, segment: Segment, sizes: Sizes) -> Piece:
        with watch.span("host", "make a plan"):
            return self._piece(segment, sizes)

    def _piece(self, segment: Segment, sizes: Sizes) -> Piece:
        trace = Trace()
        symbols = {name: trace.symbol(name.rpartition("\0")[2], sizes[name]) for name in segment.symbols}
        slots: dict[str, Value] = {}
        given = {name: value_of(entry, symbols, slots) for name, entry in segment.entries.items()}
        lowering = self._planner.lowering(given)
        lowering.run(segment.nodes)
        cut = Cut(lowering, given, dict(enumerate(symbols)))

        reads, works, reasons = sorted(lowering.host_inputs), [], []
        # Inputs are read first, since more may then run ahead of the seam.
        needs, handovers = ([], []) if reads else (lowering.reads, lowering.handovers)
        handed = {id(node) for node, _ in handovers}
        waiting = [node for node in lowering.waiting if id(node) not in handed]
        for node, role, names in needs:
            reasons.append(f"{node}: the host reads its {role}, which the device computes.")
            for origin in (each for name in names for each in reading.origins(name, cut.values, cut.producers)):
                entry = cut.entry(origin)
                assert isinstance(entry, OnDevice)
                reads += [entry.slot] * (entry.slot not in reads)
        to_host = set(reads)
        for node, handover in handovers:
            reasons.append(f"{node}: {handover.reason}.")
            works.append(self._work(node, handover, cut, to_host))
        if reasons and self._seamless:
            raise CaptureError(
                f"capture='required', but the model is no single graph. {' '.join(reasons)} "
                "Pass capture='preferred' to capture the segments between such seams."
            )

        sequel = None
        results: tuple[Entry, ...] = ()
        if reads or works:
            needed = {*segment.results, *(name for node in waiting for name in node.reads)}
            again, entries = cut.for_later(needed)
            entries |= arriving([name for work in works for name in work.node.outputs if name in needed])
            sequel = self.sequel([*again, *waiting], entries, segment.results)
        else:
            results = tuple(map(cut.entry, segment.results))
        outputs = list(cut.outputs)
        inputs = list({value.name: None for value in in_order(outputs) if isinstance(value, Input)})
        kept = [
            (slot, tuple(size if isinstance(size, int) else None for size in value.shape))
            for value, slot in cut.outputs.items()
        ]
        linked = self._link(len(inputs), self._planner.finish(outputs, inputs, trace, list(symbols.values())))
        return Piece(linked, inputs, kept, frozenset(to_host), reads, works, reasons, sequel, results)

    def _work(self, node: Node, handover: Handover, cut: Cut, to_host: set[str]) -> Work:
        def entry(name: str) -> Entry:
            value = cut.values[name]
            if handover.falls_back and isinstance(value, Constant):
                return Cells(value.dtype, value.stored.shape, value.stored.read().tobytes())
            return cut.entry(name)

        inputs = tuple(entry(name) if name else None for name in node.inputs)
        is_loop = node.op == "Loop"
        for read in inputs if handover.falls_back else inputs[:2] if is_loop else ():
            to_host.update(slots_of(read))
        if not is_loop:
            return Work(node, inputs, handover.falls_back)
        body: Subgraph = node.attributes["body"]
        scope = f"{node.scope}\0loop"
        counter, going, *carried = (f"{scope} in\0{info.name}" for info in body.inputs)
        results = [f"{scope} out {index}\0{info.name}" for index, info in enumerate(body.outputs)]
        # A trip's number may pick from a sequence, which would cost a plan for each if its length were fixed.
        listed = [name for name in body.captured.values() if isinstance(cut.values[name], Items)]
        again, entries = cut.for_later(set(body.captured.values()) - set(listed), hoist=True)
        nodes = inlined(body, [counter, going, *carried], results, scope)
        used = {name for inner in nodes for name in inner.reads}
        parameters = [name if name in used else "" for name in (counter, *carried)]
        entries |= arriving([*parameters, *listed]) | {going: Cells(BOOL, (), b"\1")}
        one, several = self.sequel([*again, *nodes], entries, results), None
        if handover.stride > 1:
            stand_ins = [name or going for name in parameters[1:]]
            nodes = unrolled(node, scope, handover.stride, parameters[0], stand_ins, results[1:])
            several = self.sequel([*again, *nodes], entries, [going, *results[1:]])
        loop = Loop(one, several, handover.stride, parameters[0], parameters[1:], listed)
        return Work(node, (*inputs, *map(cut.entry, listed)), False, loop)
