"""Plans for a decoder's steps, in which the model reads the generator's own memory and ends in the sampler."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from cudaep import dtypes
from cudaep.errors import InputError, UnsupportedError
from cudaep.fusion.plain_attention import expand_attention
from cudaep.fusion.rewrite import is_map, rewrite
from cudaep.generation.decoder import Decoder, Feed, Past
from cudaep.generation.last_row import last_row
from cudaep.graph.model import TensorInfo
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast
from cudaep.ir.fold import NeedsHostValues, known
from cudaep.ir.values import Concat, Input, Present, Reduce, Value, in_order
from cudaep.kernels.sample import SEQUENCE, sample
from cudaep.plan.layout import dense_strides, row_major
from cudaep.plan.plan import Plan, input_buffer, output_buffer
from cudaep.plan.sizes import Dim, Shape, Size, Trace, hint, hints, round_up, same
from cudaep.plan.traits import Traits
from cudaep.runtime.planner import Planner
from cudaep.runtime.stored_plans import StoredPlans

TOKENS, LENGTHS = input_buffer(0), input_buffer(1)
FIRST_PAST = 2  # the index of its input buffer; the other pasts follow, and then the memories
_ROW_ALIGNMENT = 16
_WORDS = SEQUENCE.itemsize // 8


class Extent(NamedTuple):
    """A step adds `new` tokens to each of `batch` sequences. A ragged decoder's `past` is data, and 0 here."""

    batch: int
    new: int
    past: int
    samples: bool
    source: int = 0  # the tokens of an encoder's output
    long: bool = False  # the whole sequences have passed the model's switch

    def varying(self) -> dict[str, int]:
        """The sizes that are symbols. The others are 1, or no past, and have plans of their own."""
        sizes = ("batch", self.batch, 1), ("new tokens", self.new, 1), ("past tokens", self.past, 0)
        return {name: size for name, size, least in (*sizes, ("source tokens", self.source, 0)) if size > least}


def lower(planner: Planner, inputs: dict[str, Value]) -> list[Value]:
    try:
        return planner.lower(inputs)
    except NeedsHostValues:
        raise UnsupportedError(
            "the model's shapes depend on the values of its tokens, mask or positions, which stay on the device "
            "in a Generator. Run it with Session."
        ) from None


def _feed(info: TensorInfo, feed: Feed, tokens: Value, lengths: Value, mask: Value, source: Dim, long: bool) -> Value:
    """`lengths` is a column, and counts the new tokens."""
    assert info.dtype is not None
    rank, new = 2 if info.shape is None else len(info.shape), tokens.shape[1]
    match feed:
        case Feed.TOKENS:
            value = tokens
        case Feed.MASK:
            value = mask
        case Feed.POSITIONS:
            value = apply(fn.ADD, lengths, views.iota(new, -new))
        case Feed.LAST_POSITION:
            value = apply(fn.SUBTRACT, lengths, 1)
        case Feed.TOTAL_LENGTH:
            value = views.full((1,) * rank, mask.shape[1], dtypes.INT64)
        case Feed.SOURCE_MASK:
            value = views.full((1, source), True, dtypes.BOOL)
        case Feed.IS_LONG:
            value = views.full((), long, dtypes.BOOL)
        case Feed.KEPT_LOGITS:
            value = views.full((1,) * rank, 1, dtypes.INT64)
    return cast(views.reshape(value, (value.size,)) if rank == 1 else value, info.dtype)


def _count_without_mask(outputs: list[Value], mask: Value, lengths: Value) -> list[Value]:
    """The mask is as long as the whole context, and the model sums it only to learn the lengths."""

    def known_sum(value: Value, _: object) -> Value | None:
        if isinstance(value, Reduce) and value.function is fn.ADD and value.axes == (1,):
            summed = value.inputs[0]
            while is_map(summed, fn.CAST, fn.RETYPE):
                summed = summed.inputs[0]
            if summed is mask:
                return cast(lengths, value.dtype)
        return None

    return rewrite(outputs, known_sum)


def _resized(past: Past, sizes: Sequence[Dim], batch: Dim, tokens: Dim) -> Shape:
    return tuple({past.batch_axis: batch, past.token_axis: tokens}.get(axis, size) for axis, size in enumerate(sizes))


def _appended(past: Input, present: Value, axis: int) -> Value:
    """`present` as the rows that the cache has and the new ones, which is the form that is written in place."""
    if isinstance(present, Concat) and present.axis == axis and isinstance(present.inputs[0], Input):
        return present
    held = past.shape[axis]
    new = views.narrow(present, axis, held, present.shape[axis] - held)
    return Concat(present.dtype, present.shape, (past, new), axis, origins=present.origins)


