from collections.abc import Callable
from typing import Any

from cudaep.device.interface import Event
from cudaep.dtypes import Array

def way_of(address: int, nbytes: int) -> int: ...

class Collector:
    def __init__(
        self,
        roles: list[str],
        outputs: dict[str, int],
        device: tuple[int, int],
        stream_handle: int,
        elsewhere: Callable[[int, Any], Array],
    ) -> None:
        """`roles` names each array in errors. `elsewhere` converts or refuses whatever is not on the device."""

    def collect(self, inputs: list[Any], out: dict[str, Any] | None) -> Arguments:
        """Raises `KeyError` for a name in `out` that is no output."""

class Arguments:
    """A call's arrays, numbered as in `Shaped.arrays`."""

    @property
    def given(self) -> list[Any]: ...
    @property
    def arrays(self) -> list[Any]:
        """Each is a NumPy array, a `Borrowed`, or None for an output that `out` does not name."""

    @property
    def feeds(self) -> list[Any]:
        """Those of `arrays` that are inputs."""

    @property
    def streams(self) -> set[int]:
        """Those to wait for."""

    @property
    def on_device(self) -> bool: ...
    def note_pending(self, done: Event) -> None:
        """Whoever takes a `DeviceArray` among the outputs next must wait. Other arrays are ordered by their owners."""

    def note_finished(self, stream_handle: int) -> None:
        """So that the memory of each `DeviceArray` can be reused without waiting for that stream."""

    def ways(self) -> list[int]:
        """Twins are in place."""

    def twins(self) -> dict[int, int]:
        """Each input that is dense, aligned, and exactly the memory of one output and no other array: that output."""

    def shared_targets(self) -> list[tuple[int, int, int]]:
        """The outputs whose span of addresses meets that of an array other than a twin, as its ends and their index."""
