"""The keys and values of each slot's sequence, and which of them a new prompt can keep."""

from collections.abc import Sequence

import numpy as np

from cudaep.memory.pages import PagedBuffers


def _common(prompt: list[int], held: list[int]) -> int:
    """A prompt's last token is always computed, since its logits are not kept."""
    most = min(len(prompt) - 1, len(held))
    differing = np.flatnonzero(np.array(prompt[:most]) != np.array(held[:most]))
    return int(differing[0]) if differing.size else most


class Cache:
    """`held[slot]` are the tokens whose rows are known to be right. Later rows may hold anything.

    Without `reuses`, rows depend on more than the tokens, as on an encoder's source, and serve no other sequence.
    """

    def __init__(self, pages: PagedBuffers, slots: int, token_bytes: int, reuses: bool = True) -> None:
        self._pages, self._token_bytes, self._reuses = pages, token_bytes, reuses
        self.held: list[list[int]] = [[] for _ in range(slots)]
        self._writable = [0] * slots  # the end of each slot's own pages, or 0 if they are to be checked

    def used_bytes(self) -> int:
        return max(sum(map(len, self.held)) * self._token_bytes - self._pages.shared_bytes(), 0)

    def clear(self) -> None:
        for slot in range(len(self.held)):
            self._keep(slot, 0, 0)

    def arrange(self, prompts: Sequence[list[int]]) -> list[int]:
        """Gives each prompt one of the first slots, holding its longest cached prefix. All else is let go."""
        filled = [slot for slot, held in enumerate(self.held) if held]
        matches = [self._longest(prompt, filled) for prompt in prompts]
        # A slot that is needed keeps one of its heirs, so the others are copied only into slots that nobody needs.
        slots: dict[int, int] = {}
        for index, (count, source) in enumerate(matches):
            if count and source < len(prompts) and source not in slots.values():
                slots[index] = source
        sources = {source for count, source in matches if count}
        vacant = iter([slot for slot in range(len(prompts)) if slot not in sources])
        for slot in range(len(prompts), len(self.held)):
            if slot not in sources:
                self._keep(slot, 0, 0)
        for index, (count, source) in enumerate(matches):
            if index not in slots:
                slots[index] = next(vacant)
                self._keep(slots[index], 0, len(prompts[index]))
                self._inherit(slots[index], source, prompts[index][:count])
        for index, (count, _) in enumerate(matches):
            self._keep(slots[index], count, len(prompts[index]))
        for slot in sources - set(slots.values()):
            self._keep(slot, 0, 0)
        return [slots[index] for index in range(len(prompts))]

    def borrow(self, slot: int, prompt: list[int], others: Sequence[int]) -> None:
        """Take a longer prefix from one of the other slots, if they have one."""
        count, source = self._longest(prompt, others)
        if count > len(self.held[slot]):
            self._inherit(slot, source, prompt[:count])

    def make_room(self, slot: int, start: int, stop: int) -> None:
        """Let a step write these rows. Until the next `arrange`, a slot's rows are written in rising order."""
        size = self._token_bytes
        if stop * size > self._writable[slot]:
            self._writable[slot] = self._pages.make_writable(slot, start * size, stop * size)

    def _longest(self, prompt: list[int], slots: Sequence[int]) -> tuple[int, int]:
        matches = ((_common(prompt, self.held[slot]), slot) for slot in slots if self._reuses)
        return max(matches, key=lambda pair: pair[0], default=(0, 0))

    def _inherit(self, slot: int, source: int, tokens: list[int]) -> None:
        self.held[slot] = []
        if tokens:
            self._pages.share(slot, source, len(tokens) * self._token_bytes)
        self.held[slot] = tokens

    def _keep(self, slot: int, count: int, room: int) -> None:
        """Keep `count` tokens, and those pages that `room` tokens would need anyway."""
        del self.held[slot][count:]
        self._writable[slot] = 0
        self._pages.trim(slot, room * self._token_bytes)
