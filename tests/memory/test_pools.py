import os

import numpy as np
import pytest

from cudaep.device import open_device
from cudaep.device.emulator.device import Emulator
from cudaep.dtypes import BFLOAT16, FLOAT32
from cudaep.memory import pinned, results
from cudaep.memory.governor import Tier
from cudaep.memory.pinned import pinned_pool
from cudaep.memory.results import result_pool
from cudaep.memory.shelf import size_class

MIB = 2**20


class Fence:
    has_passed = False

    def passed(self):
        return self.has_passed


def test_size_classes_waste_little():
    for nbytes in (2 ** np.random.default_rng(0).uniform(14, 36, 1000)).astype(int).tolist():
        size = size_class(nbytes, 4096)
        assert size % 4096 == 0
        assert nbytes <= size <= nbytes * 1.25


@pytest.mark.parametrize("nbytes", [1, 5000, 3 * MIB])
def test_pinned_blocks_carry_bytes_to_and_from_the_device(nbytes, device):
    device = open_device(device)
    stream, target = device.stream(), result_pool(device).take(nbytes, set())
    up, down = pinned_pool(device).take(nbytes), pinned_pool(device).take(nbytes)
    up.array[:] = np.random.default_rng(0).integers(256, size=nbytes)
    stream.upload(target.address, up.address, nbytes)
    stream.download(down.address, target.address, nbytes)
    stream.wait()
    np.testing.assert_array_equal(down.array, up.array)
    up.release()
    down.release()


def test_the_block_released_last_comes_first_and_only_once():
    pool = pinned_pool(Emulator())
    first, second = pool.take(100), pool.take(100)
    for block in (first, second, second):
        block.release()
    again = [pool.take(200) for _ in range(3)]
    assert [block.address for block in again[:2]] == [second.address, first.address]
    assert [block.reused for block in (first, *again)] == [False, True, True, False]


def test_a_block_waits_for_its_fence():
    pool, fence = pinned_pool(Emulator()), Fence()
    block = pool.take(100)
    block.release(fence)
    assert not pool.take(100).reused
    fence.has_passed = True
    assert pool.take(100).address == block.address


def test_a_fence_that_was_closed_still_protects_its_block():
    device = Emulator()
    stream, event, block = device.stream(), device.event(), pinned_pool(device).take(100)
    stream.zero(block.device_address, 100)
    stream.record(event)
    block.release(event)
    event.close()
    again = pinned_pool(device).take(100)
    again.array[:] = 1
    stream.wait()
    assert again.reused
    assert again.array.all()


def test_idle_pinned_bytes_are_bounded_but_a_steady_loop_keeps_its_blocks(monkeypatch):
    monkeypatch.setattr(pinned, "IDLE_BYTES", MIB)
    device = Emulator()
    pool = pinned_pool(device)
    for _ in range(100):
        for block in [pool.take(2 * MIB), pool.take(3 * MIB)]:
            block.release()
    assert device.calls["pin"] == 2
    pool.take(10).release()
    assert pool.account.held(Tier.PINNED) == 4096
    pool.take(2 * MIB).release()
    for _ in range(130):
        pool.take(10).release()
    assert pool.account.held(Tier.PINNED) == 4096


def test_a_fenced_block_is_not_unpinned(monkeypatch):
    monkeypatch.setattr(pinned, "IDLE_BYTES", 0)
    device, fence = Emulator(), Fence()
    pinned_pool(device).take(MIB).release(fence)
    pinned_pool(device).take(10)
    assert device.calls["unpin"] == 0
    fence.has_passed = True
    pinned_pool(device).take(10)
    assert device.calls["unpin"] == 1


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[1:].T[0], lambda a: a.view(np.uint8), memoryview])
def test_a_lent_block_returns_when_its_last_view_is_gone(view):
    pool = pinned_pool(Emulator())
    array, block = pool.lend((3, 4), FLOAT32)
    assert (array.ctypes.data, array.flags.writeable) == (block.address, True)
    kept = view(array)
    block.release()
    del array
    assert not pool.take(48).reused
    del kept
    assert pool.take(48).address == block.address


def test_lending_stops_at_its_budget(monkeypatch):
    monkeypatch.setattr(pinned, "LENDING_BUDGET", 3 * 4096)
    pool = pinned_pool(Emulator())
    kept = [pool.lend(shape, BFLOAT16)[0] for shape in [(), (0, 3), (5,)]]
    assert pool.lend((1,), FLOAT32) is None
    kept.pop()
    assert pool.lend((1,), FLOAT32)[1].reused


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_lent_array_survives_fork(device):
    array, _ = pinned_pool(open_device(device)).lend((MIB,), FLOAT32)
    array[:] = 3
    if (child := os.fork()) == 0:
        intact = (array == 3).all()
        array[:] = 4
        os._exit(0 if intact else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert (array == 3).all()


def test_a_result_is_reused_only_behind_all_its_readers():
    pool = result_pool(Emulator())
    block = pool.take(1000, {1})
    block.readers |= {1, 99}
    address, kept = block.address, [pool.take(1000, {1, 99})]
    del block
    kept.append(pool.take(1000, {1}))
    assert pool.take(1000, {1, 2, 99}).address == address  # and is dropped unused
    kept.append(pool.take(1000, {1}))
    assert address not in [block.address for block in kept]


def test_results_that_cannot_be_reused_are_freed_in_batches(monkeypatch):
    monkeypatch.setattr(results, "IDLE_BLOCKS", 20)
    device = Emulator()
    pool, stream = result_pool(device), device.stream()
    for reader in range(100):
        block = pool.take(256, set())
        block.readers.add(reader)
        stream.zero(block.address, 256)
        frees = device.calls["free"]
        del block
        assert device.calls["free"] == frees
        assert pool.account.held(Tier.DEVICE) <= 21 * 256
    stream.wait()
    assert device.calls["wait"] < 10
