import numpy as np
import pytest

from cudaep.device import open_device
from cudaep.device.emulator.device import Emulator
from cudaep.errors import DeviceError, OptionError, OutOfMemoryError
from cudaep.memory.arena import open_arena, open_fixed_arena
from cudaep.memory.governor import Role, Tier, governor_for

MIB = 2**20
both = pytest.mark.parametrize("allocator", ["vmm", "plain"])


def opened(device, allocator, limit=None):
    account = governor_for(device).account(limit)
    return open_arena(device, account, Role.ACTIVATIONS, allocator), account, device.stream()


def is_usable(arena, stream):
    last = np.ones(1, np.uint8)
    stream.zero(arena.address, arena.nbytes)
    stream.download(last.ctypes.data, arena.address + arena.nbytes - 1, 1)
    stream.wait()
    return last[0] == 0


@both
def test_growing_reports_moves_and_closing_gives_all_back(allocator, device):
    arena, account, stream = opened(open_device(device), allocator)
    for nbytes in (1, 3 * MIB, 100, 70 * MIB):
        before = arena.address
        moved = arena.grow(nbytes, stream)
        assert moved == (arena.address != before)
        assert not (moved and allocator == "vmm")
        assert nbytes <= arena.nbytes == account.held(Tier.DEVICE, Role.ACTIVATIONS)
        assert is_usable(arena, stream)
        stream.zero(arena.address, arena.nbytes)  # still queued when the arena next changes
    arena.close(stream)
    arena.close(stream)
    stream.wait()
    assert account.held(Tier.DEVICE) == arena.nbytes == 0


@both
def test_creeping_growth_allocates_seldom(allocator):
    device = Emulator()
    arena, _, stream = opened(device, allocator)
    for nbytes in range(16 * MIB, 40 * MIB, MIB):
        arena.grow(nbytes, stream)
    assert device.calls["map"] + device.calls["allocate"] <= 6


@both
@pytest.mark.parametrize("bound", ["limit", "device"])
def test_slack_never_refuses_what_fits(allocator, bound):
    device = Emulator(capacity=(22 if bound == "device" else 64) * MIB)
    arena, _, stream = opened(device, allocator, 22 * MIB if bound == "limit" else None)
    arena.grow(20 * MIB, stream)
    arena.grow(22 * MIB, stream)
    assert arena.nbytes == 22 * MIB


@both
def test_a_request_past_the_limit_changes_nothing(allocator, device):
    arena, account, stream = opened(open_device(device), allocator, 4 * MIB)
    arena.grow(2 * MIB, stream)
    before = arena.address
    with pytest.raises(OutOfMemoryError, match="memory_limit"):
        arena.grow(5 * MIB, stream)
    assert (arena.address, arena.nbytes, account.held(Tier.DEVICE)) == (before, 2 * MIB, 2 * MIB)
    arena.close(stream)


@pytest.mark.parametrize(("allocator", "call", "nth"), [("vmm", "map", 2), ("plain", "allocate", 1)])
def test_a_failed_allocation_leaves_the_arena_truthful_and_usable(allocator, call, nth):
    device = Emulator()
    arena, account, stream = opened(device, allocator)
    arena.grow(2 * MIB, stream)
    device.fail(call, nth, DeviceError("refused"))
    with pytest.raises(DeviceError, match="refused"):
        arena.grow(70 * MIB, stream)
    free, total = device.memory_info()
    assert arena.nbytes == account.held(Tier.DEVICE) == total - free
    assert account.peak == 2 * MIB
    arena.grow(4 * MIB, stream)
    assert is_usable(arena, stream)


def test_auto_is_plain_where_addresses_cannot_be_reserved():
    lacking, exhausted = Emulator(vmm=False), Emulator()
    exhausted.fail("reserve", error=OutOfMemoryError("no addresses"))
    for device in (lacking, exhausted):
        arena, _, stream = opened(device, "auto")
        arena.grow(1000, stream)
        assert arena.nbytes == 1024
    with pytest.raises(OptionError, match="allocator='vmm'"):
        opened(lacking, "vmm")


def test_a_refused_fixed_arena_keeps_no_addresses():
    device = Emulator()
    with pytest.raises(OutOfMemoryError):
        open_fixed_arena(device, governor_for(device).account(MIB), Role.WEIGHTS, "vmm", 4 * MIB)
    assert device.calls["reserve"] == device.calls["unreserve"] == 1
