"""Packed matrices: where their planes lie, and the kernels that pack and unpack them. packed.cuh has the format."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from cudaep.dtypes import DType, c_name
from cudaep.kernels import sources
from cudaep.kernels.expression import Load
from cudaep.kernels.expression import parts as parts_of
from cudaep.kernels.generator import Generated, generate
from cudaep.kernels.spelling import Parameters
from cudaep.plan.sizes import Dim
from cudaep.plan.steps import Address, Kernel, Launch, Operand
from cudaep.plan.weights import Weight

TILE_ROWS, TILE_COLUMNS, TILE_BYTES = 16, 64, 1536
HEADER_BYTES, ESCAPE_BYTES = 8, 4
MOST_ESCAPES = 1 << 25
_WARPS, _WARP_TILES = 8, 2
_MOST_TABLE_PARTS = 12  # each takes three of a kernel's arguments


@dataclass(frozen=True)
class Planes:
    """The tiles, along the columns first; a header for each, in the same order; and the pool of escapes.

    The columns are a multiple of a tile's. The last tiles' spare rows hold anything.
    """

    rows: int
    columns: int
    escapes: int  # the pool's room

    @property
    def tiles(self) -> int:
        return -(-self.rows // TILE_ROWS) * (self.columns // TILE_COLUMNS)

    @property
    def headers_at(self) -> int:
        return self.tiles * TILE_BYTES

    @property
    def pool_at(self) -> int:
        return self.headers_at + self.tiles * HEADER_BYTES

    @property
    def nbytes(self) -> int:
        return -(-(self.pool_at + self.escapes * ESCAPE_BYTES) // 16) * 16


@dataclass(frozen=True)
class Packed(Weight):
    """A matrix whose bytes are its `planes`. The pieces make up the dense matrix, and steps read it whole.

    No step depends on the pool's room, so one with another can stand in for it.
    """

    dtype: DType
    planes: Planes

    __hash__ = Weight.__hash__

    @staticmethod
    def of(dense: Weight, dtype: DType, planes: Planes) -> "Packed":
        return Packed(planes.nbytes, dense.pieces, dtype, planes)

    @property
    def dense_bytes(self) -> int:
        return self.planes.rows * self.planes.columns * self.dtype.itemsize

    @property
    def dense(self) -> Weight:
        return Weight(self.dense_bytes, self.pieces)

    def addresses(self, looked_up: bool = False) -> tuple[Address, Address, Address]:
        """Of the tiles, the headers and the pool."""
        tiles, headers, pool = (Address(self, at, looked_up) for at in (0, self.planes.headers_at, self.planes.pool_at))
        return tiles, headers, pool


@functools.cache
def _kernel(name: str, dtype: DType) -> Kernel:
    head = f'#include "primitives.cuh"\nusing T = {c_name(dtype)};\n'
    constants = f"constexpr int THREADS = {32 * _WARPS}, WARP_TILES = {_WARP_TILES};\n"
    return Kernel(name, head + constants + sources.read(f"{name}.cu"))


@functools.cache
def pack(dtype: DType) -> Launch:
    """For the loader: its blocks and arguments are the registers 0, 1, 2... that `pack_values` fills."""
    return Launch(_kernel("pack", dtype), 0, 32 * _WARPS, tuple(range(1, 10)), overlaps=False, label="pack a weight")


def pack_values(planes: Planes, target: int, rows: range, columns: range, source: int, claimed: int) -> tuple[int, ...]:
    """For a rectangle that begins at a tile's corner, and lies dense at `source`.

    The 32-bit word at `claimed` counts the pool's escapes, with room or without. A `target` of 0 only counts them.
    """
    across = planes.columns // TILE_COLUMNS
    first = rows.start // TILE_ROWS * across + columns.start // TILE_COLUMNS
    tiles = target and target + first * TILE_BYTES
    headers, pool = target + planes.headers_at + first * HEADER_BYTES, target + planes.pool_at
    blocks = -(-Planes(len(rows), len(columns), 0).tiles // _WARPS)
    return blocks, tiles, headers, pool, claimed, planes.escapes, across, source, len(rows), len(columns)


def unpack(weight: Packed, target: Address, needed: Dim) -> Launch:
    """It runs for the sizes where `needed` is 1."""
    planes = weight.planes
    blocks = -(-planes.tiles // (_WARPS * _WARP_TILES))
    arguments = target, *weight.addresses(), planes.rows, planes.columns
    return Launch(_kernel("unpack", weight.dtype), needed * blocks, 32 * _WARPS, arguments, label="unpack a weight")


class _TableParameters(Parameters):
    def __init__(self, tables: Mapping[Weight, Sequence[Packed]]) -> None:
        super().__init__("a")
        self._tables = tables

    def name(self, identity: object, kind: str, operand: Operand) -> str:
        if not (isinstance(operand, Address) and isinstance(operand.buffer, Weight) and operand.buffer in self._tables):
            return super().name(identity, kind, operand)
        parts, names = self._tables[operand.buffer], []
        for part in parts:
            for plane, address in zip(("u8", "TileHeader", "u32"), part.addresses(looked_up=True), strict=True):
                names.append(super().name((part, plane), f"const {plane}*", address))
        dtype, planes = parts[0].dtype, parts[0].planes
        first = self.size(operand.offset // dtype.itemsize, "i64")
        element = kind.removeprefix("const ").removesuffix("*")
        table = f"PackedTable<{c_name(dtype)}, {element}, {len(parts)}, {planes.rows}, {planes.columns}>"
        return f"({table}{{{{{', '.join(names)}}}, {first}}})"


def looking_up(step: Launch, tables: Mapping[Weight, Sequence[Packed]]) -> Launch | None:
    """A generated kernel again, with nothing changed but that it decodes what it looks up in these tables.

    None if the step is no such kernel, or reads a table in another way.
    """
    if not isinstance(step.job, Generated):
        return None
    for load in parts_of(step.job.root):
        if isinstance(load, Load) and isinstance(load.buffer, Weight) and (parts := tables.get(load.buffer)):
            shapes = {(part.planes.columns, part.planes.rows) for part in parts[:-1]}
            even = shapes <= {(parts[-1].planes.columns, parts[0].planes.rows)}
            even = even and parts[-1].planes.rows <= parts[0].planes.rows and len(parts) <= _MOST_TABLE_PARTS
            if not (even and load.address.looked_up and load.dtype == parts[0].dtype):
                return None
    new = generate(step.job, step.label, _TableParameters(tables))
    kernel = Kernel(new.kernel.name, sources.read("unpack_rows.cu") + new.kernel.source)
    return replace(step, kernel=kernel, arguments=new.arguments, job=None)
