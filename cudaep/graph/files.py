"""A model's file, held open, that notices when it is no longer what was opened."""

import contextlib
import os
import stat
import time
import weakref

from cudaep.errors import ModelError

# Two writes within one tick of a file system's clock get the same timestamp. A tick is at most 10 ms
# where timestamps have fractions of a second, and up to 2 s where they do not.
_SECOND_NS = 10**9
_FINE_TICK_NS = 12 * 10**6
_COARSE_TICK_NS = 2 * _SECOND_NS + _FINE_TICK_NS


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _standing(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def _outwait_tick(status: os.stat_result) -> bool:
    """Returns whether every later write will move the timestamps. A short tick is waited out, a long one is not."""
    age = time.time_ns() - status.st_ctime_ns
    if status.st_ctime_ns % _SECOND_NS == 0:
        return abs(age) > _COARSE_TICK_NS
    if age < _FINE_TICK_NS:
        time.sleep((_FINE_TICK_NS - max(age, 0)) / _SECOND_NS)
    return True


class File:
    """A `Source` over a regular file. `path` is absolute, with its links as the user gave them.

    Files are equal if they hold the same bytes for certain, so that sessions can share what they read.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            # Opening a pipe would block, and opening a device can have effects of its own.
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise ModelError(f"{path} is not a regular file.")
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            raise ModelError(f"{path} does not exist. Check the path, and that every file was downloaded.") from None
        except OSError as error:
            raise ModelError(f"{path} cannot be opened: {error.strerror}.") from error
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False
        self._opened = os.fstat(self._descriptor)
        self.stamp = _stamp(self._opened)
        self.stamp_tells = _outwait_tick(self._opened)
        self.size = self._opened.st_size
        self._identity = self.stamp if self.stamp_tells else object()
        self._hash = hash(self._identity)
        self.ranges_read: set[tuple[int, int]] = set()  # by `read_into`: each one's position and bytes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self._identity == other._identity

    def __hash__(self) -> int:
        return self._hash

    def changed(self) -> bool:
        """Whether the path may now lead to other bytes than those that were opened."""
        try:
            return not self.stamp_tells or _stamp(os.stat(self.path)) != self.stamp
        except OSError:
            return True

    def refuse_if_replaced(self) -> None:
        """The open bytes would still be right, but are no longer the model that the path names."""
        with contextlib.suppress(OSError):
            if not os.path.samestat(os.stat(self.path), self._opened):
                raise ModelError(f"{self.path} was replaced after the model was opened. Open the model again.")

    def descriptor(self) -> int:
        """For reading without `read_into`, until the file is closed. Call `verify` afterwards."""
        if not self._close.alive:
            raise ModelError(f"{self.path} cannot be read, because its model was closed.")
        return self._descriptor

    def verify(self) -> None:
        """Raise unless all that has been read so far is what was opened."""
        self.read_into(memoryview(bytearray()), 0)

    def read_into(self, target: memoryview, position: int) -> None:
        descriptor = self.descriptor()
        self.ranges_read.add((position, len(target)))
        try:
            while len(target) and (count := os.preadv(descriptor, [target], position)):
                target, position = target[count:], position + count
            intact = not len(target) and self._holds_what_was_opened()
        except OSError as error:
            raise ModelError(f"{self.path} cannot be read: {error.strerror}.") from error
        if not intact:
            raise ModelError(f"{self.path} was changed or truncated after the model was opened. Open the model again.")

    def _holds_what_was_opened(self) -> bool:
        now = os.fstat(self._descriptor)
        if _stamp(now) == self.stamp:
            return True
        # Links, removal, renaming and a new mode or owner move a file's ctime, and leave the open bytes alone.
        return _stamp(now)[:-1] == self.stamp[:-1] and (_standing(now) != _standing(self._opened) or self._moved())

    def _moved(self) -> bool:
        try:
            return not os.path.samestat(os.stat(self.path), self._opened)
        except FileNotFoundError:
            return True

    def close(self) -> None:
        self._close()
