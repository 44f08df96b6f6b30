"""A model as plain data. Weights are byte ranges, and are read only when someone asks."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from cudaep.dtypes import FLOATS, Array, DType, unpack


class Source(Protocol):
    """Bytes that can be read at any position, from any thread: an open file, or memory."""

    def read_into(self, target: memoryview, position: int) -> None:
        """Fill all of `target`, or raise `ModelError`."""


@dataclass(frozen=True)
class MemorySource:
    """Equal bytes compare equal, so a folded constant is one weight in every plan."""

    data: bytes = field(repr=False)

    def read_into(self, target: memoryview, position: int) -> None:
        target[:] = memoryview(self.data)[position : position + len(target)]


@dataclass(frozen=True)
class Stored:
    """A constant tensor: row-major, little-endian bytes at `offset` in `source`."""

    dtype: DType
    shape: tuple[int, ...]
    source: Source
    offset: int = 0
    name: str = field(default="", compare=False)

    @staticmethod
    def of(array: Array, name: str = "") -> "Stored":
        return Stored(array.dtype, array.shape, MemorySource(array.tobytes()), name=name)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Array:
        raw = np.empty(self.nbytes, np.uint8)
        self.source.read_into(raw.data, self.offset)
        return raw.view(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class PackedSource:
    """Of a tensor of 2, 4 or 6 bits an element. Read as a source, it has a byte for each."""

    packed: Stored
    dtype: DType

    def read_into(self, target: memoryview, position: int) -> None:
        target[:] = unpack(self.packed.read(), self.dtype, position + len(target))[position:].tobytes()


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as the model declares it.

    A dimension is a number, a name, or None where the model says nothing. `shape` is None where
    even the rank is open, and `dtype` is None where the value is no tensor or has no declared type.
    A sequence or an optional says in `holds` what is in it.
    """

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    kind: Literal["tensor", "sequence", "optional", "other"] = field(default="tensor", repr=False)
    holds: "TensorInfo | None" = field(default=None, repr=False)


@dataclass(frozen=True)
class Node:
    """One operator. An absent optional input or output is the empty string.

    Attributes are Python values: int, float, str, `Stored`, `Subgraph`, or tuples of them. A kind that
    cudaep does not read (a type, a sparse tensor) stays a protobuf message.
    """

    name: str  # never empty: an unnamed node takes the name of its first output
    op: str
    domain: str  # "" for the default domain, however the model spells it
    opset: int  # the version that the model imports for `domain`
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    within: "Node | None" = None  # the model's node, if this one only helps to define that

    @property
    def subgraphs(self) -> list["Subgraph"]:
        return [value for value in self.attributes.values() if isinstance(value, Subgraph)]

    @property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs read from outside."""
        captured = (name for graph in self.subgraphs for name in graph.captured.values())
        return [name for name in (*self.inputs, *captured) if name]

    @property
    def scope(self) -> str:
        """Unlike its name, this is no other node's."""
        return next(filter(None, self.outputs))

    def __str__(self) -> str:
        if self.within:
            return str(self.within)
        return f"node {self.name!r} ({self.domain + '.' if self.domain else ''}{self.op})"


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Nodes are as in `Model`, but its constants are `Constant` nodes, each with a `value`."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    nodes: tuple[Node, ...]
    captured: Mapping[str, str]  # what it reads from enclosing graphs: the name here, and the name there
    opset: int
    serialised: bytes = field(default=b"", repr=False)  # kept where ONNX's definition of the operator needs it


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Those of their subgraphs too."""
    for node in nodes:
        yield node
        for graph in node.subgraphs:
            yield from all_nodes(graph.nodes)


@dataclass(frozen=True)
class Model:
    """Nodes are in a valid order, and each is needed by an output. `Constant` nodes are in `constants`."""

    inputs: tuple[TensorInfo, ...]  # without those that have an initializer
    outputs: tuple[TensorInfo, ...]
    constants: Mapping[str, Stored]
    nodes: tuple[Node, ...]
    optional_inputs: tuple[TensorInfo, ...] = ()  # those that have an initializer

    @property
    def is_decoder(self) -> bool:
        """Whether it takes and gives a cache of keys and values."""
        pasts = sum(info.dtype in FLOATS and len(info.shape or ()) >= 4 for info in self.inputs)
        presents = sum(info.shape is None or len(info.shape) >= 4 for info in self.outputs)
        return pasts >= 2 and presents >= 2

    @property
    def stored(self) -> list[Stored]:
        """The constants, with those of subgraphs."""
        inner = (node for node in all_nodes(self.nodes) if (node.domain, node.op) == ("", "Constant"))
        return [*self.constants.values(), *(node.attributes["value"] for node in inner)]
