"""One plan's steps under the holder's present placement: the addresses that they read, and their program."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

from cudaep.device.interface import Graph, Program, Registers, Stream
from cudaep.errors import CaptureError
from cudaep.graph.files import File
from cudaep.kernels import clock
from cudaep.plan.steps import Command, Given, Operand, Step
from cudaep.plan.weights import Weight
from cudaep.residency.holder import Holder
from cudaep.residency.loader import Loader
from cudaep.residency.paging import Segment, page, visits_of
from cudaep.residency.refill import AfterRefill, Follow
from cudaep.residency.ring import Visit
from cudaep.residency.stopwatch import Stopwatch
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


class Binding:
    """It holds for one epoch of the holder."""

    def __init__(
        self,
        holder: Holder,
        steps: Sequence[Step],
        uses: tuple[Use, ...],
        register: Callable[[Operand], int],
        build: Callable[[Sequence[Command]], Program],
    ) -> None:
        self._loader, self._store, self._stopwatch = holder.loader, holder.store, holder.stopwatch
        self._build = build
        self.epoch = holder.epoch
        visits = visits_of(uses, holder.placement, holder.clock + clock.RUN_BYTES)
        in_ring = {use: address - use.span.start for use, address, _ in visits}
        self._follow = Follow(holder.store, () if visits else steps, uses, register, self._build)
        # Of each weight's first byte.
        self.addresses: dict[Reading, int] = {
            use.reading: in_ring[use] if use in in_ring else holder.address(use) for use in uses
        }
        self.givens: dict[Given, int] = {
            clock.RUN: holder.clock,
            clock.TOTALS: holder.stopwatch.address,
            clock.STREAMED: sum(len(use.span) for use in in_ring),
        }
        self._page = functools.partial(
            page, steps, visits, holder.placement, lambda w: holder.store.copies.of[w].address
        )
        self._segments = self._page(True)

    def program(self) -> Program:
        programs = [self._build(segment.commands) for segment in self._segments]
        program = programs[0] if len(programs) == 1 else _FromDisk(self._loader, self._segments, programs)
        if nbytes := self.givens[clock.STREAMED]:
            untimed = self._build(self._page(False)[0].commands) if len(programs) == 1 else None
            program = _Sampled(program, untimed, self._stopwatch, nbytes)
        return AfterRefill(program, self._store, self._follow)
