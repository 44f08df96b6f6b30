"""What a decoder's inputs and outputs are for, read from its graph."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from cudaep import dtypes
from cudaep.dtypes import DType
from cudaep.errors import UnsupportedError
from cudaep.generation.parts import Parts
from cudaep.graph.model import Model, Node, TensorInfo
from cudaep.plan.sizes import Dim, Shape
from cudaep.runtime.feeds import shared_name

RAGGED = "GroupQueryAttention"  # it takes each sequence's length as data
SAME_NUMBERS = frozenset({"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze"})
# By operator and input of tokens or positions: the input that has a row for each. Positions can be implied by lengths.
_TABLES = {("Gather", 1): 0, ("GatherBlockQuantized", 1): 0, ("RotaryEmbedding", 1): 2, ("RotaryEmbedding", 3): 1}
_ROTARY_TABLE = 7
IS_LONG = "whether the sequence is long"  # an input that the generator adds


class Feed(Enum):
    TOKENS = auto()
    MASK = auto()
    POSITIONS = auto()
    LAST_POSITION = auto()
    TOTAL_LENGTH = auto()
    KEPT_LOGITS = auto()
    SOURCE_MASK = auto()
    IS_LONG = auto()


_RAGGED_FEEDS = {5: Feed.LAST_POSITION, 6: Feed.TOTAL_LENGTH}


@dataclass(frozen=True)
class Past:
    """One tensor of the cache, and the output that is it with the new tokens added."""

    name: str
    present: int
    dtype: DType
    sizes: tuple[int | str, ...]  # for one token of one sequence, with a name where the model gives no number
    batch_axis: int
    token_axis: int


@dataclass(frozen=True)
class Memory:
    """A tensor that comes from the encoder, and is the same for all of a sequence's steps."""

    name: str
    dtype: DType
    sizes: tuple[int | None, ...]  # for one sequence, with None for the source's length

    def shape(self, length: Dim) -> Shape:
        return tuple(length if size is None else size for size in self.sizes)

    def nbytes(self, length: int) -> int:
        return math.prod(length if size is None else size for size in self.sizes) * self.dtype.itemsize


@dataclass(frozen=True)
class Decoder:
    feeds: tuple[tuple[TensorInfo, Feed], ...]
    pasts: tuple[Past, ...]
    memories: tuple[Memory, ...]
    logits: int
    stepwise: bool  # a prompt goes in one token at a time
    single: bool  # it was exported for a batch of one
    ragged: bool  # so a step has one shape for all lengths, and can serve a whole batch
    embedded_tokens: int | None
    positions: int | None


def _refusal(problem: str) -> UnsupportedError:
    return UnsupportedError(
        f"{problem}. Generator takes a decoder from token ids and past keys and values to logits, as Optimum's "
        "tasks that end in -with-past or the onnxruntime-genai builder export it. An encoder-decoder needs its "
        "encoder_model.onnx beside it, or given as encoder. Run other models with Session."
    )


class Wiring:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = {info.name: index for index, info in enumerate(model.outputs)}
        self._readers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
        for node in model.nodes:
            for index, name in enumerate(node.inputs):
                self._readers[name].append((node, index))

    def readers(self, name: str, through: frozenset[str] = SAME_NUMBERS) -> Iterator[tuple[Node, int]]:
        for node, index in self._readers[name]:
            if node.op in through and index == 0:
                yield from self.readers(node.outputs[0], through)
            elif node.op != "Shape":
                yield node, index

    def measured(self, name: str) -> bool:
        """Whether its shape goes anywhere but into attention's total length. If so, padding it changes the answer."""
        for node, _ in self._readers[name]:
            if node.op in ("Shape", "Size"):
                uses = self.readers(node.outputs[0], SAME_NUMBERS | {"Gather", "Slice"})
                if any(user.op != RAGGED or _RAGGED_FEEDS.get(at) is not Feed.TOTAL_LENGTH for user, at in uses):
                    return True
            elif node.op in SAME_NUMBERS and self.measured(node.outputs[0]):
                return True
        return False

    def output(self, name: str) -> int | None:
        copies = (self.output(node.outputs[0]) for node, _ in self._readers[name] if node.op == "Identity")
        return next((index for index in (self._outputs.get(name), *copies) if index is not None), None)

    def rows(self, node: Node, index: int) -> Iterator[int]:
        if index < len(node.inputs) and (table := self.model.constants.get(node.inputs[index])) and table.shape:
            yield table.shape[0]

    def table_rows(self, name: str) -> Iterator[int]:
        for node, index in self.readers(name):
            if (node.op, index) in _TABLES and not node.attributes.get("axis", node.attributes.get("gather_axis")):
                yield from self.rows(node, _TABLES[node.op, index])


def may_be_past(info: TensorInfo, node: Node, index: int) -> bool:
    """Of an input that this node reads."""
    grows = "Attention" in node.op or (node.op, index) == ("Concat", 0)
    return grows and info.dtype in dtypes.FLOATS and len(info.shape or ()) >= 3


def presents_of(node: Node) -> tuple[str, ...]:
    """Its results that may be a past with new tokens."""
    return node.outputs if node.op == "Concat" else node.outputs[1:] if "Attention" in node.op else ()


