"""Computes a value for the last token only, as far back as rows do not depend on each other."""

import dataclasses
from collections.abc import Container

from cudaep.ir import views
from cudaep.ir.values import Map, MatMul, Reduce, Reshape, Value, View, credit
from cudaep.plan.layout import reshape_groups
from cudaep.plan.sizes import same


def last_row(value: Value, axis: int, needed_whole: Container[Value]) -> Value:
    """`value` with only its last index along `axis`. What is `needed_whole` anyway is not computed again."""
    done: dict[tuple[Value, int], Value] = {}

    def last(value: Value, axis: int) -> Value:
        if same(value.shape[axis], 1):
            return value
        if (value, axis) not in done:
            found = None if value in needed_whole else from_inputs(value, axis)
            done[value, axis] = found or views.narrow(value, axis, value.shape[axis] - 1, 1)
            credit(done[value, axis], value.origins)
        return done[value, axis]

    def from_inputs(value: Value, axis: int) -> Value | None:
        shape = (*value.shape[:axis], 1, *value.shape[axis + 1 :])
        match value:
            case Map() | Reduce():
                return dataclasses.replace(value, shape=shape, inputs=tuple(last(x, axis) for x in value.inputs))
            case MatMul() if value.inputs[1].rank == 2 and axis < value.rank - 1 and value.residual is None:
                return dataclasses.replace(value, shape=shape, inputs=(last(value.inputs[0], axis), *value.inputs[1:]))
            case View() if (source := value.sources[axis]) and source[1] == 1:
                whole = same(value.shape[axis], value.inputs[0].shape[source[0]])
                if whole and sum(other is not None and other[0] == source[0] for other in value.sources) == 1:
                    return views.view(last(value.inputs[0], source[0]), shape, value.sources, value.starts)
            case Reshape():
                for old, new in reshape_groups(value.inputs[0].shape, value.shape):
                    if new == [axis] and len(old) == 1:
                        return views.reshape(last(value.inputs[0], old[0]), shape)
        return None

    return last(value, axis)
