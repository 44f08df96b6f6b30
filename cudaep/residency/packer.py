"""Which of a model's weights are packed. Each is decided once, by the first plan that reads it, and so held once."""

import math

import numpy as np

from cudaep import dtypes
from cudaep.cancellation import checkpoint
from cudaep.dtypes import Array, DType
from cudaep.graph.model import Model
from cudaep.kernels.packing import MOST_ESCAPES, TILE_COLUMNS, TILE_ROWS, Packed, Planes
from cudaep.plan.steps import Step
from cudaep.plan.weights import Weight, reach
from cudaep.residency.boxes import is_padded
from cudaep.residency.reads import ask_ahead, read_into
from cudaep.residency.slots import Read
from cudaep.schedule.packing import Candidate, Readers, candidates

LEAST_BYTES = 256 << 10  # unless asked for: a smaller weight is read in the time that its kernel takes to start
MOST_FAST_ESCAPES = 4  # in a tile, on average. A product decodes them one after the other
CROWDED = 0.9  # of the room: activations take the rest
_RUNS, _RUN_ELEMENTS = 16, 256  # of a sample
_SPARE_ESCAPES = 1  # in the pool, for each tile: with the headers, 0.8% on top of 12 bits
_TYPES = dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT32
_WINDOW = 8  # of the levels that a tile's base serves


def _runs(weight: Weight, dtype: DType) -> list[Read]:
    """Of one length, from all over each piece that is not shorter."""
    reads, size, place = list[Read](), dtype.itemsize, 0
    extents = [(reach(p.shape, p.read_strides) + 1) * p.stored.dtype.itemsize // size for p in weight.pieces]
    length = min(_RUN_ELEMENTS, max(extents))
    for piece, extent in zip(weight.pieces, extents, strict=True):
        if runs := min(-(-_RUNS * extent // sum(extents)), extent // length):
            position = piece.stored.offset + piece.first * piece.stored.dtype.itemsize
            stride = (extent - length) // max(runs - 1, 1) * size
            reads.append(Read(piece.stored.source, position, length * size, place, runs, stride))
            place += runs * length * size
    return reads


def _sample(weight: Weight, dtype: DType) -> Array:
    """A row for each run."""
    reads = _runs(weight, dtype)
    sample = np.empty((sum(read.runs for read in reads), reads[0].nbytes), np.uint8)
    read_into(reads, sample.reshape(-1).data)
    return sample.view(dtype)


def escapes_per_tile(weight: Weight, dtype: DType) -> float:
    """An estimate that errs low: one escape in the sample says little."""
    sample = _sample(weight, dtype)
    with np.errstate(invalid="ignore"):
        wide = sample.astype(np.float32).view(np.uint32)
    levels = (wide >> 24 & 127) + 128 * np.arange(len(wide))[:, None]
    below = np.bincount(levels.ravel(), minlength=128 * len(wide)).reshape(-1, 128).cumsum(1)
    below[:, _WINDOW:] -= below[:, :-_WINDOW].copy()
    escapes = wide.size - int(below.max(1).sum()) + np.count_nonzero(wide & 0xFFFF)
    return float(max(int(escapes) - 1, 0) * TILE_ROWS * TILE_COLUMNS / wide.size)


def _parts(weight: Weight, candidate: Candidate, escapes: float) -> dict[range, Packed]:
    parts = {}
    for span, columns in sorted(candidate.columns.items(), key=lambda entry: entry[0].start):
        rows = len(span) // (columns * candidate.dtype.itemsize)
        # Escapes that are rare come in clusters, such as a row of zeros, and plentiful ones are counted well.
        room = _SPARE_ESCAPES + escapes + min(escapes, 4 * math.sqrt(escapes))
        planes = Planes(rows, columns, math.ceil(room * Planes(rows, columns, 0).tiles))
        parts[span] = Packed.of(weight.part(span.start, span.stop), candidate.dtype, planes)
    return parts


class Packer:
    """`room` is the device memory that the session may expect."""

    def __init__(self, model: Model, compression: str, room: int) -> None:
        self._compression = compression
        self._decoder = model.is_decoder
        crowded = sum(tensor.nbytes for tensor in model.stored) > CROWDED * room
        self._for_room = compression == "always" or crowded  # and not only for speed
        self.policy = compression, self._decoder, self._for_room  # all that it goes by, besides the weights
        self.forms: dict[Weight, dict[range, Packed]] = {}
        self.decided: set[Weight] = set()

    @property
    def why_not(self) -> str:
        """For a model of which nothing was packed."""
        if self._compression == "off":
            return "weight_compression='off'"
        if self._for_room or self._decoder:
            return "no matrix holds bf16 values that are worth packing"
        return "the model is no decoder, and fits its memory"

    def __call__(self, steps: list[Step]) -> list[Step]:
        if self._compression == "off" or not (self._for_room or self._decoder):
            return steps
        wanted = [
            (weight, candidate) for weight, candidate in candidates(steps).items() if self._wants(weight, candidate)
        ]
        # From a cold disk, thousands of small reads would take seconds one after the other.
        ask_ahead(read for weight, candidate in wanted for read in _runs(weight, candidate.dtype))
        new = {weight: own for weight, candidate in wanted if (own := self._packed(weight, candidate))}
        readers = Readers(steps)
        for weight in readers.unserved_lookups(new):
            del new[weight]
        parts = [part for own in new.values() for part in own.values()]
        saved = sum(part.dense_bytes - part.nbytes for part in parts)
        # An expansion needs scratch, which leaves less room for weights.
        if self._compression == "always" or self._decoder or all(part.dense_bytes < saved for part in parts):
            self.forms |= new
        self.decided |= readers.weights
        return readers.with_packed(self.forms)

    def _wants(self, weight: Weight, candidate: Candidate) -> bool:
        if weight in self.decided or candidate.dtype not in _TYPES or is_padded(weight):
            return False
        return self._compression == "always" or (
            weight.nbytes >= LEAST_BYTES and (self._for_room or candidate.in_registers)
        )

    def _packed(self, weight: Weight, candidate: Candidate) -> dict[range, Packed] | None:
        checkpoint()
        escapes = escapes_per_tile(weight, candidate.dtype)
        if escapes > MOST_FAST_ESCAPES and not self._for_room:
            return None
        parts = _parts(weight, candidate, escapes)
        shrink = all(part.nbytes < part.dense_bytes for part in parts.values())
        return parts if shrink and all(part.planes.escapes <= MOST_ESCAPES for part in parts.values()) else None
