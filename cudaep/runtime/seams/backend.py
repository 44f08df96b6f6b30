"""What a run across seams does on the device, and a rehearsal that does none of it."""

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import Array
from cudaep.errors import OutOfMemoryError
from cudaep.runtime.arguments import way_of
from cudaep.runtime.copier import Strided
from cudaep.runtime.launcher import Launcher
from cudaep.runtime.linked import Shaped
from cudaep.runtime.route import Route, Way
from cudaep.runtime.seams.segments import Piece
from cudaep.runtime.seams.store import Store, Tensor

MAILED_BYTES = 16 << 10  # a larger host array is uploaded once, for all the segments that read it
COUNTED_TRIPS = 4096
GUESSED_SIZE = 16


class Backend:
    rehearses = False

    def __init__(self, launcher: Launcher, store: Store) -> None:
        self._launcher, self._store = launcher, store
        self.warming = False
        self._mail_unread = False

    def launch(
        self, piece: Piece, shaped: Shaped, inputs: list[Tensor], to_host: Container[str], spare: Mapping[str, Tensor]
    ) -> list[Tensor]:
        """It waits only if the host wants an output. `spare` has earlier outputs that may be overwritten."""
        launcher = self._launcher
        tensors, ways = list(inputs), []
        for tensor in inputs:
            mailed = not tensor.address and tensor.nbytes <= MAILED_BYTES
            ways.append(Way.HOST if mailed else way_of(tensor.address or self.address(tensor), tensor.nbytes))
        for slot, fixed in piece.outputs:
            if slot in spare:
                tensor = spare[slot]
            else:
                shape, dtype, _ = shaped.arrays[len(tensors)]
                tensor = Tensor(shape, dtype, fixed)
                if slot not in to_host:
                    self._store.place(tensor)
            tensors.append(tensor)
            ways.append(way_of(tensor.address, tensor.nbytes) if tensor.address else Way.HOST)
        route = self._route(shaped, tuple(ways))
        for index, register in route.staged:
            route.cells[register] = tensors[index].address
        if route.mail_in and self._mail_unread:
            self.wait()
        feeds = [tensor.host for tensor in inputs]
        if route.mail_out or route.loans:
            for index, array in launcher.fetch(shaped, route, feeds, self.warming).items():
                tensors[index].host = array
            self._mail_unread = False
        else:
            self._mail_unread |= bool(route.mail_in)
            launcher.launch(route, feeds, self.warming)
        return tensors[len(inputs) :]

    def _route(self, shaped: Shaped, ways: tuple[int, ...]) -> Route:
        try:
            return self._launcher.route(shaped, ways)
        except OutOfMemoryError:
            if not self._store.trim():
                raise
        return self._launcher.route(shaped, ways)

    def wait(self) -> None:
        self._mail_unread = False
        self._launcher.wait()

    def address(self, tensor: Tensor) -> int:
        if not tensor.address and tensor.nbytes:
            assert tensor.host is not None
            self._store.place(tensor)
            self._launcher.upload(tensor.address, tensor.host)
        return tensor.address

    def numbers(self, most: float) -> Callable[[int], Tensor]:
        """A loop's counter. Trips below `most` find theirs on the device, and so need no mail."""

        @functools.lru_cache(1)
        def table(start: int) -> Tensor:
            return Tensor.of(np.arange(start, min(start + COUNTED_TRIPS, most), dtype=np.int64))

        def number(trip: int) -> Tensor:
            tensor = Tensor.of(np.array(trip, np.int64))
            if trip < most:
                tensor.owner = numbers = table(trip - trip % COUNTED_TRIPS)
                tensor.address = self.address(numbers) + trip % COUNTED_TRIPS * tensor.nbytes
            return tensor

        return number

    def array(self, tensor: Tensor) -> Array:
        if tensor.host is None:
            array = self._launcher.copier.download(np.empty(tensor.shape, tensor.dtype), tensor.address)
            self.wait()  # which raises if a bad index has spoiled it
            tensor.host = array
        return tensor.host

    def join(self, whole: Tensor, parts: Sequence[Tensor], axis: int) -> None:
        """Fills `whole` with the parts. Those may lack the axis, if they have one element along it."""
        self._store.place(whole)
        rows, itemsize = math.prod(whole.shape[:axis]), whole.dtype.itemsize
        target = whole.address
        for part in (part for part in parts if part.nbytes):
            if rows == 1:
                self._launcher.stream.copy(target, self.address(part), part.nbytes)
            else:
                shape, strides = (rows, part.nbytes // rows // itemsize), (whole.nbytes // rows // itemsize, 1)
                self._launcher.copier.restride(Strided(target, shape, strides, whole.dtype), self.address(part), False)
            target += part.nbytes // rows


class CannotRehearse(Exception):
    """What follows depends on real inputs."""


class Rehearsal(Backend):
    """Loads each segment's weights, and guesses what the host would read.

    A count that turns out to be 0 voids the plans behind it. So the device's counts are guessed only if `thorough`.
    """

    rehearses = True

    def __init__(self, launcher: Launcher, store: Store, thorough: bool) -> None:
        super().__init__(launcher, store)
        self._thorough, self._computed = thorough, set[Tensor]()

    def launch(
        self, piece: Piece, shaped: Shaped, inputs: list[Tensor], to_host: Container[str], spare: Mapping[str, Tensor]
    ) -> list[Tensor]:
        self._launcher.expect(shaped)
        arrays = shaped.arrays[len(inputs) :]
        outputs = [
            Tensor(shape, dtype, fixed) for (_, fixed), (shape, dtype, _) in zip(piece.outputs, arrays, strict=True)
        ]
        self._computed.update(outputs)
        return outputs

    def array(self, tensor: Tensor) -> Array:
        if tensor.dtype in dtypes.INTEGERS and tensor in self._computed and not self._thorough:
            raise CannotRehearse
        guess = GUESSED_SIZE if tensor.dtype in dtypes.INTEGERS else tensor.dtype != dtypes.BOOL
        return np.full(tensor.shape, guess, tensor.dtype) if tensor.host is None else tensor.host

    def join(self, whole: Tensor, parts: Sequence[Tensor], axis: int) -> None:
        pass
