"""One call's way through the segments, and through the trips of its loops."""

import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from cudaep import dtypes
from cudaep.errors import InputError, ModelError
from cudaep.observe.metrics import Metrics
from cudaep.runtime.linked import Shaped
from cudaep.runtime.seams.backend import Backend
from cudaep.runtime.seams.entries import (
    Cells,
    Entry,
    Form,
    Listed,
    OnDevice,
    OnHost,
    Sizes,
    array_of,
    evaluate,
    read_entry,
    slots_of,
)
from cudaep.runtime.seams.host_nodes import fall_back, join, no_rows, number_of, on_sequence
from cudaep.runtime.seams.segments import Arrivals, Cutter, Loop, Piece, Segment, Sequel, Work
from cudaep.runtime.seams.store import Tensor
from cudaep.runtime.seams.trips import alike, computes_all_results, steady_trips

# By slot: a `Tensor`, a list of them, None for an optional that holds nothing, or what onnx.reference has made.
State = dict[str, Any]


class Walk:
    def __init__(self, cutter: Cutter, backend: Backend, metrics: Metrics, sizes: Sizes) -> None:
        self._cutter, self._backend, self._metrics, self._sizes = cutter, backend, metrics, sizes
        self.pieces: dict[Piece, None] = {}  # those that it has come through
        self._stops = 0  # for the host, between segments
        self._latest: tuple[Piece, Shaped]

    def run(self, sequel: Sequel, state: State, arrivals: Arrivals, for_host: Container[int]) -> list[Any]:
        """The sequel's results. The host is about to read those whose index is in `for_host`."""
        backend, sizes = self._backend, self._sizes
        while True:
            segment = sequel.segments.get(arrivals) or sequel.segments.put(arrivals, Segment(sequel, arrivals))
            key = tuple([sizes[name] for name in segment.symbols])
            piece, shaped = segment.shapes.get(key) or segment.shapes.put(key, self._shaped(segment, key, state))
            self.pieces[piece], self._latest = None, (piece, shaped)
            if piece.outputs:
                to_host: Container[str] = piece.to_host
                if piece.sequel is None:
                    to_host = [s for i, entry in enumerate(piece.results) if i in for_host for s in slots_of(entry)]
                outputs = backend.launch(piece, shaped, [state[slot] for slot in piece.inputs], to_host, {})
                state.update({slot: tensor for (slot, _), tensor in zip(piece.outputs, outputs, strict=True)})
                del outputs
            if piece.sequel is None:
                return [self._held(entry, state) for entry in piece.results]
            self._metrics.seams += bool(piece.reasons) and not backend.rehearses
            self._stops += 1
            sequel = piece.sequel
            arrived: list[tuple[str, Entry]] = [
                (slot, read_entry(slot, backend.array(state[slot]), sizes)) for slot in piece.reads
            ]
            for work in piece.works:
                arrived += self._perform(work, state, sequel.entries)
            arrivals = tuple(arrived)
            for slot in state.keys() - sequel.slots:
                del state[slot]

    def _shaped(self, segment: Segment, key: tuple[int, ...], state: State) -> tuple[Piece, Shaped]:
        def shaped(piece: Piece) -> Shaped | None:
            return piece.linked.shaped(list(key), [(state[slot].shape, state[slot].dtype) for slot in piece.inputs])

        for piece in reversed(segment.pieces.entries):
            if found := shaped(piece):
                break
        else:
            found = shaped(piece := self._cutter.piece(segment, self._sizes))
            assert found is not None, "a plan's guards hold for the shapes that made it"
        segment.pieces.put(piece, None)
        return piece, found

    def _held(self, entry: Entry, state: State) -> Any:
        match entry:
            case OnDevice(slot=slot) | OnHost(slot=slot) if slot:
                return state[slot]
            case OnDevice(dtype, shape):
                return Tensor.of(np.empty([evaluate(size, self._sizes) for size in shape], dtype))
            case Cells():
                return Tensor.of(array_of(entry, self._sizes), entry.shape)
            case Listed():
                return [self._held(item, state) for item in entry.items]
        return None

    def arrival(self, slot: str, held: object, fixed: Sequence[int | str | None] | None = None) -> tuple[str, Entry]:
        """Sizes that may vary become symbols, under the names in `fixed` or their own."""
        if not isinstance(held, Tensor):
            return slot, None if held is None else OnHost(slot)
        fixed = held.fixed if fixed is None or len(fixed) != len(held.shape) else fixed
        shape: list[Form] = list(held.shape)
        for axis, (size, usual) in enumerate(zip(held.shape, fixed, strict=True)):
            if size and size != usual:
                shared = isinstance(usual, str) and self._sizes.get(usual, size) == size
                shape[axis] = name = str(usual) if shared else f"{slot}.shape[{axis}]"
                self._sizes[name] = size
        return slot, OnDevice(held.dtype, tuple(shape), slot if held.nbytes else "")

    def _perform(self, work: Work, state: State, wanted: Container[str]) -> list[tuple[str, Entry]]:
        inputs = [self._held(entry, state) for entry in work.inputs]
        if work.loop:
            outputs = self._loop(work, work.loop, inputs, state)
        elif work.falls_back:
            outputs = fall_back(self._backend, work, inputs, self._metrics)
        else:
            try:
                outputs = [on_sequence(self._backend, work, *inputs)]
            except InputError as error:
                raise InputError(f"{work.node}: {error}.") from None
        named = {name: held for name, held in zip(work.node.outputs, outputs, strict=True) if name in wanted}
        state.update(named)
        return [self.arrival(name, held) for name, held in named.items()]

    def _loop(self, work: Work, loop: Loop, inputs: list[Any], outer: State) -> list[Any]:
        node, count, backend = work.node, len(loop.carried), self._backend
        (most, going), carried = [*inputs, None, None][:2], inputs[2 : 2 + count]
        most = math.inf if most is None else number_of(backend, most, f"{node}: its trip count")
        going = going is None or number_of(backend, going, f"{node}: its condition")
        if backend.rehearses:
            most, going = 1, True
        constant = {slot: outer[slot] for slot in loop.body.slots if slot in outer}
        # A loop that never breaks never waits, unless it mails something to the device.
        queues = loop.stride > 0 and most > 2
        for held in constant.values() if queues else ():
            if isinstance(held, Tensor):
                backend.address(held)
        constant |= zip(loop.sequences, inputs[2 + count :], strict=True)
        numbers = backend.numbers(most if queues else 0)
        usual = [held.fixed if isinstance(held, Tensor) else None for held in carried]
        inputs.clear()
        rows: list[list[Any]] = []
        trip, stops = 0, self._stops
        while going and trip < most:
            state = dict(constant)
            arrivals: list[tuple[str, Entry]] = []
            if loop.counter:
                state[loop.counter] = numbers(trip)
                arrivals.append((loop.counter, OnDevice(dtypes.INT64, (), loop.counter)))
            for name, held, fixed in zip(loop.carried, carried, usual, strict=True):
                if name:
                    state[name] = held
                    arrivals.append(self.arrival(name, held, fixed))
            # The first trip shows whether the body has seams of its own, which unrolling would only multiply.
            strides = trip and self._stops == stops and most > 2 * loop.stride and most - trip >= loop.stride
            body = loop.unrolled if strides and loop.unrolled else loop.body
            condition, *results = self.run(body, state, tuple(arrivals), (0,))
            steady = not loop.stride and self._stops == stops and all(map(alike, carried, results))
            carried, row = results[:count], results[count:]
            if not all(isinstance(held, Tensor) for held in row):
                raise ModelError(f"{node}: only tensors can be gathered from its trips.")
            rows.append([held.as_row() for held in row] if body is loop.body else row)
            trip += 1 if body is loop.body else loop.stride
            going = loop.stride or number_of(backend, condition, f"{node}: the condition that its body gives")
            if going and steady and trip < most and computes_all_results(self._latest[0]):
                state.clear()
                results.clear()
                rows += steady_trips(backend, loop, *self._latest, constant, carried, trip, most)
                break
        for index, (held, fixed) in enumerate(zip(carried, usual, strict=True)):
            if isinstance(held, Tensor):
                carried[index] = held.viewed(held.shape, fixed)
        if not rows:
            return [*carried, *(no_rows(work, info) for info in node.attributes["body"].outputs[1 + count :])]
        try:
            return [*carried, *(join(backend, column, 0, stacks=False) for column in zip(*rows, strict=True))]
        except InputError as error:
            raise InputError(f"{node}: {error}.") from None
