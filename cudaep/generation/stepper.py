"""Queueing a decoder's steps, and the memory that they share with the host."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import NamedTuple, TypeAlias

import numpy as np

from cudaep.device.interface import Device, Graph, Registers, Stream
from cudaep.dtypes import Array
from cudaep.generation.planning import FIRST_PAST, LENGTHS, TOKENS, Extent, StepPlanner
from cudaep.kernels import sample
from cudaep.kernels.sample import RESULT, RING, SEQUENCE
from cudaep.memory.arena import open_arena, open_fixed_arena
from cudaep.memory.governor import Account, Role
from cudaep.memory.pinned import pinned_pool
from cudaep.observe.metrics import Metrics
from cudaep.options import Options
from cudaep.plan.placement import ALIGNMENT
from cudaep.plan.plan import SCRATCH, Plan, input_buffer, output_buffer
from cudaep.plan.sizes import round_up
from cudaep.plan.steps import FAULT
from cudaep.residency.holder import Holder
from cudaep.residency.workspace import Workspace
from cudaep.runtime.capture import Capturer
from cudaep.runtime.copier import Copier
from cudaep.runtime.linked import Linked, Shaped
from cudaep.runtime.plans import PlanCache

SLOTS = 64  # the most sequences at a time
CHUNK = 2048  # the most tokens of a prompt in one step
CAPTURED_AT = 3  # a step that serves only one length is captured when it comes for this time
MOST_COUNTED = 1 << 14  # of such steps
MOST_CAPTURED = 1 << 15  # kernels in their graphs, for each of which the driver holds about 5 KB. The first stay


def _offset_of(field: str) -> int:
    assert SEQUENCE.fields is not None
    return SEQUENCE.fields[field][1]


_Key: TypeAlias = tuple[int, Extent]  # the first slot, and the step


class _Bound(NamedTuple):
    linked: Linked
    registers: Registers
    epoch: int  # of the holder
    arena_bytes: int
    graph: Graph | None = None


def _forget(replays: dict[_Key, _Bound], metrics: Metrics) -> None:
    metrics.invalidations += sum(bound.graph is not None for bound in replays.values())
    replays.clear()


class Stepper:
    """Sequences lie in numbered slots. `results[slot, n % RING]` is the outcome of a slot's nth sampling step."""

    def __init__(
        self,
        device: Device,
        account: Account,
        stream: Stream,
        holder: Holder,
        options: Options,
        metrics: Metrics,
        planner: StepPlanner,
        link: Callable[[Plan], Linked],
        cache_address: int,
    ) -> None:
        self._stream, self._holder, self._metrics = stream, holder, metrics
        self._copier = Copier(device, stream, metrics)
        self._planner, self._link, self._cache_address = planner, link, cache_address
        self._plans = PlanCache()
        self._replays: dict[_Key, _Bound] = {}
        self._met: Counter[_Key] = Counter()
        # By slot: the source's tokens, and the memories' addresses.
        self._encoded: dict[int, tuple[int, list[int]]] = {}
        self.long = False  # whether the sequences of the coming steps are
        self._logits = 0  # where the latest step leaves them
        self._forget = functools.partial(_forget, self._replays, metrics)
        self.capturer = Capturer(options, metrics)
        self._seen_bytes = sample.seen_bytes(planner.logits)
        summaries = sample.summary_bytes(planner.logits)
        sizes = 8, 8 * CHUNK, SLOTS * SEQUENCE.itemsize, SLOTS * self._seen_bytes, SLOTS * summaries
        *offsets, total = itertools.accumulate((round_up(size, ALIGNMENT) for size in sizes), initial=0)
        with ExitStack() as undo:
            arena = open_arena(device, account, Role.ACTIVATIONS, options.allocator)
            undo.callback(arena.close, stream)
            self._workspace = Workspace(arena, stream, holder, self._forget)
            first = self._shaped(planner.first_extent)  # refuses a model that cannot run
            self._rounded, self._granule = arena.rounded, device.granule or 1
            self.admit(first, self._arena_bytes(first, 1), planner.source_bytes, total)
            state = open_fixed_arena(device, account, Role.ACTIVATIONS, "plain", total)
            undo.callback(state.close, stream)
            holder.tenant.state_bytes = state.nbytes
            undo.callback(setattr, holder.tenant, "state_bytes", 0)
            self._fault, self._prompt, self._sequences, self._seen, self._summaries = (
                state.address + offset for offset in offsets
            )
            self._ring = metrics.count_pinned(pinned_pool(device).take(SLOTS * RING * RESULT.itemsize))
            undo.callback(self._ring.release)
            undo.callback(self._plans.entries.clear)
            undo.callback(self._replays.clear)
            undo.callback(stream.wait)
            self.results = self._ring.array.view(RESULT).reshape(SLOTS, RING)
            self.close = undo.pop_all().close

    @property
    def plans(self) -> list[Plan]:
        return [linked.plan for linked in self._plans.entries]

    @property
    def chunk(self) -> int:
        return 1 if self._planner.stepwise else CHUNK

    def admit(self, shaped: Shaped, arena_bytes: int, source_bytes: int, other_bytes: int = 0) -> None:
        """Loads a plan's weights, beside room for its run and for the first pages of a sequence."""
        pages = sum(round_up(size, self._granule) for size in (self._planner.token_bytes, source_bytes))
        shaped.linked.admit(self._rounded(arena_bytes) + pages + other_bytes)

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
        samples |= self._planner.stepwise  # which saves two plans
        self.launch(slot, Extent(1, len(tokens), past, samples, long=self.long))

    def encode(self, slot: int, shaped: Shaped, source: Array, length: int, memories: list[int]) -> None:
        """Runs an encoder's plan into these addresses, which the slot's steps then read."""
        self._workspace.review()
        nbytes = shaped.scratch_bytes + source.nbytes
        arena = self._workspace.address(nbytes)
        givens = {SCRATCH: arena, FAULT: self._fault, input_buffer(0): arena + shaped.scratch_bytes}
        givens |= {output_buffer(index): address for index, address in enumerate(memories)}
        epoch = shaped.linked.supply(shaped.registers, givens)
        self._upload(givens[input_buffer(0)], source)
        self._launch(_Bound(shaped.linked, shaped.registers, epoch, nbytes))
        self._encoded[slot] = length, memories

    def logits(self) -> Array:
        """Those of the latest step, which sampled for one sequence. It waits for them."""
        found = np.empty(self._planner.logits, self._planner.logits_dtype)
        self._stream.download(found.ctypes.data, self._logits, found.nbytes)
        self._stream.wait()
        return found

    def launch(self, slot: int, extent: Extent) -> None:
        self._workspace.review()
        self._launch(self._bind(slot, extent))

    def _launch(self, bound: _Bound) -> None:
        self._count(bound)
        bound.linked.program.launch(self._stream, bound.registers)
        self._metrics.launches += 1

    def extend(self, slot: int, past: int) -> None:
        """One more token for a sequence whose step changes with its length. Later sequences meet the same lengths."""
        key = slot, Extent(1, 1, past, True, self._encoded.get(slot, (0,))[0], self.long)
        if len(self._met) == MOST_COUNTED:
            self._met.clear()
        self._met[key] += 1
        if key in self._replays or (self._met[key] >= CAPTURED_AT and self._captured_steps() < MOST_CAPTURED):
            self._replay(key)
        else:
            self.launch(*key)

    def _captured_steps(self) -> int:
        return sum(len(bound.linked.plan.steps) for bound in self._replays.values())

    def replay(self, batch: int) -> None:
        """One more token for each of the first slots. Nothing about it changes with their lengths."""
        self._replay((0, Extent(batch, 1, 0, True, long=self.long)))

    def _replay(self, key: _Key) -> None:
        self._workspace.review()
        if key in self._replays and self._replays[key].epoch != self._holder.epoch:
            self._forget()
        if key not in self._replays:
            bound = self._bind(*key)
            self._replays[key] = bound._replace(graph=self.capturer.capture(bound.linked.program, bound.registers))
        linked, registers, _, _, graph = bound = self._replays[key]
        self._count(bound)
        if graph is not None:
            graph.launch(self._stream, registers)
            self._metrics.replays += 1
        else:
            linked.program.launch(self._stream, registers)
            self._metrics.launches += 1
            self._metrics.fallbacks += self.capturer.wanted

    def _upload(self, target: int, array: Array) -> None:
        self._copier.upload(target, array)  # the driver does not promise to have read pageable memory on return
        self._metrics.htod_bytes += array.nbytes

    def shaped(self, pattern: Hashable, symbols: list[int], plan: Callable[[], Plan]) -> Shaped:
        return self._plans.shaped(pattern, symbols, [], lambda: self._link(plan()))

    def _shaped(self, extent: Extent) -> Shaped:
        sizes = extent.varying()
        return self.shaped(
            (*sizes, extent.samples, extent.long), list(sizes.values()), lambda: self._planner.plan(extent)
        )

    def _count(self, bound: _Bound) -> None:
        if self._holder.paging:
            self._workspace.count_run(bound.arena_bytes)

    def _arena_bytes(self, shaped: Shaped, batch: int) -> int:
        return shaped.scratch_bytes + batch * self._planner.logits * self._planner.logits_dtype.itemsize

    def _bind(self, slot: int, extent: Extent) -> _Bound:
        source, memories = self._encoded.get(slot, (0, []))
        planner, shaped = self._planner, self._shaped(extent._replace(source=source))
        nbytes = self._arena_bytes(shaped, extent.batch)
        arena = self._workspace.address(nbytes)
        record, cache = self._sequences + slot * SEQUENCE.itemsize, self._cache_address + slot * planner.span
        self._logits = arena + shaped.scratch_bytes
        inputs = [*(cache + offset for offset in planner.offsets), *memories]
        givens = {
            SCRATCH: arena,
            output_buffer(len(planner.offsets)): self._logits,
            FAULT: self._fault,
            TOKENS: self._prompt if extent.new > 1 else record + _offset_of("token"),
            LENGTHS: record + _offset_of("length"),
            sample.SEQUENCES: record,
            sample.SEEN: self._seen + slot * self._seen_bytes,
            sample.SUMMARIES: self._summaries,
            sample.RESULTS: self._ring.device_address + slot * RING * RESULT.itemsize,
            **{input_buffer(index): address for index, address in enumerate(inputs, FIRST_PAST)},
        }
        return _Bound(shaped.linked, shaped.registers, shaped.linked.supply(shaped.registers, givens), nbytes)
