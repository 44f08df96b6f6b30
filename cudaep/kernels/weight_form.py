"""What our own products know of a weight."""

from dataclasses import dataclass

from cudaep.dtypes import DType
from cudaep.kernels.packing import TILE_COLUMNS

SMALL_WEIGHT = 1 << 22  # elements: such a product waits on latency, even for a few hundred tokens


@dataclass(frozen=True)
class Form:
    """All of a weight that decides its tiles. Its features are those of `parts` matrices, whose sums meet."""

    dtype: DType
    features: int
    depth: int
    bits: int
    block: int
    zero_bits: int
    parts: int
    often_packed: bool
    whole_sums: bool

    @property
    def small(self) -> bool:
        return self.features * self.depth < SMALL_WEIGHT

    @property
    def large(self) -> bool:
        return self.features * self.depth >= 4 * SMALL_WEIGHT

    @property
    def quantized(self) -> bool:
        return self.bits < 8 * self.dtype.itemsize

    @property
    def step_depth(self) -> int:
        """As weights.cuh has it."""
        return 512 // self.bits if self.quantized else TILE_COLUMNS

    @property
    def steps(self) -> int:
        return -(-self.depth // self.step_depth)
