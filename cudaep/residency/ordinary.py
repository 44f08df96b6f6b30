"""Loading with nothing that a machine could refuse: no threads, no pinned memory and no kernel."""

from collections.abc import Callable, Iterable
from contextlib import closing

import numpy as np

from cudaep.cancellation import checkpoint
from cudaep.device.interface import Device
from cudaep.plan.weights import Weight
from cudaep.residency.boxes import boxes_of
from cudaep.residency.reads import read_into
from cudaep.residency.slots import fillings

STEP_BYTES = 2 << 20  # between checkpoints


def load_ordinarily(device: Device, addresses: Iterable[tuple[Weight, int]], report: Callable[[int], None]) -> None:
    """Lays out one weight at a time in host memory, and copies it."""
    slot, done = np.empty(STEP_BYTES, np.uint8), 0
    with closing(device.stream()) as stream:
        for weight, address in addresses:
            image = np.zeros(weight.nbytes, np.uint8)
            for filling in fillings(boxes_of(weight, 0), STEP_BYTES):
                checkpoint()
                read_into(filling.reads, slot.data)
                for place, box in filling.boxes:
                    kind, size = f"u{box.itemsize}", box.itemsize
                    raw = np.ndarray(box.shape, kind, slot, place, [size * each for each in box.source_strides])
                    np.ndarray(box.shape, kind, image, box.target, [size * each for each in box.strides])[...] = raw
                    done += box.nbytes
                report(done)
            for start in range(0, weight.nbytes, STEP_BYTES):
                checkpoint()
                try:
                    stream.upload(address + start, image.ctypes.data + start, min(STEP_BYTES, weight.nbytes - start))
                finally:
                    stream.wait()
