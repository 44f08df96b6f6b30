"""What the host does between segments: operators on sequences, joining a loop's rows, and the CPU fallback."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cudaep import dtypes
from cudaep.errors import InputError, ModelError
from cudaep.graph.model import TensorInfo
from cudaep.ir.views import normalize_axis
from cudaep.observe.metrics import Metrics
from cudaep.ops.sequences import position_in
from cudaep.runtime.seams.backend import Backend, CannotRehearse
from cudaep.runtime.seams.segments import Work
from cudaep.runtime.seams.store import Tensor


def number_of(backend: Backend, tensor: Tensor, role: str) -> Any:
    if not isinstance(tensor, Tensor) or tensor.nbytes != tensor.dtype.itemsize:
        raise InputError(f"{role} must be one number")
    return backend.array(tensor).item()


def no_rows(work: Work, info: TensorInfo) -> Tensor:
    if info.dtype is None:
        raise ModelError(f"{work.node} made no trip, and its body does not declare the type of {info.name!r}.")
    return Tensor.of(np.empty((0, *(n if isinstance(n, int) else 0 for n in info.shape or ())), info.dtype))


def join(backend: Backend, parts: Sequence[Tensor], axis: int, stacks: bool) -> Tensor:
    if not parts or not all(isinstance(part, Tensor) for part in parts):
        raise InputError("it has no tensors to join")
    first = parts[0]
    axis = normalize_axis(axis, len(first.shape) + stacks)
    after = axis + (not stacks)
    for part in parts:
        alike = (part.dtype, len(part.shape)) == (first.dtype, len(first.shape))
        if not alike or (part.shape[:axis], part.shape[after:]) != (first.shape[:axis], first.shape[after:]):
            raise InputError(f"cannot join {first.dtype} {list(first.shape)} and {part.dtype} {list(part.shape)}")
    length = len(parts) if stacks else sum(part.shape[axis] for part in parts)
    shape = (*first.shape[:axis], length, *first.shape[after:])
    whole = Tensor(shape, first.dtype, (*first.fixed[:axis], None, *first.fixed[after:]))
    backend.join(whole, parts, axis)
    return whole


def on_sequence(backend: Backend, work: Work, sequence: list[Tensor], *rest: Tensor | None) -> Any:
    op, attributes = work.node.op, work.node.attributes
    if not isinstance(sequence, list):
        raise InputError("its first input must be a sequence")
    if op == "SequenceLength":
        return Tensor.of(np.array(len(sequence), np.int64))
    if op == "ConcatFromSequence":
        return join(backend, sequence, attributes["axis"], bool(attributes.get("new_axis")))
    inserting = op == "SequenceInsert"
    if inserting and sequence and rest[0] and rest[0].dtype != sequence[0].dtype:
        raise InputError(f"it cannot insert {rest[0].dtype} into a sequence of {sequence[0].dtype}")
    position = (*rest, None)[inserting]
    at = len(sequence) - (not inserting) if position is None else number_of(backend, position, "its position")
    at = position_in(len(sequence), at, inserting)
    if op == "SequenceAt":
        return sequence[at]
    return [*sequence[:at], rest[0], *sequence[at:]] if inserting else [*sequence[:at], *sequence[at + 1 :]]


def fall_back(backend: Backend, work: Work, inputs: list[Any], metrics: Metrics) -> list[Any]:
    if backend.rehearses:
        raise CannotRehearse
    if "runner" not in work.cache:
        from cudaep.graph.reference import runner

        work.cache["runner"] = runner(work.node)
    metrics.host_nodes += 1
    return list(map(_held_of, work.cache["runner"](_for_reference(backend, inputs))))


def _for_reference(backend: Backend, held: object) -> object:
    if isinstance(held, list):
        return [_for_reference(backend, each) for each in held]
    return backend.array(held).copy() if isinstance(held, Tensor) else held  # it may write to its inputs


def _held_of(given: object) -> object:
    if isinstance(given, list):
        return list(map(_held_of, given))
    if isinstance(given, np.ndarray | np.generic) and given.dtype in dtypes.STORED:
        return Tensor.of(np.asarray(given))
    return given
