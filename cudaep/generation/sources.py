"""The cross-attention cache: for each slot, what the encoder made of its sequence's source."""

import itertools
from collections.abc import Callable

from cudaep.dtypes import Array
from cudaep.errors import InputError
from cudaep.generation.decoder import Decoder
from cudaep.generation.encoder import MOST_SOURCE_TOKENS, Encoder
from cudaep.generation.stepper import SLOTS, Stepper
from cudaep.memory.pages import PagedBuffers
from cudaep.plan.placement import ALIGNMENT
from cudaep.plan.plan import Plan
from cudaep.plan.sizes import round_up
from cudaep.runtime.linked import Shaped
from cudaep.runtime.planner import Planner


def most_bytes(decoder: Decoder) -> int:
    return sum(round_up(memory.nbytes(MOST_SOURCE_TOKENS), ALIGNMENT) for memory in decoder.memories)


class Sources:
    def __init__(
        self, encoder: Encoder, decoder: Decoder, planner: Planner, stepper: Stepper, pages: PagedBuffers
    ) -> None:
        self._encoder, self._memories, self._stepper, self._pages = encoder, decoder.memories, stepper, pages
        self._plan: Callable[[tuple[int, ...]], Plan] = lambda shape: encoder.plan(shape, planner)
        self._used = [0] * SLOTS

    def used_bytes(self) -> int:
        return sum(self._used)

    def try_out(self) -> None:
        """Loads the encoder's weights now, unless it cannot take a source of the nominal size."""
        try:
            shaped = self._shaped(self._encoder.nominal())
        except InputError:
            return
        self._stepper.admit(shaped, shaped.scratch_bytes, sum(size for _, _, size in shaped.arrays))

    def keep(self, slots: int) -> None:
        """Lets go of all but the first so many."""
        for slot in range(slots, SLOTS):
            self._used[slot] = 0
            self._pages.trim(slot, 0)

    def encode(self, slot: int, source: Array) -> None:
        shaped = self._shaped(source.shape)
        length = self._length([shape for shape, _, _ in shaped.arrays])
        *offsets, end = itertools.accumulate((round_up(size, ALIGNMENT) for _, _, size in shaped.arrays), initial=0)
        self._used[slot] = 0
        self._pages.trim(slot, end)
        self._pages.make_writable(slot, 0, end)
        self._used[slot] = end
        start = self._pages.address + slot * self._pages.span
        self._stepper.encode(slot, shaped, source, length, [start + offset for offset in offsets])

    def _shaped(self, shape: tuple[int, ...]) -> Shaped:
        return self._stepper.shaped("source", self._encoder.varying(shape), lambda: self._plan(shape))

    def _length(self, shapes: list[tuple[int, ...]]) -> int:
        """The source's tokens, as the decoder counts them."""
        pairs = list(zip(self._memories, shapes, strict=True))
        length = max((shape[memory.sizes.index(None)] for memory, shape in pairs if None in memory.sizes), default=1)
        if length > MOST_SOURCE_TOKENS:
            raise InputError(f"the source makes {length:,} tokens, past the limit of {MOST_SOURCE_TOKENS:,}. Split it.")
        for memory, shape in pairs:
            if shape != memory.shape(length):
                raise InputError(
                    f"the encoder gives the shape {list(shape)} for the decoder's input {memory.name!r}, which takes "
                    f"{list(memory.shape(length))}. Check that both are of one model."
                )
        return length
