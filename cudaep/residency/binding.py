"""One plan's steps under the holder's present placement: the addresses that they read, and their program."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from cudaep import watch
from cudaep.device.interface import Device, Graph, Program, Registers, Stream
from cudaep.errors import CaptureError
from cudaep.graph.files import File
from cudaep.kernels import clock
from cudaep.plan.steps import Command, Given, Kernel, Launch, Operand, Step
from cudaep.plan.weights import Weight
from cudaep.residency.holder import Holder
from cudaep.residency.loader import Loader
from cudaep.residency.paging import Segment, page, visits_of
from cudaep.residency.ring import Visit
from cudaep.residency.stopwatch import Stopwatch
from cudaep.residency.store import STAGES, Refill, Store
from cudaep.residency.uses import Reading, Use


def _loads(fetches: Sequence[Visit]) -> list[dict[Weight, int]]:
    """One, unless the same bytes are wanted in two places, as by a lookup and a product."""
    loads: list[dict[Weight, int]] = []
    for use, address, _ in fetches:
        part = use.weight.part(use.span.start, use.span.stop)
        if not loads or part in loads[-1]:
            loads.append({})
        loads[-1][part] = address
    return loads


class _FromDisk:
    """The GPU never waits for the host, so a failed read leaves nothing hanging, and no step sees half a weight."""

    def __init__(self, loader: Loader, segments: Sequence[Segment], programs: Sequence[Program]) -> None:
        self._loader, self._programs = loader, programs
        self._loads = [_loads(segment.fetches) for segment in segments]
        pieces = (piece for segment in segments for visit in segment.fetches for piece in visit.use.weight.pieces)
        self._files = {piece.stored.source for piece in pieces if isinstance(piece.stored.source, File)}

    def launch(self, stream: Stream, registers: Registers) -> None:
        for file in self._files:
            file.refuse_if_replaced()
        for loads, program in zip(self._loads, self._programs, strict=True):
            for addresses in loads:
                stream.wait()
                self._loader.load(addresses, in_run=True)
            program.launch(stream, registers)

    def capture(self, registers: Registers) -> Graph:
        raise CaptureError("weights past host_memory_limit are read from disk, by the host, in the course of a run.")

    def close(self) -> None:
        for program in self._programs:
            program.close()


class _Sampled:
    """A paged program or graph, with and without the steps that read the clock."""

    def __init__(
        self, timed: Program | Graph, untimed: Program | Graph | None, stopwatch: Stopwatch, nbytes: int
    ) -> None:
        self._timed, self._untimed, self._stopwatch, self._nbytes = timed, untimed, stopwatch, nbytes

    def launch(self, stream: Stream, registers: Registers) -> None:
        timed = self._stopwatch.times_next(always=self._untimed is None)
        (self._untimed if self._untimed and not timed else self._timed).launch(stream, registers)
        self._stopwatch.streamed_bytes += self._nbytes

    def capture(self, registers: Registers) -> Graph:
        timed, untimed = (cast(Program, each).capture(registers) for each in (self._timed, self._untimed))
        return _Sampled(timed, untimed, self._stopwatch, self._nbytes)

    def close(self) -> None:
        for each in filter(None, (self._timed, self._untimed)):
            each.close()


class _AfterRefill:
    """A program or a graph. While evicted weights are on their way back, `follow` launches in its place."""

    def __init__(self, inner: Program | Graph, store: Store, follow: "_Follow") -> None:
        self._inner, self._store, self._follow = inner, store, follow
        self.close = inner.close

    def launch(self, stream: Stream, registers: Registers) -> None:
        if self._store.refill is None or not self._follow(self._store.refill, stream, registers):
            self._inner.launch(stream, registers)

    def capture(self, registers: Registers) -> Graph:
        return _AfterRefill(cast(Program, self._inner).capture(registers), self._store, self._follow)


class _Follow:
    """Launches a run in stages, each as soon as its own weights have arrived. Without `steps` it waits for all."""

    def __init__(
        self, store: Store, steps: Sequence[Step], uses: Sequence[Use], build: Callable[[Sequence[Command]], Program]
    ) -> None:
        self._store, self._steps, self._uses, self._build = store, steps, uses, build

    @functools.cached_property
    def _stages(self) -> list[tuple[list[Weight], Program]]:
        """Each with the weights that it is the first to read."""
        total, sent = sum(use.nbytes for use in self._uses), 0
        firsts: dict[int, list[Weight]] = {0: []}
        for at, uses in itertools.groupby(self._uses, lambda use: use.steps[0]):
            if sent * STAGES >= len(firsts) * total:
                firsts[at] = []
            for use in uses:
                firsts[max(firsts)].append(use.weight)
                sent += use.nbytes
        stages = []
        for start, stop in itertools.pairwise([*firsts, len(self._steps)]):
            # Our kernels read weights before they wait for the step before.
            steps = [replace(s, overlaps=False) if isinstance(s, Launch) else s for s in self._steps[start:stop]]
            stages.append((firsts[start], self._build(steps)))
        return stages

    def __call__(self, refill: Refill, stream: Stream, registers: Registers) -> bool:
        staged = bool(self._steps and refill.stages)
        for weights, program in self._stages if staged else ():
            stream.wait_for(refill.events[max((refill.stages.get(weight, 0) for weight in weights), default=0)])
            program.launch(stream, registers)
        stream.wait_for(refill.events[-1])
        self._store.refill = None
        return staged


class Binding:
    """It holds for one epoch of the holder."""

    def __init__(
        self,
        device: Device,
        holder: Holder,
        steps: Sequence[Step],
        uses: tuple[Use, ...],
        register: Callable[[Operand], int],
    ) -> None:
        self._loader, self._store, self._stopwatch = holder.loader, holder.store, holder.stopwatch
        self._build = functools.partial(watch.program, device, register=register)
        self.epoch = holder.epoch
        visits = visits_of(uses, holder.placement, holder.clock + clock.RUN_BYTES)
        in_ring = {use: address - use.span.start for use, address, _ in visits}
        self._follow = _Follow(holder.store, () if visits else steps, uses, self._build)
        self.addresses: dict[Reading, int] = {
            use.reading: in_ring[use] if use in in_ring else holder.address(use) for use in uses
        }  # of each weight's first byte
        self.givens: dict[Given, int] = {
            clock.RUN: holder.clock,
            clock.TOTALS: holder.stopwatch.address,
            clock.STREAMED: sum(len(use.span) for use in in_ring),
        }
        self._page = functools.partial(page, steps, visits, holder.placement, lambda w: holder.copies.of[w].address)
        self._segments = self._page(True)

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for segment in self._segments for step in segment.commands if isinstance(step, Launch)]

    def program(self) -> Program:
        programs = [self._build(segment.commands) for segment in self._segments]
        program = programs[0] if len(programs) == 1 else _FromDisk(self._loader, self._segments, programs)
        if nbytes := self.givens[clock.STREAMED]:
            untimed = self._build(self._page(False)[0].commands) if len(programs) == 1 else None
            program = _Sampled(program, untimed, self._stopwatch, nbytes)
        return _AfterRefill(program, self._store, self._follow)
