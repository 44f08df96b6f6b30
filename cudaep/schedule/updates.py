"""Outputs that the caller has bound to an input's memory, of which only the new rows need writing."""

from collections import Counter
from collections.abc import Sequence

from cudaep.ir import views
from cudaep.ir.calls import Call, Result
from cudaep.ir.values import Attention, Concat, Input, Present, Value
from cudaep.plan.sizes import multiple_of, same_shape
from cudaep.schedule.tensors import Tensors


def _extends(value: Value, readers: Counter[str]) -> Input | None:
    """The input whose memory could become `value`."""
    if isinstance(value, Concat):
        first = value.inputs[0]
        return first if isinstance(first, Input) and first.strides is not None else None
    if isinstance(value, Result) and isinstance(call := value.inputs[0], Call) and value.index < call.seeded:
        seed = call.inputs[value.index]
        return seed if isinstance(seed, Input) and seed.strides is None and readers[seed.name] == 1 else None
    if not isinstance(value, Present) or not isinstance(attention := value.inputs[0], Attention):
        return None
    past = attention.past(value.part)
    if not isinstance(past, Input) or readers[past.name] > 1:
        return None
    if past.strides is None:
        return past if same_shape(past.shape, value.shape) else None
    aligned = all(multiple_of(stride * past.dtype.itemsize, 16) for stride in past.strides[:3])
    return past if aligned and past.strides[3] == 1 else None


def find_updates(values: Sequence[Value], outputs: Sequence[Value]) -> dict[Value, Input]:
    """The outputs that are written in place, each with its input."""
    read = [*outputs, *(operand for value in values for operand in value.inputs)]
    readers = Counter(value.name for value in read if isinstance(value, Input))
    found = ((index, value, _extends(value, readers)) for index, value in enumerate(outputs))
    return {value: old for index, value, old in found if old is not None and old.updated_by == index}


def emit_append(tensors: Tensors, value: Concat, old: Input) -> None:
    """Writes all parts but the first behind it."""
    grown = Input(old.dtype, value.shape, (), old.name, old.strides)  # a view of `value` might show its parts instead
    start, length = old.shape[value.axis], value.shape[value.axis]
    rest = views.concat(value.inputs[1:], value.axis)
    rest.origins = rest.origins or value.origins
    tensors.bind(value, tensors.in_memory(grown))
    tensors.copy(rest, tensors.in_memory(views.narrow(grown, value.axis, start, length - start)), "it is appended")
