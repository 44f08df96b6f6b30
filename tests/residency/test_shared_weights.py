"""Sessions of one file hold one copy of its weights."""

import functools
import os

import numpy as np
import onnx
import pytest

import cudaep
from tests.generation.decoders import decoder
from tests.models import draw
from tests.residency.crowd import WIDTH, Saved, in_threads
from tests.residency.paged import MIB

WEIGHTS = 12 * MIB


def held():
    return cudaep.memory_usage().device_bytes


@pytest.mark.parametrize("allocator", ["vmm", "plain"])
def test_the_second_session_reads_nothing_and_outlives_the_first(allocator, opened, saved, tmp_path):
    model = saved[0]
    os.symlink(model.path, tmp_path / "link.onnx")
    first, second = opened(model, allocator=allocator), opened(tmp_path / "link.onnx", allocator=allocator)
    metrics = second.metrics()
    assert held() == metrics.device_bytes == metrics.shared_bytes == WEIGHTS and metrics.loaded_bytes == 0
    assert "shares 12.0 MiB" in first.explain()
    model.check(first)
    first.close()
    assert model.check(second).shared_bytes == 0
    second.sleep()
    assert model.check(second).device_bytes == held()
    second.close()
    assert held() == 0


def test_sessions_that_open_at_the_same_time_load_once(opened, saved):
    sessions = in_threads(*[functools.partial(opened, saved[0])] * 4)
    assert held() == WEIGHTS == sum(saved[0].check(each).loaded_bytes for each in sessions)


def test_a_file_that_was_rewritten_shares_nothing(opened, tmp_path):
    old = Saved(tmp_path, 0)
    first, new = opened(old), Saved(tmp_path, 1)
    old.path.write_bytes(new.path.read_bytes())
    assert new.check(opened(old)).shared_bytes == 0
    old.check(first)


def test_a_replaced_weight_is_not_shared_and_the_others_are(opened, saved):
    replaced = {"w0": draw(WIDTH, WIDTH, dtype=np.float64, seed=99)}
    with cudaep.Session(saved[0].path, initializers=replaced) as alone:
        expected = alone.run(saved[0].feeds[2])["y"]
    plain, tuned = opened(saved[0]), opened(saved[0], initializers=replaced)
    assert np.array_equal(tuned.run(saved[0].feeds[2])["y"], expected)
    assert 0 < saved[0].check(plain).shared_bytes < WEIGHTS


@pytest.mark.parametrize("host_limit", [None, 0])
def test_shared_weights_leave_only_when_all_sleep_and_come_back_once(host_limit, opened, saved):
    a, b, c = (opened(saved[0], host_memory_limit=host_limit) for _ in range(3))
    pinned = cudaep.memory_usage().pinned_bytes
    a.sleep()
    b.sleep()
    assert held() == WEIGHTS
    c.close()
    assert held() == 0 and cudaep.memory_usage().pinned_bytes - pinned == (host_limit is None) * WEIGHTS
    sent = saved[0].check(b).htod_bytes
    a.close()
    assert WEIGHTS <= sent < 2 * WEIGHTS and saved[0].check(b).resident_bytes == WEIGHTS


@pytest.mark.parametrize("seed", range(6))
def test_a_session_waits_for_a_refill_that_another_began(seed, emulator, opened, saved):
    stream = emulator(seed=seed).stream()
    a, b = opened(saved[0]), opened(saved[0])
    x = {"x": cudaep.DeviceArray.from_numpy(saved[0].feeds[2]["x"])}
    for each in a, b:
        each.warm_up(x)
        each.sleep()
    outputs = [each.run(x, stream=own.handle)["y"] for each, own in ((a, stream), (b, a._holder.device.stream()))]
    assert all(saved[0].is_right(y.numpy()) for y in reversed(outputs))


def test_a_session_that_must_page_leaves_the_other_alone(opened, saved):
    free, bound = opened(saved[0]), opened(saved[0])
    free.warm_up(saved[0].feeds[2])
    bound.set_memory_limit(18 * MIB)
    assert saved[0].check(bound).streamed_bytes and bound.metrics().peak_device_bytes <= 18 * MIB
    metrics = saved[0].check(free)
    assert metrics.resident_bytes == WEIGHTS and metrics.invalidations == 0


def test_sessions_that_page_share_their_pinned_weights(opened, saved):
    first = opened(saved[0], memory_limit="18MiB")
    saved[0].check(first)
    second = opened(saved[0], memory_limit="18MiB")
    first.close()
    metrics = saved[0].check(second)
    assert metrics.streamed_bytes and metrics.loaded_bytes <= metrics.resident_bytes


def test_generators_share_weights_and_not_caches(opened, tmp_path):
    onnx.save(decoder("grouped"), tmp_path / "model.onnx")
    prompts = [3, 4, 5], [9]
    with cudaep.Generator(tmp_path) as alone:
        expected = [list(alone.generate(prompt, 4)) for prompt in prompts]
    generators = [opened(tmp_path, cudaep.Generator) for _ in prompts]
    found = zip(*(each.generate(prompt, 4) for each, prompt in zip(generators, prompts, strict=True)), strict=True)
    assert list(map(list, zip(*found, strict=True))) == expected
    assert generators[1].metrics().shared_bytes > 0


def test_a_sleeping_session_is_not_charged_for_what_it_shares(opened, saved):
    sleeper, other = (opened(saved[0]) for _ in range(2))
    sleeper.sleep()
    assert (sleeper.metrics().device_bytes, sleeper.metrics().shared_bytes) == (0, 0)
    other.sleep()
    sleeper.set_memory_limit(14 * MIB)
    assert saved[0].check(other).device_bytes == cudaep.memory_usage().device_bytes > 14 * MIB
    assert sleeper.metrics().peak_device_bytes == 0
    assert saved[0].check(sleeper).peak_device_bytes <= 14 * MIB
