"""The steps that compute a model's outputs."""

from collections.abc import Sequence

from cudaep.ir.values import Attention, Conv, MatMul, Value, in_order
from cudaep.kernels.expression import Load
from cudaep.plan.faults import Faults
from cudaep.plan.layout import row_major
from cudaep.plan.plan import output_buffer
from cudaep.plan.sizes import same, same_shape
from cudaep.plan.steps import Given, Scratch, Step
from cudaep.plan.traits import Traits
from cudaep.schedule.groups import find_groups
from cudaep.schedule.linear import Linear, add_variants
from cudaep.schedule.products import emit_attention, emit_conv, emit_matmul
from cudaep.schedule.tensors import Tensors, dense_load


def schedule(
    outputs: list[Value], input_names: Sequence[str], traits: Traits, tf32: bool, faults: Faults
) -> tuple[list[Step], dict[Scratch, Given]]:
    """Also gives the scratch buffers that are outputs just as they lie, and so need no copy."""
    values = in_order(outputs)
    groups = find_groups(values, outputs)
    tensors = Tensors(faults, input_names)
    linears: list[Linear] = []
    for value in values:
        if value in groups:
            tensors.run(groups[value])
        elif isinstance(value, MatMul):
            linears += filter(None, [emit_matmul(tensors, value, traits, tf32)])
        elif isinstance(value, Conv):
            emit_conv(tensors, value, tf32)
        elif isinstance(value, Attention):
            emit_attention(tensors, value, traits, tf32)
    in_place: dict[Scratch, Given] = {}
    for index, value in enumerate(outputs):
        if value.empty:
            continue
        found = tensors.expression(value)
        out = dense_load(value.dtype, value.shape, row_major(value.rank), output_buffer(index))
        if isinstance(found, Load) and isinstance(found.buffer, Scratch) and found.buffer not in in_place:
            whole = not found.operands and same(found.extent, out.extent) and same(found.at.offset, 0)
            if whole and same_shape(found.at.strides, out.at.strides):
                in_place[found.buffer] = output_buffer(index)
                continue
        tensors.copy(value, out, "an output is dense and its own")
    return add_variants(tensors.steps, linears, tensors.generated, in_place, traits), in_place
