"""Sequences and optionals. They leave no step, unless only the host knows a sequence's length."""

from collections.abc import Sequence

import onnx

from cudaep import dtypes
from cudaep.errors import InputError, ModelError
from cudaep.ir import views
from cudaep.ir.compute import require, require_alike
from cudaep.ir.fold import dims, ints, known
from cudaep.ir.structures import Absent, Items, Opaque, absent, items
from cudaep.ir.values import Value
from cudaep.ops.registry import Handover, operator
from cudaep.plan.sizes import Dim, ceil_div, concrete, hint

MOST_PARTS = 4096  # of SplitToSequence: each is a value of the plan
_HELD = Handover("the host holds the sequence, whose length varies")


def position_in(length: int, position: int, inserting: bool = False) -> int:
    if not -length <= position < length + inserting:
        raise InputError(f"position {position} is out of range for a sequence of {length}")
    return position + length if position < 0 else position


def _position(sequence: Value, position: Value | None, inserting: bool = False) -> int:
    length = len(sequence.inputs)
    if position is None:
        return position_in(length, length - (not inserting), inserting)
    return position_in(length, ints(views.reshape(position, ()), "position")[0], inserting)


def _held(sequence: Value, *tensors: Value | None) -> bool:
    if not isinstance(sequence, Items | Opaque):
        raise ModelError("its first input must be a sequence")
    for tensor in filter(None, tensors):
        require(tensor, dtypes.STORED)
    return isinstance(sequence, Opaque)


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> Value:
    return items(())


@operator("SequenceConstruct")
def sequence_construct(first: Value, *rest: Value) -> Value:
    require_alike(first, *rest)
    return items((first, *rest))


@operator("SequenceLength", structures=True)
def sequence_length(sequence: Value) -> Value | Handover:
    return _HELD if _held(sequence) else known(len(sequence.inputs))


@operator("SequenceAt", structures=True)
def sequence_at(sequence: Value, position: Value) -> Value | Handover:
    return _HELD if _held(sequence, position) else sequence.inputs[_position(sequence, position)]


@operator("SequenceInsert", structures=True)
def sequence_insert(sequence: Value, tensor: Value, position: Value | None = None) -> Value | Handover:
    if _held(sequence, tensor, position):
        return _HELD
    require_alike(tensor, *sequence.inputs[:1])
    at = _position(sequence, position, inserting=True)
    return items((*sequence.inputs[:at], tensor, *sequence.inputs[at:]))


@operator("SequenceErase", structures=True)
def sequence_erase(sequence: Value, position: Value | None = None) -> Value | Handover:
    if _held(sequence, position):
        return _HELD
    at = _position(sequence, position)
    return items((*sequence.inputs[:at], *sequence.inputs[at + 1 :]))


@operator("ConcatFromSequence", structures=True)
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Value | Handover:
    if _held(sequence):
        return _HELD
    parts = sequence.inputs
    if not parts:
        raise InputError("its sequence is empty")
    if any(part.rank != parts[0].rank for part in parts):
        raise InputError("the tensors of its sequence differ in rank")
    axis = views.normalize_axis(axis, parts[0].rank + bool(new_axis))
    return views.concat([views.unsqueeze(part, [axis]) if new_axis else part for part in parts], axis)


@operator("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    axis = views.normalize_axis(axis, x.rank)
    total = x.shape[axis]
    lengths: Sequence[Dim] = [1] if split is None else dims(split, "split")
    if split is None or split.rank == 0:
        if (each := lengths[0]) <= 0:
            raise InputError(f"it cannot split into parts of {hint(each)}")
        if (count := concrete(ceil_div(total, each))) > MOST_PARTS:
            raise InputError(f"it would give {count} tensors, where at most {MOST_PARTS} are supported")
        lengths = [*[each] * (count - 1), total - each * (count - 1)][:count]
    parts = views.split(x, axis, lengths)
    return items(part if keepdims or split is not None else views.squeeze(part, [axis]) for part in parts)


@operator("Optional", structures=True)
def optional(x: Value | None = None, *, type: onnx.TypeProto | None = None) -> Value:
    return x or absent()


@operator("OptionalHasElement", structures=True)
def optional_has_element(x: Value | None = None) -> Value:
    return known(x is not None and not isinstance(x, Absent), dtypes.BOOL)


@operator("OptionalGetElement", structures=True)
def optional_get_element(x: Value) -> Value:
    if isinstance(x, Absent):
        raise InputError("its optional holds nothing")
    return x
