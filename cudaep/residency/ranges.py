"""`load_ranges`: the loader by itself, for files that are no ONNX model."""

import itertools
import operator
import os
import threading
from collections.abc import Iterable
from contextlib import ExitStack, closing

from cudaep.cancellation import cancellable
from cudaep.device import open_device
from cudaep.errors import InputError
from cudaep.graph.files import File
from cudaep.graph.paths import absolute
from cudaep.options import Options, Progress
from cudaep.residency.boxes import Box
from cudaep.residency.progress import Reporter
from cudaep.residency.transfer import RING_BYTES, Transfer

_FORM = "a range is (path, offset, nbytes, device address), with whole numbers that are not negative"


def load_ranges(
    ranges: Iterable[tuple[str | os.PathLike[str], int, int, int]],
    *,
    device: str | None = None,
    cancel: threading.Event | None = None,
    progress: Progress | None = None,
) -> None:
    """Copy each (path, offset, nbytes, device address), in any order.

    It first waits for the device. Whether it returns or raises, nothing writes to those addresses afterwards.
    """
    options = Options.of({"device": device, "cancel": cancel, "progress": progress})
    with cancellable(cancel), ExitStack() as cleanup:
        boxes = _checked(ranges, cleanup)
        total = sum(box.nbytes for box in boxes)
        opened = open_device(options.device)
        opened.wait()  # a caching allocator hands out memory that queued work may still be using
        reporter = cleanup.enter_context(closing(Reporter(options.progress)))
        transfer = cleanup.enter_context(closing(Transfer(opened, total, RING_BYTES)))
        transfer.submit(boxes)
        transfer.finish(lambda done: reporter.report(done, total))


def _checked(ranges: Iterable[tuple[str | os.PathLike[str], int, int, int]], cleanup: ExitStack) -> list[Box]:
    files: dict[str, File] = {}
    boxes = []
    for entry in ranges:
        try:
            path, (offset, nbytes, address) = absolute(entry[0]), map(operator.index, entry[1:])
        except (TypeError, ValueError, LookupError):
            raise InputError(f"{entry!r} is not accepted: {_FORM}.") from None
        if min(offset, nbytes, address) < 0 or (nbytes and not 0 < address < 2**63) or "\0" in path:
            raise InputError(f"{entry!r} is not accepted: {_FORM}.")
        if path not in files:
            files[path] = cleanup.enter_context(closing(File(path)))
        if offset + nbytes > files[path].size:
            raise InputError(f"{entry!r} ends past the end of its file, which has {files[path].size} bytes.")
        if nbytes:
            boxes.append(Box.plain(files[path], offset, nbytes, address))
    for before, after in itertools.pairwise(sorted(boxes, key=lambda box: box.target)):
        if before.target + before.nbytes > after.target:
            raise InputError(f"two ranges would both be written at {after.target:#x}. Give each memory of its own.")
    return boxes
