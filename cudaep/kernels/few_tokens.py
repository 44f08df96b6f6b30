"""How few_tokens.cu divides its work."""

from dataclasses import dataclass
from typing import ClassVar

from cudaep.kernels.product_kernel import ProductKernel, tile_count
from cudaep.kernels.weight_form import Form
from cudaep.plan.sizes import Dim
from cudaep.plan.traits import Traits


@dataclass(frozen=True)
class FewTokens(ProductKernel):
    """The constants of few_tokens.cu."""

    source: ClassVar[str] = "few_tokens"
    features: ClassVar[int] = 16
    tokens: ClassVar[int] = 8
    splits: ClassVar[int] = 1
    most_tokens: int
    warps: int
    ahead: int
    resident_blocks: int

    def blocks(self, w: Form, tokens: Dim, traits: Traits) -> Dim:
        return tile_count(w, tokens, self.features, self.tokens)


def few_tokens(w: Form, traits: Traits, most_tokens: int) -> FewTokens:
    """No warp is without a step, but four is the least that can finish a tile."""
    turns = -(-w.features // w.parts // (FewTokens.features * traits.multiprocessors))  # of each multiprocessor
    # Where blocks share a multiprocessor, smaller ones overlap better, and find room beside the previous kernel's.
    if w.quantized:
        each = max(-(-w.steps // (32 if turns == 1 else 8)), 2 if turns > 8 else 1)
    else:
        each = max(-(-w.steps // 16), 4 if turns > 1 and w.bits == 16 else 1)
    warps = max(-(-w.steps // each), 4)
    # Short blocks hide their latency behind each other, and long ones behind their own loads.
    if w.quantized:
        ahead, resident_warps = (2, 24) if each * w.parts <= 4 else (4, 16)
    else:
        ahead, resident_warps = (2, 32) if w.bits * w.parts == 16 and warps > 8 else (64 // w.bits, 16)
    return FewTokens(most_tokens, warps, max(ahead // w.parts, 1), max(resident_warps // warps, 1))
