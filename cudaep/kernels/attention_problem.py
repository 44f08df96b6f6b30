"""What the attention kernels are told: the constants that they are compiled with, and `Problem` in attention.cuh."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import final

import numpy as np

from cudaep.dtypes import FLOAT32, DType, c_name
from cudaep.ir.values import AttentionRules
from cudaep.kernels import sources
from cudaep.plan.sizes import Dim, multiple_of, same
from cudaep.plan.steps import FAULT, Address, Kernel, Launch, Operand

_WIDEST_WINDOW = 1 << 29  # so that a position plus a window fits 32 bits


@final
@dataclass(frozen=True, eq=False)
class Strided:
    address: Address
    strides: tuple[Dim, ...]  # in elements

    def has_aligned_rows(self, dtype: DType) -> bool:
        """Whether the last of its four axes is dense, and starts at multiples of 16 bytes."""
        starts = self.address.offset, *(stride * dtype.itemsize for stride in self.strides[:3])
        return same(self.strides[3], 1) and all(multiple_of(start, 16) for start in starts)


@final
@dataclass(frozen=True, eq=False)
class Rotary:
    cos: Address
    sin: Address
    rows: Dim
    size: int  # the features that turn: a multiple of 16
    positions: Address | None
    fault: int


@final
@dataclass(frozen=True, eq=False)
class Fresh:
    """The new tokens' keys and values, which go into the cache."""

    k: Strided
    v: Strided
    fault: int  # for a length that the cache has no room for
    gains: tuple[Address, Address] | None = None
    rotary: Rotary | None = None


