"""The steps that compute a model's outputs."""

from collections.abc import Sequence

from cudaep.cancellation import checkpoint
from cudaep.ir.calls import Result
from cudaep.ir.integer import IntegerProduct
from cudaep.ir.values import Attention, Concat, Conv, MatMul, Present, Value, in_order
from cudaep.kernels.expression import Load
from cudaep.plan.faults import Faults
from cudaep.plan.layout import row_major
from cudaep.plan.plan import output_buffer
from cudaep.plan.sizes import same, same_shape
from cudaep.plan.steps import Given, Scratch, Step
from cudaep.plan.traits import Traits
from cudaep.schedule.attention import Attentions, full_masks, with_aligned_rows
from cudaep.schedule.calls import Calls, own_seeds
from cudaep.schedule.convolution import Convolutions
from cudaep.schedule.groups import find_groups
from cudaep.schedule.integer import IntegerProducts
from cudaep.schedule.joins import Joins
from cudaep.schedule.linear import Linear, add_variants
from cudaep.schedule.products import emit_matmul
from cudaep.schedule.tensors import Tensors, dense_load
from cudaep.schedule.updates import emit_append, find_updates


def schedule(
    outputs: list[Value], input_names: Sequence[str], traits: Traits, tf32: bool, faults: Faults, decoder: bool
) -> tuple[list[Step], dict[Scratch, Given], frozenset[int]]:
    """Also gives the scratch buffers that are outputs just as they lie, and so need no copy, and `Plan.updated`."""
    values = in_order(outputs)
    joins = Joins()
    groups = find_groups(values, outputs, joins)
    tensors = Tensors(faults, input_names)
    linears: list[Linear] = []
    updates = find_updates(values, outputs)
    attentions = Attentions(tensors, traits, tf32, faults, updates.values())
    masks = full_masks(values)
    calls = Calls(tensors, traits, tf32, faults, own_seeds(values, outputs), groups, updates.values())
    integers = IntegerProducts(tensors, traits)
    convolutions = Convolutions(tensors, traits, tf32)
    for value in values:
        checkpoint()
        if value in updates and isinstance(value, Concat):
            emit_append(tensors, value, updates[value])
        elif value in groups:
            if value not in calls.own:
                place = with_aligned_rows(value) if value in masks else joins.place_of(value)
                tensors.run(groups[value], place)
                if place:
                    tensors.bind(value, place)
        elif value in joins.pieces:
            joined, rest = joins.finish(value)
            for piece, place in rest:
                tensors.copy(piece, place, "it is part of a concatenation")
            tensors.bind(value, joined)
        elif isinstance(value, MatMul):
            if linear := emit_matmul(tensors, value, traits, tf32, decoder):
                linears.append(linear)
        elif isinstance(value, IntegerProduct):
            integers.emit(value)
        elif isinstance(value, Conv):
            convolutions.emit(value)
        elif isinstance(value, Attention | Present):
            attentions.emit(value)
        elif isinstance(value, Result) and not value.empty:
            calls.emit(value)
    updated = frozenset(old.updated_by for old in updates.values() if old.updated_by is not None)
    in_place: dict[Scratch, Given] = {}
    for index, value in enumerate(outputs):
        if value.empty or index in updated:
            continue
        found = tensors.expression(value)
        out = dense_load(value.dtype, value.shape, row_major(value.rank), output_buffer(index))
        if isinstance(found, Load) and isinstance(found.buffer, Scratch) and found.buffer not in in_place:
            whole = not found.operands and same(found.extent, out.extent) and same(found.at.offset, 0)
            if whole and same_shape(found.at.strides, out.at.strides):
                in_place[found.buffer] = output_buffer(index)
                continue
        tensors.copy(value, out, "an output is dense and its own")
    integers.finish(in_place)
    convolutions.take_in_readers(in_place)
    return add_variants(tensors.steps, linears, tensors.generated, in_place, traits), in_place, updated
