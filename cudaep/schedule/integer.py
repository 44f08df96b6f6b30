"""The steps of integer products, each of which takes in the generated kernel that maps its sums."""

import dataclasses
from collections.abc import Container

from cudaep.cancellation import checkpoint
from cudaep.ir.fold import uniform
from cudaep.ir.integer import IntegerProduct
from cudaep.kernels.epilogue import Accumulator
from cudaep.kernels.generator import Generated
from cudaep.kernels.integer_product import IntegerJob
from cudaep.plan.layout import row_major
from cudaep.plan.sizes import product
from cudaep.plan.steps import Buffer, Kernel, Launch, Step
from cudaep.plan.traits import Traits
from cudaep.schedule.readers import Users, as_epilogue
from cudaep.schedule.tensors import Tensors, dense_load, describe

_UNWRITTEN = Kernel("unwritten", "")


def _with_epilogue(job: IntegerJob, reader: Generated) -> IntegerJob | None:
    shape = product(job.value.shape[:-1]), job.value.shape[-1]
    found = as_epilogue(reader, job.out, shape, job.result)
    return found and dataclasses.replace(job, result=found[0], out=found[1])


class IntegerProducts:
    """A product's step only holds its place until all steps are known, and with them who reads its sums."""

    def __init__(self, tensors: Tensors, traits: Traits) -> None:
        self._tensors, self._traits = tensors, traits
        self._jobs: dict[Step, IntegerJob] = {}

    def emit(self, value: IntegerProduct) -> None:
        tensors = self._tensors
        x, w = (tensors.dense(operand, row_major(operand.rank)).address for operand in value.inputs[:2])
        x_zeros, w_zeros = (
            None if uniform(zero) == 0 else tensors.dense(zero, row_major(zero.rank)).address
            for zero in value.inputs[2:]
        )
        buffer = tensors.allocate(value, row_major(value.rank)).buffer
        out = dense_load(value.dtype, (product(value.shape[:-1]), value.shape[-1]), (0, 1), buffer)
        addresses = tuple(filter(None, (x, w, x_zeros, w_zeros, out.address)))
        tensors.steps.append(Launch(_UNWRITTEN, 0, 0, addresses, label=describe("integer product", value.origins)))
        self._jobs[tensors.steps[-1]] = IntegerJob(value, x, w, x_zeros, w_zeros, Accumulator(value.dtype, (), 0), out)

    def finish(self, outputs: Container[Buffer]) -> None:
        if not self._jobs:
            return
        steps, generated = self._tensors.steps, self._tensors.generated
        users = Users(steps, outputs)
        replaced: dict[Step, list[Launch]] = {}
        for step, job in reversed(self._jobs.items()):
            checkpoint()
            reader = users.only_other(job.out.buffer, job.out.dtype, [step])
            if reader and reader in generated and (fused := _with_epilogue(job, generated[reader])):
                del generated[reader]
                # It goes where the reader was, since only there are all operands ready.
                replaced[step] = []
                replaced[reader] = fused.launches(self._traits, f"{step.label}; then {reader.label}")
            else:
                replaced[step] = job.launches(self._traits, step.label)
        steps[:] = [new for step in steps for new in replaced.get(step, [step])]
