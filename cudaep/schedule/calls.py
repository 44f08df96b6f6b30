"""The steps of routines that bring their own kernels."""

import dataclasses

from cudaep.ir.calls import Call, Result, Site
from cudaep.ir.values import Value
from cudaep.kernels.expression import Load
from cudaep.plan.faults import Faults
from cudaep.plan.layout import row_major
from cudaep.plan.steps import Address, Scratch
from cudaep.plan.traits import Traits
from cudaep.schedule.tensors import Tensors, dense_load, describe


class Calls:
    def __init__(self, tensors: Tensors, traits: Traits, faults: Faults) -> None:
        self._tensors, self._traits, self._faults = tensors, traits, faults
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
        for seed, result in zip(call.inputs[: call.seeded], results, strict=False):
            if not seed.empty:
                tensors.copy(seed, result, "it is then updated")
        inputs = [result.address for result in results[: call.seeded]]
        for operand in call.inputs[call.seeded :]:
            unread = operand.empty
            inputs.append(Address(Scratch(0)) if unread else tensors.dense(operand, row_major(operand.rank)).address)
        site = Site(call, tuple(inputs), tuple(result.address for result in results), self._traits, self._faults)
        for step in call.routine(site, *call.settings):
            tensors.steps.append(dataclasses.replace(step, label=describe(step.label, call.origins)))
        return results
