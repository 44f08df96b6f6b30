"""Places scratch buffers by lifetime, for all sizes at once."""

from collections import defaultdict
from collections.abc import Container, Sequence

from cudaep.plan.sizes import Dim, hint, maximum, round_up, same
from cudaep.plan.steps import Scratch, Step, buffers_of

ALIGNMENT = 256


def place(steps: Sequence[Step], elsewhere: Container[Scratch]) -> tuple[dict[Scratch, Dim], Dim]:
    """Each buffer's offset, and the bytes that all need.

    Buffers that are never live together share a slot, which is as large as its largest. The sizes at hand
    only choose among slots that are free, so the result holds for every shape and records no guard.
    """
    used = [[b for b in buffers_of(step) if isinstance(b, Scratch) and b not in elsewhere] for step in steps]
    last = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    slots: list[list[Dim]] = []  # the distinct sizes in each
    slot_of: dict[Scratch, int] = {}
    free: list[int] = []
    ending: dict[int, list[int]] = defaultdict(list)

    def misfit(slot: int, nbytes: Dim) -> tuple[bool, int]:
        return not any(same(size, nbytes) for size in slots[slot]), abs(max(map(hint, slots[slot])) - hint(nbytes))

    for index, buffers in enumerate(used):
        for buffer in buffers:
            if buffer in slot_of:
                continue
            if not free:
                free.append(len(slots))
                slots.append([buffer.nbytes])
            slot = slot_of[buffer] = min(free, key=lambda slot: misfit(slot, buffer.nbytes))
            if misfit(slot, buffer.nbytes)[0]:
                slots[slot].append(buffer.nbytes)
            free.remove(slot)
            ending[last[buffer]].append(slot)
        free += ending.pop(index, [])

    starts: list[Dim] = [0]
    for sizes in slots:
        largest = sizes[0]
        for size in sizes[1:]:
            largest = maximum(largest, size)
        starts.append(starts[-1] + round_up(largest, ALIGNMENT))
    return {buffer: starts[slot] for buffer, slot in slot_of.items()}, starts[-1]
