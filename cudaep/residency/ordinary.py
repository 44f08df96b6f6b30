"""Loading with nothing that a machine could refuse: no threads, no pinned memory and no kernel but to pack."""

from collections.abc import Callable, Iterable
from contextlib import closing

import numpy as np

from cudaep.cancellation import checkpoint
from cudaep.device.interface import Device
from cudaep.residency.reads import read_into
from cudaep.residency.slots import fillings
from cudaep.residency.staging import Batch
from cudaep.residency.transfer import run_calls

STEP_BYTES = 2 << 20  # between checkpoints


def load_ordinarily(device: Device, batches: Iterable[Batch], report: Callable[[int], None]) -> None:
    """Lays out one batch at a time in host memory, and copies it."""
    slot, done = np.empty(STEP_BYTES, np.uint8), 0
    with closing(device.stream()) as stream:
        for batch in batches:
            image = np.zeros(batch.nbytes, np.uint8)
            for filling in fillings(batch.boxes, STEP_BYTES):
                checkpoint()
                read_into(filling.reads, slot.data)
                for place, box in filling.boxes:
                    kind, size, at = f"u{box.itemsize}", box.itemsize, box.target - batch.address
                    raw = np.ndarray(box.shape, kind, slot, place, [size * each for each in box.source_strides])
                    np.ndarray(box.shape, kind, image, at, [size * each for each in box.strides])[...] = raw
                    done += box.nbytes
                report(done)
            for start in range(0, batch.nbytes, STEP_BYTES):
                checkpoint()
                try:
                    nbytes = min(STEP_BYTES, batch.nbytes - start)
                    stream.upload(batch.address + start, image.ctypes.data + start, nbytes)
                finally:
                    stream.wait()
            try:
                run_calls(device, stream, batch.packs)
            finally:
                stream.wait()
