"""The steps for attention, with copies only where strides will not do."""

import dataclasses
from collections.abc import Collection, Iterable

from cudaep.ir.attention import old_cache, usable_keys
from cudaep.ir.values import Attention, Input, Present, Reshape, Value, View
from cudaep.ir.views import compact
from cudaep.kernels.attention import attention
from cudaep.kernels.attention_problem import Fresh, Problem, Rotary, Strided
from cudaep.kernels.expression import Load
from cudaep.plan.faults import Faults
from cudaep.plan.layout import row_major
from cudaep.plan.sizes import ceil_div, concrete, same
from cudaep.plan.steps import Address
from cudaep.plan.traits import Traits
from cudaep.schedule.tensors import Tensors, dense_load, describe


def _strided(load: Load) -> Strided:
    return Strided(load.address, load.at.strides[:3])


def full_masks(values: Iterable[Value]) -> set[Value]:
    """The values that attention reads, through views, as a mask with a row for each query."""
    found = set()
    for value in values:
        mask = value.operand("mask") if isinstance(value, Attention) else None
        if mask and not any(same(size, 1) for size in compact(mask).shape[2:]):
            while isinstance(mask, View | Reshape) and same(mask.inputs[0].shape[-1], mask.shape[-1]):
                mask = mask.inputs[0]
            found.add(mask)
    return found


def with_aligned_rows(mask: Value) -> Load:
    """New scratch, from which flash attention can copy whole chunks."""
    chunk = 16 // mask.dtype.itemsize
    return dense_load(mask.dtype, (*mask.shape[:-1], ceil_div(mask.shape[-1], chunk) * chunk), row_major(mask.rank))


class Attentions:
    """`in_place` are the pasts whose own memory becomes the cache."""

    def __init__(
        self, tensors: Tensors, traits: Traits, tf32: bool, faults: Faults, in_place: Collection[Input]
    ) -> None:
        self._tensors, self._traits, self._tf32, self._faults = tensors, traits, tf32, faults
        self._in_place = set(in_place)
        self._caches: dict[Value, list[Load]] = {}
        self._first: Attention | None = None  # of those that have a cache

    def emit(self, value: Attention | Present) -> None:
        tensors = self._tensors
        if isinstance(value, Present):
            tensors.bind(value, self._caches[value.inputs[0]][value.part])
            return
        q, k, v = map(self._rows, value.inputs[:3])
        fresh = None
        if value.capacity is not None:
            fresh = self._fresh(value, k, v)
            self._caches[value] = [self._cache(value, part) for part in (0, 1)]
            k, v = map(_strided, self._caches[value])
        mask, choices = (self._anywhere(value.operand(role)) for role in ("mask", "choices"))
        last_keys, counts, sinks = (self._dense(value.operand(role)) for role in ("last_keys", "counts", "sinks"))
        out = tensors.allocate(value, (0, 2, 1, 3))  # heads side by side, as the next product reads them
        batch, heads, queries, value_size = value.shape
        _, key_heads, _, head_size = value.inputs[1].shape
        wide_mask = bool((given := value.operand("mask")) and given.dtype != value.dtype)
        problem = Problem(
            value.dtype, value.rules, batch, key_heads, concrete(heads // key_heads), queries, usable_keys(value),
            concrete(head_size), concrete(value_size), q, k, v, _strided(out), value.offset,
            mask, choices, last_keys, counts, sinks, fresh, self._tf32, self._settled(value), wide_mask,
        )  # fmt: skip
        launches = attention(problem, self._traits, lambda: tensors.arrivals(self._traits))
        if fresh is None:  # how much of a cache is in use is known only on the device
            flops = (2, batch, heads, queries, problem.keys, problem.head_size + problem.value_size)
            launches = [dataclasses.replace(step, flops=flops) for step in launches]
        tensors.steps += [dataclasses.replace(step, label=describe(step.label, value.origins)) for step in launches]

    def _settled(self, value: Attention) -> bool:
        """Whether its cache is the caller's, and an earlier attention runs the same variant on the same lengths."""
        if value.capacity is None:
            return False
        first = self._first = self._first or value
        return (
            first is not value
            and same(first.shape[2], value.shape[2])
            and all(first.operand(role) is value.operand(role) for role in ("last_keys", "counts"))
            and all(isinstance(past := value.past(part), Input) and past in self._in_place for part in (0, 1))
        )

    def _rows(self, value: Value) -> Strided:
        load = self._tensors.in_memory(value)
        if not Strided(load.address, load.at.strides).has_aligned_rows(value.dtype):
            load = self._tensors.dense(value, row_major(4))
        return _strided(load)

    def _anywhere(self, value: Value | None) -> Strided | None:
        if value is None:
            return None
        load = self._tensors.in_memory(value)
        return Strided(load.address, load.at.strides)

    def _dense(self, value: Value | None) -> Address | None:
        return self._tensors.dense(value, row_major(value.rank)).address if value else None

    def _cache(self, value: Attention, part: int) -> Load:
        old, past = old_cache(value, part), value.past(part)
        if isinstance(past, Input) and past in self._in_place:
            return self._tensors.in_place_of(past, old.shape)
        out = dense_load(old.dtype, old.shape, row_major(4))
        return self._tensors.copy(old, out, "the cache is not updated in place")

    def _fresh(self, value: Attention, k: Strided, v: Strided) -> Fresh:
        q_gains, k_gains, cos, sin, positions = (
            self._dense(value.operand(role)) for role in ("q_gains", "k_gains", "cos", "sin", "positions")
        )
        rotary = None
        if (table := value.operand("cos")) and cos and sin:
            rows, pairs = table.shape
            cos, sin = (dataclasses.replace(each, looked_up=True) for each in (cos, sin))
            rotary = Rotary(cos, sin, rows, 2 * concrete(pairs), positions, self._faults.code(value.origins, rows))
        gains = (q_gains, k_gains) if q_gains and k_gains else None
        return Fresh(k, v, self._faults.code(value.origins, usable_keys(value)), gains, rotary)
