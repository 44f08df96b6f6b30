"""One plan's steps under the holder's present placement: the addresses that they read, and their program."""

from collections.abc import Callable, Sequence

from cudaep import watch
from cudaep.device.interface import Device, Graph, Program, Registers, Stream
from cudaep.errors import CaptureError
from cudaep.graph.files import File
from cudaep.kernels import clock
from cudaep.plan.steps import Given, Kernel, Launch, Operand, Step
from cudaep.plan.weights import Weight
from cudaep.residency.holder import Holder
from cudaep.residency.loader import Loader
from cudaep.residency.paging import Segment, Visit, page, visits_of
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
                self._loader.load(addresses)
            program.launch(stream, registers)

    def capture(self, registers: Registers) -> Graph:
        raise CaptureError("weights past host_memory_limit are read from disk, by the host, in the course of a run.")

    def close(self) -> None:
        for program in self._programs:
            program.close()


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
        self._device, self._loader, self._register = device, holder.loader, register
        self.epoch = holder.epoch
        visits = visits_of(uses, holder.placement, holder.clock + clock.RUN_BYTES)
        in_ring = {use: address - use.span.start for use, address, _ in visits}
        self.addresses: dict[Reading, int] = {
            use.reading: in_ring[use] if use in in_ring else holder.address(use) for use in uses
        }  # of each weight's first byte
        self.givens: dict[Given, int] = {
            clock.RUN: holder.clock,
            clock.TOTALS: holder.totals_address,
            clock.STREAMED: sum(len(use.span) for use in in_ring),
        }
        self._segments = page(steps, visits, holder.placement, lambda weight: holder.copies.of[weight].address)

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for segment in self._segments for step in segment.commands if isinstance(step, Launch)]

    def program(self) -> Program:
        programs = [watch.program(self._device, segment.commands, self._register) for segment in self._segments]
        return programs[0] if len(programs) == 1 else _FromDisk(self._loader, self._segments, programs)
