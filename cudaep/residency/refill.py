"""A run that begins while its evicted weights are still on their way back."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

from cudaep.device.interface import Graph, Program, Registers, Stream
from cudaep.plan.steps import Address, Command, Launch, Operand, Step, operands_of
from cudaep.plan.weights import Weight
from cudaep.residency.store import STAGES, Refill, Store
from cudaep.residency.uses import Use, uses_of


class Follow:
    """Launches `steps` in stages, each as soon as its own weights have arrived. Lookups read the pinned copies."""

    def __init__(
        self,
        store: Store,
        steps: Sequence[Step],
        uses: Sequence[Use],
        register: Callable[[Operand], int],
        build: Callable[[Sequence[Command]], Program],
    ) -> None:
        self._store, self._steps, self._uses, self._register, self._build = store, steps, uses, register, build

    @functools.cached_property
    def _stages(self) -> list[tuple[list[Weight], Program]]:
        """Each with the weights that it is the first to read whole."""
        whole = [use for use in self._uses if not use.looked_up]
        total, sent = sum(use.nbytes for use in whole), 0
        firsts: dict[int, list[Weight]] = {0: []}
        for at, uses in itertools.groupby(whole, lambda use: use.steps[0]):
            if sent * STAGES >= len(firsts) * total:
                firsts[at] = []
            for use in uses:
                firsts[max(firsts)].append(use.weight)
                sent += use.nbytes
        stages = []
        for start, stop in itertools.pairwise([*firsts, len(self._steps)]):
            first, *rest = self._steps[start:stop]
            # Our kernels read weights before they wait for the step before.
            first = replace(first, overlaps=False) if isinstance(first, Launch) else first
            stages.append((firsts[start], self._build([first, *rest])))
        return stages

    @functools.cached_property
    def _lookups(self) -> dict[int, Weight]:
        """The registers that point into a table. One that was packed again is not the weight that the steps name."""
        held = {named.weight: use.weight for named, use in zip(uses_of(self._steps), self._uses, strict=True)}
        readers = {at for use in self._uses if use.looked_up for at in use.steps}
        return {
            self._register(operand): held[operand.buffer]
            for at in readers
            for operand in operands_of(self._steps[at])
            if isinstance(operand, Address) and operand.looked_up and isinstance(operand.buffer, Weight)
        }

    def __call__(self, refill: Refill, stream: Stream, registers: Registers) -> bool:
        """Whether it has launched the run. If not, the stream's next work has all of the weights."""
        store = self._store
        if not (self._steps and refill.stages) or refill.events[-1].passed():
            stream.wait_for(refill.events[-1])
            store.refill = None
            return False
        registers = registers.copy()
        for register, weight in self._lookups.items():
            if weight in refill.stages:
                registers[register] += store.copies.of[weight].device_address - store.heaps.address(weight)
        for weights, program in self._stages:
            stream.wait_for(refill.events[max((refill.stages.get(weight, 0) for weight in weights), default=0)])
            program.launch(stream, registers)
        return True


class AfterRefill:
    """A program or a graph. While evicted weights are on their way back, `follow` launches in its place."""

    def __init__(self, inner: Program | Graph, store: Store, follow: Follow) -> None:
        self._inner, self._store, self._follow = inner, store, follow
        self.close = inner.close

    def launch(self, stream: Stream, registers: Registers) -> None:
        if self._store.refill is None or not self._follow(self._store.refill, stream, registers):
            self._inner.launch(stream, registers)

    def capture(self, registers: Registers) -> Graph:
        return AfterRefill(cast(Program, self._inner).capture(registers), self._store, self._follow)
