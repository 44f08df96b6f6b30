from collections.abc import Sequence

from cudaep.dtypes import DType

class Borrowed:
    @property
    def address(self) -> int: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...] | None:
        """In elements, or None for a dense row-major array."""

    @property
    def dtype(self) -> DType: ...
    @property
    def nbytes(self) -> int:
        """Of a dense copy."""

    @property
    def device(self) -> tuple[int, int]: ...
    @property
    def read_only(self) -> bool: ...
    @property
    def producer_stream(self) -> int | None:
        """The stream to wait for, 0 being the default one, or None if there is nothing to wait for."""

def borrow(array: object, stream_handle: int) -> Borrowed: ...
def capsule(
    owner: object, address: int, shape: Sequence[int], dtype: DType, device: tuple[int, int], versioned: bool
) -> object: ...
def view(owner: object, address: int, shape: Sequence[int], dtype: DType, device: tuple[int, int]) -> Borrowed: ...
