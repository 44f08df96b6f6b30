from typing import Protocol

from cudaep.device.interface import Device, Event
from cudaep.dtypes import DType

DEFAULT_STREAM: int

class _Block(Protocol):
    """Device memory that lives as long as this does. `readers` has the streams that may be using it."""

    address: int
    readers: set[int]

class Exportable:
    _device: Device
    _block: _Block
    def __init__(
        self, device: Device, block: _Block, shape: tuple[int, ...], dtype: DType, ready: Event | None = None
    ) -> None: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType: ...
    def _share_with(self, stream: int) -> None:
        """That stream's next work follows any write that is still queued."""

    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object: ...
