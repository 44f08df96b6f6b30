"""What the kernels for products with a weight have in common, as their launches see them."""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from cudaep.kernels.weight_form import Form
from cudaep.plan.sizes import Dim, ceil_div
from cudaep.plan.steps import Address, Operand, TensorMap
from cudaep.plan.traits import Traits

Inputs: TypeAlias = tuple[tuple[TensorMap, ...], tuple[Operand, ...]]


@dataclass(frozen=True, eq=False)
class Reading:
    """What one launch multiplies."""

    w: Form
    codes: Address
    packed: bool
    x: Address
    x_stride: Dim
    tokens: Dim
    tf32: bool
    arrivals: Address | None
    chosen: Dim  # 0 for the sizes that skip it


def tile_count(w: Form, tokens: Dim, tile_features: int, tile_tokens: int) -> Dim:
    return -(-w.features // w.parts // tile_features) * ceil_div(tokens, tile_tokens)


class ProductKernel:
    """A subclass is a frozen dataclass, whose fields are the constants of its source."""

    source: ClassVar[str]
    decodes: ClassVar[bool] = True  # whether it can read a packed weight
    cluster: int = 1  # blocks

    @property
    def overlaps(self) -> bool:
        return True

    def shared_bytes(self, w: Form, traits: Traits) -> int:
        return 0

    def blocks(self, w: Form, tokens: Dim, traits: Traits) -> Dim:
        raise NotImplementedError

    def inputs(self, of: Reading, traits: Traits) -> Inputs:
        """Its maps, and its arguments between the number of tokens and the weight's other planes."""
        return (), (of.x, of.x_stride, of.codes)
