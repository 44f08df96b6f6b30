"""Queueing a decoder's steps, and the memory that they share with the host."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from cudaep.device.interface import Device, Graph, Registers, Stream
from cudaep.dtypes import Array
from cudaep.errors import CaptureError
from cudaep.generation.planning import FIRST_PAST, LENGTHS, TOKENS, Extent, StepPlanner
from cudaep.kernels import sample
from cudaep.kernels.sample import RESULT, RING, SEQUENCE
from cudaep.memory.arena import ALIGNMENT, open_arena, open_fixed_arena, round_up
from cudaep.memory.governor import Account, Role
from cudaep.memory.pinned import pinned_pool
from cudaep.observe.metrics import Metrics
from cudaep.options import Options
from cudaep.plan.plan import SCRATCH, Plan, input_buffer, output_buffer
from cudaep.plan.steps import FAULT
from cudaep.runtime.linked import Linked, Shaped
from cudaep.runtime.plans import CACHED_PLANS
from cudaep.runtime.recent import Recent

SLOTS = 64  # the most sequences at a time
CHUNK = 2048  # the most tokens of a prompt in one step


def _offset_of(field: str) -> int:
    assert SEQUENCE.fields is not None
    return SEQUENCE.fields[field][1]


class Stepper:
    """Sequences lie in numbered slots. `results[slot, n % RING]` is the outcome of a slot's nth sampling step."""

    def __init__(
        self,
        device: Device,
        account: Account,
        stream: Stream,
        options: Options,
        metrics: Metrics,
        planner: StepPlanner,
        link: Callable[[Plan], Linked],
        cache_address: int,
    ) -> None:
        self._stream, self._options, self._metrics = stream, options, metrics
        self._planner, self._link, self._cache_address = planner, link, cache_address
        self._plans: Recent[Linked, tuple[object, ...]] = Recent(CACHED_PLANS)
        self._replays: dict[int, tuple[Graph | None, Linked, Registers]] = {}  # by batch
        self.fallback_reasons: set[str] = set()
        self._seen_bytes = sample.seen_bytes(planner.logits)
        summaries = sample.summary_bytes(planner.logits)
        sizes = 8, 8 * CHUNK, SLOTS * SEQUENCE.itemsize, SLOTS * self._seen_bytes, SLOTS * summaries
        *offsets, total = itertools.accumulate((round_up(size, ALIGNMENT) for size in sizes), initial=0)
        with ExitStack() as undo:
            state = open_fixed_arena(device, account, Role.ACTIVATIONS, "plain", total)
            undo.callback(state.close, stream)
            self._fault, self._prompt, self._sequences, self._seen, self._summaries = (
                state.address + offset for offset in offsets
            )
            self._arena = open_arena(device, account, Role.ACTIVATIONS, options.allocator)
            undo.callback(self._arena.close, stream)
            self._ring = metrics.count_pinned(pinned_pool(device).take(SLOTS * RING * RESULT.itemsize))
            undo.callback(self._ring.release)
            undo.callback(self._plans.entries.clear)
            undo.callback(self._replays.clear)
            undo.callback(stream.wait)
            self.results = self._ring.array.view(RESULT).reshape(SLOTS, RING)
            self._shaped(Extent(1, 1, 0, True))  # refuses a model that cannot run, and loads the weights
            self.close = undo.pop_all().close

    @property
    def plans(self) -> list[Plan]:
        return [linked.plan for linked in self._plans.entries]

    def clear_fault(self) -> None:
        self._stream.zero(self._fault, 8)

    def penalize(self, slot: int, tokens: list[int]) -> None:
        seen = np.zeros(self._planner.logits, np.bool_)
        seen[tokens] = True
        self._upload(self._seen + slot * self._seen_bytes, np.packbits(seen, bitorder="little"))

    def stop_growing(self, slot: int, length: int) -> None:
        self._upload(self._sequences + slot * SEQUENCE.itemsize + _offset_of("most_length"), np.array(length, np.int64))

    def feed(self, slot: int, record: Array, tokens: list[int], past: int, samples: bool) -> None:
        """A step for part of a prompt. `record` is the sequence's state once it has these tokens."""
        self._upload(self._sequences + slot * SEQUENCE.itemsize, record)
        if len(tokens) > 1:
            self._upload(self._prompt, np.array(tokens, np.int64))
        self.launch(slot, Extent(1, len(tokens), past, samples))

    def launch(self, slot: int, extent: Extent) -> None:
        linked, registers = self._bind(slot, extent)
        linked.program.launch(self._stream, registers)
        self._metrics.launches += 1

    def replay(self, batch: int) -> None:
        """One more token for each of the first slots. Nothing about it changes with their lengths."""
        if batch not in self._replays:
            linked, registers = self._bind(0, Extent(batch, 1, 0, True))
            self._replays[batch] = self._capture(linked, registers), linked, registers
        graph, linked, registers = self._replays[batch]
        if graph is not None:
            graph.launch(self._stream, registers)
            self._metrics.replays += 1
        else:
            linked.program.launch(self._stream, registers)
            self._metrics.launches += 1
            self._metrics.fallbacks += self._options.capture != "off"

    def _capture(self, linked: Linked, registers: Registers) -> Graph | None:
        if self._options.capture == "off":
            return None
        try:
            graph = linked.program.capture(registers)
        except CaptureError as error:
            self.fallback_reasons.add(str(error))
            if self._options.capture == "required":
                raise CaptureError(f"{error} Pass capture='preferred' to launch them one by one.") from error
            return None
        self._metrics.captures += 1
        return graph

    def _upload(self, target: int, array: Array) -> None:
        self._stream.upload(target, array.ctypes.data, array.nbytes)
        self._metrics.htod_bytes += array.nbytes

    def _shaped(self, extent: Extent) -> Shaped:
        sizes = extent.varying()
        pattern, symbols = (*sizes, extent.samples), list(sizes.values())
        for linked, its_pattern in reversed(self._plans.entries.items()):
            if its_pattern == pattern and (shaped := linked.shaped(symbols, [])):
                break
        else:
            linked = self._link(self._planner.plan(extent))
            shaped = linked.shaped(symbols, [])
            assert shaped is not None, "a plan's guards hold for the shapes that made it"
        self._plans.put(linked, pattern)
        return shaped

    def _make_room(self, nbytes: int) -> None:
        before = self._arena.address
        try:
            self._arena.grow(nbytes, self._stream)
        finally:
            if self._arena.address != before:
                self._metrics.invalidations += sum(graph is not None for graph, _, _ in self._replays.values())
                self._replays.clear()

    def _bind(self, slot: int, extent: Extent) -> tuple[Linked, Registers]:
        planner, shaped = self._planner, self._shaped(extent)
        self._make_room(shaped.scratch_bytes + extent.batch * planner.logits * planner.logits_dtype.itemsize)
        record, cache = self._sequences + slot * SEQUENCE.itemsize, self._cache_address + slot * planner.span
        givens = {
            SCRATCH: self._arena.address,
            output_buffer(len(planner.offsets)): self._arena.address + shaped.scratch_bytes,
            FAULT: self._fault,
            TOKENS: self._prompt if extent.new > 1 else record + _offset_of("token"),
            LENGTHS: record + _offset_of("length"),
            sample.SEQUENCES: record,
            sample.SEEN: self._seen + slot * self._seen_bytes,
            sample.SUMMARIES: self._summaries,
            sample.RESULTS: self._ring.device_address + slot * RING * RESULT.itemsize,
            **{input_buffer(index): cache + offset for index, offset in enumerate(planner.offsets, FIRST_PAST)},
        }
        shaped.linked.supply(shaped.registers, givens)
        return shaped.linked, shaped.registers
