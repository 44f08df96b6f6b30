"""The steps of integer products, each of which takes in the generated kernel that maps its sums."""

import dataclasses
from collections import defaultdict
from collections.abc import Container

from cudaep.cancellation import checkpoint
from cudaep.ir.fold import uniform
from cudaep.ir.integer import IntegerProduct
from cudaep.kernels.epilogue import Accumulator, fits_epilogue
from cudaep.kernels.expression import Expression, Load, parts
from cudaep.kernels.generator import Generated
from cudaep.kernels.integer_product import IntegerJob
from cudaep.plan.layout import row_major
from cudaep.plan.sizes import product, same, same_shape
from cudaep.plan.steps import Buffer, Kernel, Launch, Step, buffers_of
from cudaep.plan.traits import Traits
from cudaep.schedule.readers import over_matrix
from cudaep.schedule.tensors import Tensors, dense_load, describe

_UNWRITTEN = Kernel("unwritten", "")


def _with_epilogue(job: IntegerJob, reader: Generated) -> IntegerJob | None:
    """If the reader maps the sums element by element."""
    shape = product(job.value.shape[:-1]), job.value.shape[-1]
    if not same(product(reader.shape), product(shape)) or not fits_epilogue(reader.root):
        return None
    if not (found := over_matrix(reader, job.out.buffer, shape)):
        return None
    root, out = found
    new: dict[Expression, Expression] = {}
    for part in parts(root):
        if not (isinstance(part, Load) and part.buffer is job.out.buffer):
            new[part] = dataclasses.replace(part, operands=tuple(new[operand] for operand in part.operands))
        elif same(part.at.offset, 0) and same_shape(part.at.strides, job.out.at.strides):
            new[part] = job.result
        else:
            return None
    return dataclasses.replace(job, result=new[root], out=out)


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
        users: dict[Buffer, dict[Step, None]] = defaultdict(dict)
        for step in steps:
            for buffer in buffers_of(step):
                users[buffer][step] = None
        replaced: dict[Step, list[Launch]] = {}
        for step, job in reversed(self._jobs.items()):
            checkpoint()
            _, *readers = users[job.out.buffer]
            alone = len(readers) == 1 and readers[0] in generated and job.out.buffer not in outputs
            if alone and (fused := _with_epilogue(job, generated[readers[0]])):
                del generated[readers[0]]
                # It goes where the reader was, since only there are all operands ready.
                replaced[step] = []
                replaced[readers[0]] = fused.launches(self._traits, f"{step.label}; then {readers[0].label}")
            else:
                replaced[step] = job.launches(self._traits, step.label)
        steps[:] = [new for step in steps for new in replaced.get(step, [step])]