def _pasts(wiring: Wiring) -> Iterator[tuple[Past, Node]]:
    """A node's inputs of the model pair off, in order, with its outputs of the model."""
    joined: dict[int, tuple[Node, list[tuple[int, TensorInfo]]]] = {}
    for info in wiring.model.inputs:
        for node, index in wiring.readers(info.name, frozenset({"Identity"})):
            if may_be_past(info, node, index):
                joined.setdefault(id(node), (node, []))[1].append((index, info))
    for node, inputs in joined.values():
        presents = [output for name in presents_of(node) if name and (output := wiring.output(name)) is not None]
        for (_, info), present in zip(sorted(inputs, key=lambda pair: pair[0]), presents, strict=False):
            assert info.dtype is not None and info.shape is not None
            rank = len(info.shape)
            token_axis = node.attributes.get("axis", -2) % rank
            batch_axis = int(token_axis == 0 or (rank == 5 and info.shape[0] == 2))  # keys and values may be stacked
            declared = [1 if axis in (batch_axis, token_axis) else size for axis, size in enumerate(info.shape)]
            sizes = tuple(
                size if isinstance(size, int) else shared_name(size) or f"{info.name}.shape[{axis}]"
                for axis, size in enumerate(declared)
            )
            if isinstance(fixed := info.shape[token_axis], int) and node.op != RAGGED:
                raise _refusal(f"input {info.name!r} holds exactly {fixed} tokens, so the cache cannot grow")
            if node.op == "Concat" and str in map(type, sizes):
                raise _refusal(f"input {info.name!r} does not declare its heads and their size")
            yield Past(info.name, present, info.dtype, sizes, batch_axis, token_axis), node


def _memory(info: TensorInfo) -> Memory:
    assert info.dtype is not None and info.shape is not None
    sizes = (1, *(size if isinstance(size, int) else None for size in info.shape[1:]))
    if sizes.count(None) > 1:
        raise _refusal(f"input {info.name!r} does not declare its heads and their size")
    return Memory(info.name, info.dtype, sizes)


def _feed(wiring: Wiring, info: TensorInfo) -> Feed:
    if info.name == IS_LONG:
        return Feed.IS_LONG
    for node, index in wiring.readers(info.name):
        if node.op == RAGGED and index in _RAGGED_FEEDS:
            return _RAGGED_FEEDS[index]
    rank = 2 if info.shape is None else len(info.shape)
    if "mask" in info.name.lower() and rank == 2:
        return Feed.SOURCE_MASK if "encoder" in info.name else Feed.MASK
    if info.dtype in dtypes.SIGNED and "logits_to_keep" in info.name and rank < 2:
        return Feed.KEPT_LOGITS
    if info.dtype in dtypes.SIGNED and "position" in info.name.lower() and rank in (1, 2):
        return Feed.POSITIONS
    if info.dtype in dtypes.SIGNED and rank == 2:
        return Feed.TOKENS
    raise _refusal(f"input {info.name!r} is not token ids, a mask or positions, and no output adds rows to it")


def find_decoder(parts: Parts) -> Decoder:
    model = parts.step
    wiring = Wiring(model)
    found = list(_pasts(wiring))
    pasts = tuple(past for past, _ in found)
    if not pasts:
        raise _refusal("the model has no key-value cache")
    cached = {past.name for past in pasts}
    rest = [info for info in model.inputs if info.name not in cached]
    encoded = [info for info in rest if parts.encoder and info.dtype in dtypes.FLOATS and len(info.shape or ()) >= 3]
    if parts.encoder and not encoded:
        raise _refusal("the decoder reads nothing of the encoder's")
    feeds = tuple((info, _feed(wiring, info)) for info in rest if info not in encoded)
    tokens = [info.name for info, feed in feeds if feed is Feed.TOKENS]
    if len(tokens) != 1:
        raise _refusal(f"one input must be token ids, and the candidates are {tokens}")
    presents = {past.present for past in pasts}
    # An export without its head gives hidden states, which have the form of logits.
    others = [at for at, info in enumerate(model.outputs) if at not in presents and "hidden_state" not in info.name]
    if not others:
        raise _refusal("the model gives no logits")
    positions = [rows for info, feed in feeds if feed is Feed.POSITIONS for rows in wiring.table_rows(info.name)]
    for _, node in found:
        if node.op == RAGGED and node.attributes.get("do_rotary"):
            positions += wiring.rows(node, _ROTARY_TABLE)
    padded = [*cached, *(info.name for info, feed in feeds if feed is Feed.MASK)]
    # An exporter writes the sizes that it traced into the nodes, and for one token it may leave out the causal mask.
    batch, new = next(info.shape for info, _ in feeds if info.name == tokens[0]) or (None, None)
    if any(isinstance(size, int) and size != 1 for size in (batch, new)):
        raise _refusal(f"input {tokens[0]!r} has the fixed shape {[batch, new]}, so it cannot take one token")
    return Decoder(
        feeds,
        pasts,
        tuple(map(_memory, encoded)),
        stepwise=parts.stepwise or new == 1,
        single=batch == 1,
        logits=next((index for index in others if "logits" in model.outputs[index].name), others[0]),
        ragged=all(node.op == RAGGED for _, node in found) and not (encoded or any(map(wiring.measured, padded))),
        embedded_tokens=min(wiring.table_rows(tokens[0]), default=None),
        positions=min(positions, default=None),
    )
