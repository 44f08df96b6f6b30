"""A caller's own decode loop: a cache that is updated in place, and a mask that grows."""

import numpy as np
import pytest

import cudaep
from cudaep.runtime.route import LEAST_ROOM
from tests.models import draw
from tests.runtime.cases import PAIR, View, address, host, on_device, ramp

DECODER = """(float[B, S, 32] x, int64[B, T] mask, float[B, 2, P, 16] past_k, float[B, 2, P, 16] past_v)
    => (y, present_k, present_v) {
    counts = ReduceSum<keepdims = 0>(mask, one)  last = Sub(counts, one)  last32 = Cast<to = 6>(last)
    shape = Shape(mask)  total = Gather(shape, axis)  total32 = Cast<to = 6>(total)
    q = MatMul(x, w)
    mixed, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
        q, x, x, past_k, past_v, last32, total32)
    y = MatMul(mixed, w)
}"""
WEIGHTS = {"one": np.array([1]), "axis": np.array(1), "w": draw(32, 32) / 6}
COUNTER = """(float[N] x, int64[B, T] mask) => (y, count) {
    count = ReduceSum<keepdims = 0>(mask, one)  a = Softmax(x)  b = Gather(a, order)  y = Softmax(b)
}"""
ORDER = {"one": np.array([1]), "order": np.array([1, 0])}
CAPACITY, BATCH = 12, 2

MASKS = {
    "host": lambda mask, length: mask[:, :length],
    "copied": lambda mask, length: on_device(mask[:, :length]),
    "sliced": lambda mask, length: View(mask, lambda a: a[:, :length]),
}


def decode(s, caches, place_mask, steps):
    """Each step's y. With caches on the device they are bound in place, and otherwise they are passed on."""
    answers, mask = [], np.ones((BATCH, CAPACITY + 1), np.int64)
    for length in range(1, steps + 1):
        inputs = {"x": draw(BATCH, 1, 32, seed=length), "mask": place_mask(mask, length)}
        out = None if isinstance(caches[0], np.ndarray) else {"present_k": caches[0], "present_v": caches[1]}
        outputs = s.run(inputs | {"past_k": caches[0], "past_v": caches[1]}, out=out)
        caches[:] = outputs["present_k"], outputs["present_v"]
        answers.append(host(outputs["y"]))
    return np.stack(answers)


@pytest.mark.parametrize("mask", MASKS)
def test_a_growing_mask_replays_one_graph_over_a_cache_in_place(session, mask):
    plain = [draw(BATCH, 2, CAPACITY, 16, seed=seed) for seed in (1, 2)]
    caches, s = list(map(on_device, plain)), session(DECODER, WEIGHTS)
    expected = decode(session(DECODER, WEIGHTS), plain, MASKS["host"], CAPACITY)
    assert np.array_equal(decode(s, caches, MASKS[mask], CAPACITY), expected)
    assert all(np.array_equal(cache.numpy(), other) for cache, other in zip(caches, plain, strict=True))
    assert (s.metrics().launches, s.metrics().captures) == (1, 1)
    assert "not updated in place" not in s.explain()


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[:, :, :CAPACITY],
        lambda a: a.reshape(-1)[1 : 1 + BATCH * 2 * CAPACITY * 16].reshape(BATCH, 2, CAPACITY, 16),
    ],
    ids=["strided", "misaligned"],
)
def test_a_cache_that_cannot_be_used_in_place_is_still_updated(session, view):
    memory = [draw(BATCH, 2, CAPACITY + 1, 16, seed=seed) for seed in (1, 2)]
    caches, plain, s = [View(each, view) for each in memory], list(map(view, memory)), session(DECODER, WEIGHTS)
    assert np.array_equal(decode(s, caches, MASKS["copied"], 4), decode(s, plain, MASKS["host"], 4))
    for cache, values, expected in zip(caches, memory, plain, strict=True):
        view(values)[...] = expected
        assert np.array_equal(cache.base.numpy(), values)


def test_caches_of_one_shape_are_told_apart(session):
    s, start = session(DECODER, WEIGHTS), draw(BATCH, 2, CAPACITY, 16)
    first, second = ([on_device(start), on_device(start)] for _ in range(2))
    assert np.array_equal(decode(s, first, MASKS["host"], 3), decode(s, second, MASKS["host"], 3))
    assert address(first[0]) != address(second[0])
    assert np.array_equal(first[0].numpy(), second[0].numpy())


def test_a_mask_that_outgrows_the_bound_cache_is_refused(session):
    s, caches = session(DECODER, WEIGHTS), [on_device(draw(BATCH, 2, 3, 16)) for _ in range(2)]
    with pytest.raises(cudaep.InputError, match=r"present_k.*\[2, 2, 3, 16\], but the output is.*\[2, 2, 4, 16\]"):
        decode(s, caches, MASKS["copied"], 4)
    assert decode(s, caches, MASKS["copied"], 3).shape == (3, BATCH, 1, 32)


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_of_any_length_needs_no_new_plan(session, mask):
    s, x = session(COUNTER, ORDER), on_device(ramp(2))
    bits = np.random.default_rng(0).integers(0, 2, (2, (1 << 17) + 1))
    room = LEAST_ROOM // 16
    for length in (1, 2, 257, 1025, 5000, 3, room, room + 1, room + 2, 1 << 17, 7):
        count = s.run({"x": x, "mask": MASKS[mask](bits, length)})["count"]
        assert count.numpy().tolist() == bits[:, :length].sum(1).tolist()
    assert (s.metrics().plans, s.metrics().launches) == (1, 3)
    assert s.run({"x": x, "mask": MASKS[mask](bits, 0)})["count"].numpy().tolist() == [0, 0]


def test_a_loose_axis_that_passes_a_guard(session):
    s = session(
        "(float[N] x, float[T, 3] rows) => (y) { a = Softmax(x)  b = Gather(a, order)  c = Softmax(b) "
        "d = Gather(c, order)  e = Softmax(d)  total = ReduceSum<keepdims = 0>(rows)  y = Add(e, total) }",
        {"order": ORDER["order"]},
    )
    for count in (1, 2, 700, 30_000, 50_000, 5):
        y = s.run({"x": on_device(np.zeros(2, np.float32)), "rows": on_device(np.ones((count, 3), np.float32))})["y"]
        assert y.numpy().tolist() == [3 * count + 0.5] * 2


def test_a_repeated_call_still_checks_its_arrays(session):
    s, x = session(PAIR), ramp(4)
    y, z = on_device(x), on_device(x)
    for _ in range(2):
        s.run({"x": y}, out={"y": y, "z": z})
    with pytest.raises(cudaep.InputError, match="shares memory"):
        s.run({"x": y}, out={"y": y, "z": y})
    with pytest.raises(cudaep.InputError, match="read-only"):
        s.run({"x": y}, out={"y": View(x, lambda a: a, y, read_only=True), "z": z})
    with pytest.raises(cudaep.InputError, match="int32"):
        s.run({"x": y}, out={"y": y, "z": on_device(x.astype(np.int32))})
    assert list(s.run({"x": y}, ["z"], out={"y": y, "z": z})) == ["z"]
    assert y.numpy().tolist() == [0, 8, 16, 24]