class StepPlanner:
    """The cache is token-major: all of a token's rows lie together, `token_bytes` in all, at `offsets`."""

    def __init__(
        self, planner: Planner, decoder: Decoder, context: int, traits: Traits, granule: int, stored: StoredPlans
    ) -> None:
        self._planner, self._decoder, self._context, self._stored = planner, decoder, context, stored
        learned = stored.recall(repr(decoder), lambda: self._learn(traits))
        self._by_kernels, self.logits_dtype, self.logits, self._rows = learned
        self.first_extent = Extent(1, 1 if decoder.stepwise else 2, 0, True, 64 * bool(decoder.memories))  # a prompt's
        self.source_bytes = sum(memory.nbytes(self.first_extent.source) for memory in decoder.memories)
        self.stepwise = decoder.stepwise
        self.ragged = decoder.ragged and self._by_kernels
        self.offsets = [0]
        for past, row in zip(decoder.pasts, self._rows, strict=True):
            self.offsets.append(self.offsets[-1] + round_up(math.prod(row) * past.dtype.itemsize, _ROW_ALIGNMENT))
        self.token_bytes = self.offsets.pop()
        self.span = round_up(context * self.token_bytes, granule)  # from one sequence to the next

    def _learn(self, traits: Traits) -> tuple[bool, dtypes.DType, int, list[list[int]]]:
        """Whether kernels add to the cache, the type and number of the logits, and each past's shape for one token."""
        outputs = expand_attention(self._probe(), traits)
        logits, presents = outputs[self._decoder.logits], [outputs[past.present] for past in self._decoder.pasts]
        by_kernels = all(isinstance(present, Present) for present in presents)  # some sizes of head have none
        return by_kernels, logits.dtype, hint(logits.shape[-1]), [hints(present.shape) for present in presents]

    def _probe(self) -> list[Value]:
        """The outputs for one token and no past, which tell the sizes that the model does not declare."""
        tokens, one = Input(dtypes.INT64, (1, 1), (), "tokens"), views.full((1, 1), 1, dtypes.INT64)
        inputs = {info.name: _feed(info, feed, tokens, one, one, 1, False) for info, feed in self._decoder.feeds}
        inputs |= self._memories(1)
        trace = Trace()
        while True:
            guesses = dict(trace.expected)
            for past in self._decoder.pasts:
                row = [n if isinstance(n, int) else trace.symbol(n, guesses.get(n, 1)) for n in past.sizes]
                inputs[past.name] = views.full(_resized(past, row, 1, 0), 0, past.dtype)
            try:
                outputs = lower(self._planner, inputs)
                break
            except InputError as error:
                if len(trace.expected) == len(guesses):
                    raise UnsupportedError(
                        f"the model cannot take a first token with an empty cache: {error}"
                    ) from None
        logits = outputs[self._decoder.logits]
        if logits.dtype not in dtypes.FLOATS or logits.rank not in (2, 3) or not same(logits.size, logits.shape[-1]):
            raise UnsupportedError(
                f"the logits of one token are {logits.dtype} {hints(logits.shape)}, and not one row."
            )
        return outputs

    def _memories(self, source: Dim) -> dict[str, Input]:
        return {each.name: Input(each.dtype, each.shape(source), (), each.name) for each in self._decoder.memories}

    def _cache(self, index: int, batch: Dim, tokens: Dim) -> Input:
        past, row = self._decoder.pasts[index], self._rows[index]
        size = past.dtype.itemsize
        strides = _resized(past, dense_strides(row, row_major(len(row))), self.span // size, self.token_bytes // size)
        return Input(past.dtype, _resized(past, row, batch, tokens), (), f"past {index}", strides, index)

    def plan(self, extent: Extent) -> Plan:
        """Its last output, if it samples, is the logits."""
        if extent == self.first_extent or not extent.varying():  # which every generator asks for
            return self._stored.recall(repr((extent, self._context, self.span)), lambda: self._plan(extent))
        return self._plan(extent)

    def _plan(self, extent: Extent) -> Plan:
        decoder, trace = self._decoder, Trace()
        symbols: dict[str, Size] = {name: trace.symbol(name, size) for name, size in extent.varying().items()}
        batch: Dim = symbols.get("batch", 1)
        new: Dim = symbols.get("new tokens", 1)
        held: Dim = self._context if self.ragged else symbols.get("past tokens", 0)
        column = (_WORDS, 0) if "batch" in symbols else None  # one field of each sequence's record
        tokens = Input(dtypes.INT64, (batch, new), (), "tokens", column)
        lengths: Value
        if self.ragged:
            lengths = Input(dtypes.INT64, (batch, 1), (), "lengths", column)
            mask = apply(fn.LESS, views.iota(held), lengths)
        else:
            lengths = known([[held + new]])
            mask = views.full((1, held + new), True, dtypes.BOOL)
        source: Dim = symbols.get("source tokens", 0)
        memories = self._memories(source)
        inputs = {
            info.name: _feed(info, feed, tokens, lengths, mask, source, extent.long) for info, feed in decoder.feeds
        }
        inputs |= memories
        caches = [self._cache(index, batch, held) for index in range(len(decoder.pasts))]
        for past, cache in zip(decoder.pasts, caches, strict=True):
            inputs[past.name] = views.full(cache.shape, 0, cache.dtype) if cache.empty else cache

        lowered = lower(self._planner, inputs)
        outputs = [lowered[past.present] for past in decoder.pasts]
        if not self._by_kernels or same(held, 0):
            outputs = list(map(_appended, caches, outputs, (past.token_axis for past in decoder.pasts)))
        if extent.samples:
            logits = lowered[decoder.logits]
            if hint(logits.shape[0]) != extent.batch:
                raise UnsupportedError(
                    f"the model gives logits of shape {hints(logits.shape)} for {extent.batch} sequences. "
                    "Give its prompts to generate, one at a time."
                )
            outputs.append(last_row(logits, 1, set(in_order(outputs))) if logits.rank == 3 else logits)
        names = ["tokens", "lengths", *(cache.name for cache in caches), *memories]
        plan = self._planner.finish(_count_without_mask(outputs, mask, lengths), names, trace, list(symbols.values()))
        if stale := [past.name for index, past in enumerate(decoder.pasts) if index not in plan.updated]:
            raise UnsupportedError(
                f"input {stale[0]!r} cannot be updated in place, since other nodes read it too. Run it with Session."
            )
        sampler = sample(self.logits_dtype, self.logits, batch, output_buffer(len(caches))) if extent.samples else []
        return dataclasses.replace(plan, steps=(*plan.steps, *sampler), outputs=())
