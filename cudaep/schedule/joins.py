"""Concatenations of channels that take no kernel: what follows each convolution is written straight into its slice."""

from cudaep.ir.layouts import follows_convolution
from cudaep.ir.values import Concat, Map, Value, View
from cudaep.kernels.expression import Affine, Load
from cudaep.plan.layout import Order, channels_last, dense_strides
from cudaep.plan.sizes import Dim, multiple_of, same, same_shape
from cudaep.plan.steps import Scratch


def _slice_start(value: Value) -> Dim | None:
    """If it is a range of its input's channels."""
    if not isinstance(value, View) or any(source not in (None, (axis, 1)) for axis, source in enumerate(value.sources)):
        return None
    whole = value.inputs[0].shape
    if len(whole) != value.rank or not same_shape((whole[0], *whole[2:]), (value.shape[0], *value.shape[2:])):
        return None
    moves = all(source or same(size, 1) for source, size in zip(value.sources, value.shape, strict=True))
    return value.starts[1] if moves else None


def _pieces(value: Concat) -> list[Value]:
    """Its inputs, where a run of slices that make up one value counts as that value."""
    pieces: list[Value] = []
    run: list[Value] = []
    for part in value.inputs:
        start = _slice_start(part)
        goes_on = run and part.inputs[:1] == run[0].inputs and same(start or 0, sum(each.shape[1] for each in run))
        if start is None or not goes_on:
            pieces, run = pieces + run, []
        (run if start is not None and (run or same(start, 0)) else pieces).append(part)
        if run and same(sum(each.shape[1] for each in run), run[0].inputs[0].shape[1]):
            pieces, run = [*pieces, run[0].inputs[0]], []
    return pieces + run


class Joins:
    def __init__(self) -> None:
        self.pieces: dict[Value, list[Value]] = {}  # of each concatenation
        self.places: dict[Value, tuple[Value, int]] = {}  # a piece's concatenation, and which of its pieces it is
        self._buffers: dict[Value, Scratch] = {}
        self._written: set[tuple[Value, int]] = set()

    def admit(self, value: Value, order: Order | None) -> bool:
        """Unless more than one piece would need a kernel of its own. `order` is the layout that is wanted."""
        if not isinstance(value, Concat) or value.axis != 1 or value.rank < 3 or order != channels_last(value.rank):
            return False
        pieces = _pieces(value)
        placed = {piece: (value, index) for index, piece in enumerate(pieces) if piece not in self.places}
        free = sum(isinstance(piece, Map) and follows_convolution(piece, (Map,)) for piece in placed)
        aligned = all(multiple_of(piece.shape[1] * value.dtype.itemsize, 16) for piece in pieces)
        if not aligned or free < max(len(pieces) - 1, 1):
            return False
        self.pieces[value] = pieces
        self.places |= placed
        return True

    def _slice(self, value: Value, index: int, like: Value) -> Load:
        """Its strides are spelled with the sizes of `like`, which may equal the concatenation's only by a guard."""
        buffer = self._buffers.setdefault(value, Scratch(value.size * value.dtype.itemsize))
        start = sum(piece.shape[1] for piece in self.pieces[value][:index])
        strides = dense_strides((like.shape[0], value.shape[1], *like.shape[2:]), channels_last(value.rank))
        return Load(value.dtype, (), Affine(start, strides), buffer, value.size)

    def place_of(self, piece: Value) -> Load | None:
        """Where the caller must now write it, if it has a place."""
        if piece not in self.places:
            return None
        self._written.add(self.places[piece])
        return self._slice(*self.places[piece], piece)

    def finish(self, value: Value) -> tuple[Load, list[tuple[Value, Load]]]:
        """The concatenation, and the pieces that remain to be copied into it."""
        pieces = enumerate(self.pieces[value])
        rest = [(piece, self._slice(value, i, piece)) for i, piece in pieces if (value, i) not in self._written]
        return self._slice(value, 0, value), rest
