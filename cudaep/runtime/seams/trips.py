"""The trips of a loop that may exit early, once each is the same graph: the host then only reads the condition."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cudaep.runtime.linked import Shaped
from cudaep.runtime.seams.backend import Backend
from cudaep.runtime.seams.entries import slots_of
from cudaep.runtime.seams.segments import Loop, Piece
from cudaep.runtime.seams.store import Tensor


def alike(before: object, after: object) -> bool:
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return False
    return before.shape == after.shape and before.dtype == after.dtype


def computes_all_results(piece: Piece) -> bool:
    """Each is then a tensor of its own, which no later trip passes on."""
    slots = [getattr(entry, "slot", "") for entry in piece.results]
    return sorted(slots) == sorted(slot for slot, _ in piece.outputs)


def steady_trips(
    backend: Backend,
    loop: Loop,
    piece: Piece,
    shaped: Shaped,
    constant: Mapping[str, Any],
    carried: list[Tensor],
    trip: int,
    most: float,
) -> Iterator[list[Tensor]]:
    """Each trip's row. `carried`, which this piece has made, is brought up to date."""
    order = [slot for slot, _ in piece.outputs]
    condition, *slots = (slot for entry in piece.results for slot in slots_of(entry))
    going, places, count = order.index(condition), list(map(order.index, slots)), len(carried)
    state = dict(constant)
    spare: dict[str, Tensor] = {}
    while trip < most:
        state.update(zip(loop.carried, carried, strict=True))
        if loop.counter:
            state[loop.counter] = Tensor.of(np.array(trip, np.int64))
        outputs = backend.launch(piece, shaped, [state[slot] for slot in piece.inputs], (condition,), spare)
        spare.update(zip(slots, carried, strict=False))
        carried[:] = [outputs[at] for at in places[:count]]
        yield [outputs[at].as_row() for at in places[count:]]
        if not backend.array(outputs[going]).item():
            return
        trip += 1
