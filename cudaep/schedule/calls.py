"""The steps of routines that bring their own kernels."""

import dataclasses
from collections.abc import Collection, Container, Mapping, Sequence

from cudaep.ir.calls import Call, Result, Site
from cudaep.ir.values import Input, Value, count_uses
from cudaep.kernels.expression import Load
from cudaep.plan.faults import Faults
from cudaep.plan.layout import row_major
from cudaep.plan.steps import Address, Scratch
from cudaep.plan.traits import Traits
from cudaep.schedule.groups import Group
from cudaep.schedule.tensors import Tensors, dense_load, describe


def own_seeds(values: Sequence[Value], outputs: Sequence[Value]) -> set[Value]:
    """The inputs that a call updates and nothing else reads. They need no copy."""
    seeds = [seed for value in values if isinstance(value, Call) for seed in value.inputs[: value.seeded]]
    uses = count_uses(values, outputs) if seeds else {}
    return {seed for seed in seeds if uses[seed] == 1}


class Calls:
    def __init__(
        self,
        tensors: Tensors,
        traits: Traits,
        tf32: bool,
        faults: Faults,
        own: Container[Value],
        groups: Mapping[Value, Group],
        updated: Collection[Input],
    ) -> None:
        """The groups of `own` seeds are left for this to run. `updated` inputs are written in place."""
        self.own, self._groups, self._updated = own, groups, updated
        self._tensors, self._traits, self._tf32, self._faults = tensors, traits, tf32, faults
        self._results: dict[Value, list[Load]] = {}

    def emit(self, value: Result) -> None:
        (call,) = value.inputs
        assert isinstance(call, Call)
        if call not in self._results:
            self._results[call] = self._run(call)
        self._tensors.bind(value, self._results[call][value.index])

    def _run(self, call: Call) -> list[Load]:
        tensors = self._tensors
        results = [dense_load(dtype, shape, row_major(len(shape))) for dtype, shape in call.results]
        for index, seed in enumerate(call.inputs[: call.seeded]):
            if seed.empty:
                continue
            if seed in self._updated or (seed in self.own and isinstance(seed, Result)):
                results[index] = tensors.in_memory(seed)
            elif seed in self.own and seed in self._groups:
                tensors.run(self._groups[seed], results[index])
            else:
                tensors.copy(seed, results[index], "it is then updated")
        inputs = [result.address for result in results[: call.seeded]]
        for operand in call.inputs[call.seeded :]:
            unread = operand.empty
            inputs.append(Address(Scratch(0)) if unread else tensors.dense(operand, row_major(operand.rank)).address)
        addresses = tuple(result.address for result in results)
        site = Site(call, tuple(inputs), addresses, self._traits, self._faults, self._tf32)
        for step in call.routine(site, *call.settings):
            tensors.steps.append(dataclasses.replace(step, label=describe(step.label, call.origins)))
        return results