@dataclass(frozen=True, eq=False)
class Problem:
    """See `ir.values.Attention`. With `fresh`, k and v are the cache, and `keys` is its capacity.

    q, k, v and out have strides for batch, head and position, and dense rows that start at multiples of
    16 bytes. The mask and the choices have strides for batch, head, query and key. They need no alignment, but a mask
    that has it is read faster.
    The rest is dense.
    """

    dtype: DType
    rules: AttentionRules
    batch: Dim
    key_heads: Dim
    group: int  # the query heads that share a key head
    queries: Dim
    keys: Dim
    head_size: int
    value_size: int
    q: Strided
    k: Strided
    v: Strided
    out: Strided
    offset: Dim = 0
    mask: Strided | None = None
    choices: Strided | None = None
    last_keys: Address | None = None
    counts: Address | None = None
    sinks: Address | None = None
    fresh: Fresh | None = None
    tf32: bool = False  # lets float32 products round
    settled: bool = False  # as attention_decode.cu has it
    wide_mask: bool = False  # it is float32, whatever the rest is

    @property
    def rotary(self) -> Rotary | None:
        return self.fresh and self.fresh.rotary

    @property
    def changes_queries(self) -> bool:
        return bool(self.fresh and (self.fresh.gains or self.fresh.rotary))

    @property
    def heads(self) -> Dim:
        """Of queries, in the whole batch."""
        return self.batch * self.key_heads * self.group

    @property
    def full_mask(self) -> bool:
        """Whether each query has a mask of its own."""
        return self.mask is not None and not same(self.mask.strides[2], 0)

    @property
    def mask_dtype(self) -> DType:
        return FLOAT32 if self.wide_mask else self.dtype

    @property
    def row_team(self) -> int:
        """The threads that norm and rotate a row, eight features each."""
        return 1 << (self.head_size // 8 - 1).bit_length()

    def _constants(self) -> dict[str, float]:
        rules, mask, rotary = self.rules, self.mask, self.rotary
        return {
            "HEAD_SIZE": self.head_size,
            "VALUE_SIZE": self.value_size,
            "ROW_TEAM": self.row_team,
            "GROUP": self.group,
            "SPLIT": self.dtype == FLOAT32 and not self.tf32,
            "SCALE": float(rules.scale),
            "SOFTCAP": float(rules.softcap),
            "LEFT": min(rules.left, _WIDEST_WINDOW),
            "RIGHT": min(rules.right, _WIDEST_WINDOW),
            "ZERO_NAN_ROWS": rules.zero_nan_rows,
            "ZERO_EMPTY_ROWS": rules.zero_empty_rows,
            "KEY_MASK": mask is not None and not self.full_mask,
            "FULL_MASK": self.full_mask,
            "DENSE_MASK": mask is not None and same(mask.strides[3], 1),
            "CHOICES": self.choices is not None,
            "FILLS_IF": rules.fills_if,
            "FILLER_BITS": int(np.float32(rules.filler).view(np.int32)),  # infinity has no literal
            "LAST_KEYS": self.last_keys is not None,
            "COUNTS": self.counts is not None,
            "SINKS": self.sinks is not None,
            "CACHED": self.fresh is not None,
            "NORM": bool(self.fresh and self.fresh.gains),
            "Q_EPSILON": float(rules.q_epsilon),
            "K_EPSILON": float(rules.k_epsilon),
            "ROTARY": rotary.size if rotary else 0,
            "INTERLEAVED": rules.interleaved,
            "POSITIONS": bool(rotary and rotary.positions),
        }

    def _arguments(self) -> list[tuple[str, Operand]]:
        """Each with its C type, in the order of `Problem` in attention.cuh."""

        def numbers(*sizes: Dim) -> list[tuple[str, Operand]]:
            return [("i64", size) for size in sizes]

        def pointers(kind: str, *addresses: Address | None) -> list[tuple[str, Operand]]:
            return [(f"{kind}*", address or 0) for address in addresses]

        def tensor(found: Strided | None, rank: int = 3, kind: str = "T") -> list[tuple[str, Operand]]:
            return pointers(kind, found and found.address) + numbers(*(found.strides if found else [0] * rank))

        fresh, rotary = self.fresh, self.rotary
        return [
            *numbers(self.batch, self.key_heads, self.queries, self.keys, self.offset),
            *(part for each in (self.q, self.k, self.v, self.out) for part in tensor(each)),
            *tensor(self.mask, 4, "Bias"),
            *tensor(self.choices, 4, "bool"),
            *pointers("i32", self.last_keys, self.counts),
            *pointers("T", self.sinks),
            *tensor(fresh and fresh.k),
            *tensor(fresh and fresh.v),
            *pointers("T", *((fresh and fresh.gains) or (None, None)), rotary and rotary.cos, rotary and rotary.sin),
            *pointers("i64", rotary and rotary.positions),
            *numbers(rotary.rows if rotary else 0),
            ("i64*", FAULT if fresh else 0),
            *numbers(fresh.fault if fresh else 0, rotary.fault if rotary else 0),
        ]

    def launch(
        self, name: str, constants: Mapping[str, int], blocks: Dim, threads: int, label: str, *more: Operand
    ) -> Launch:
        """Of the kernel in the file `name`, with its own constants, and with `more` arguments after the problem's."""
        kinds, operands = zip(*self._arguments(), strict=True)
        settings = self._constants() | dict(constants)
        kernel = _kernel(name, self.dtype, self.mask_dtype, kinds, tuple(settings), *settings.values())
        return Launch(kernel, blocks, threads, (*operands, *more), constants.get("SHARED_BYTES", 0), label=label)


@functools.lru_cache(256, typed=True)
def _kernel(
    name: str, dtype: DType, mask_dtype: DType, kinds: tuple[str, ...], constants: tuple[str, ...], *values: float
) -> Kernel:
    lines = [
        '#include "primitives.cuh"',
        f"using T = {c_name(dtype)}; using Bias = {c_name(mask_dtype)};",
        *(
            f"constexpr f32 {constant} = {float(np.float32(value))!r}f;"
            if isinstance(value, float)
            else f"constexpr int {constant} = {value:d};"
            for constant, value in zip(constants, values, strict=True)
        ),
        "#define PARAMETERS " + ", ".join(f"{kind} a{i}" for i, kind in enumerate(kinds)),
        "#define ARGUMENTS " + ", ".join(f"a{i}" for i in range(len(kinds))),
        sources.read(f"{name}.cu"),
    ]
    return Kernel(name, "\n".join(lines))


def padded_row_bytes(dtype: DType, size: int) -> int:
    """The pitch of rows in shared memory."""
    return -(-size * dtype.itemsize // 32) * 32 + 16
