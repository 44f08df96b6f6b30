from contextlib import closing, contextmanager

import numpy as np
import pytest

from cudaep.device import open_device
from cudaep.device.emulator.device import Emulator
from cudaep.errors import DeviceError, ModelError, OutOfMemoryError
from cudaep.memory import arena
from cudaep.memory.governor import Role, Tier, governor_for
from cudaep.options import Options
from cudaep.residency import heaps, policy
from cudaep.residency.holder import Holder
from cudaep.residency.loader import Loader
from cudaep.residency.placement import Place
from cudaep.residency.uses import Use
from tests.residency.paged import MIB
from tests.residency.weights import layouts, permuted, unreadable


@contextmanager
def holder_on(device, limit=None, **options):
    account, options = governor_for(device).account(limit), Options(weight_load="required", **options)
    with (
        closing(device.stream()) as stream,
        closing(Holder(device, account, stream, Loader(device, account, options), options)) as holder,
    ):
        yield holder, account
    assert account.held(Tier.DEVICE) == holder.store.copies.nbytes == 0


def uses_of(weights):
    return tuple(Use(weight, range(weight.nbytes), False, (at,)) for at, weight in enumerate(weights))


def assert_in_place(device, holder, cases):
    with closing(device.stream()) as stream:
        for use, (weight, expected) in zip(uses_of(weight for weight, _ in cases), cases, strict=True):
            if holder.placement.places[weight] is not Place.DISK and weight.nbytes:
                assert holder.address(use) % 256 == 0
                found = np.empty_like(expected)
                stream.download(found.ctypes.data, holder.address(use), weight.nbytes)
                stream.wait()
                assert np.array_equal(found, expected)


def test_weights_are_counted_and_given_back(device):
    cases, device = layouts("u2"), open_device(device)
    with holder_on(device) as (holder, _):
        holder.admit(uses_of(weight for weight, _ in cases))
        assert_in_place(device, holder, cases)
        assert holder.placement.nbytes(Place.KEEP) == holder.store.htod_bytes == sum(each.nbytes for _, each in cases)


@pytest.mark.parametrize("allocator", ["vmm", "plain"])
def test_later_weights_join_the_earlier_ones_and_move_none(allocator, device):
    cases, device = [permuted((50, 70), (1, 0), seed=seed) for seed in range(5)], open_device(device)
    uses = uses_of(weight for weight, _ in cases)
    with holder_on(device, allocator=allocator) as (holder, account):
        addresses, epochs = [], set()
        for count in range(1, 6):
            holder.admit(uses[:count])
            addresses.append(holder.address(uses[count - 1]))
            epochs.add(holder.epoch)
        assert list(map(holder.address, uses)) == addresses and len(epochs) == 1
        assert holder.store.htod_bytes == 5 * 7000 and account.held(Tier.DEVICE) <= device.granule
        assert_in_place(device, holder, cases)


def test_the_limit_is_checked_before_a_byte_is_read():
    with holder_on(Emulator(), 1000, allocator="plain") as (holder, _), pytest.raises(OutOfMemoryError, match="1,024"):
        holder.admit(uses_of([unreadable((1001,))]))


@pytest.mark.parametrize("call", ["read", "allocate", "pin", "stream", "event", "program", "upload", "record"])
def test_a_failed_call_gives_everything_back_and_can_be_repeated(call):
    device = Emulator()
    earlier, *later = permuted((9,), (0,)), permuted((200, 200), (1, 0)), permuted((200, 200), (0, 1))
    weights = [weight for weight, _ in later]
    with holder_on(device, allocator="plain") as (holder, account):
        holder.admit(uses_of([earlier[0]]))
        if call != "read":
            device.fail(call, error=DeviceError("refused"))
        with pytest.raises((DeviceError, ModelError), match=r"refused|unreadable"):
            holder.admit(uses_of([*weights, unreadable((5,))] if call == "read" else weights))
        assert account.held(Tier.DEVICE) == device.used_bytes() == 256
        holder.admit(uses_of(weights))
        assert_in_place(device, holder, [earlier, *later])


@pytest.mark.parametrize("allocator", ["vmm", "plain"])
@pytest.mark.parametrize("seed", range(3))
def test_weights_stay_right_and_within_the_limit_through_any_pressure(allocator, seed, device, monkeypatch):
    monkeypatch.setattr(heaps, "HEAP_BYTES", 6 * MIB)
    monkeypatch.setattr(arena, "_LARGEST_HANDLE", 4 * MIB)
    rng, device, limit = np.random.default_rng(seed), open_device(device), 44 * MIB
    sizes = [7 * MIB, *rng.choice([1000, 300_000, 900_000, 2 * MIB], 24)]
    cases = [permuted((int(size),), (0,), "u1", index) for index, size in enumerate(sizes)]
    uses = uses_of(weight for weight, _ in cases)
    options = {"allocator": allocator, "host_memory_limit": [None, "6MiB", 0][seed]}
    with holder_on(device, limit, **options) as (holder, account):
        holder.admit(uses[:20])
        for turn in range(12):
            lease = account.lease(Tier.DEVICE, [Role.KV, Role.ACTIVATIONS][turn % 2], int(rng.integers(34 * MIB)))
            holder.admit(uses[: 20 + turn // 2])
            assert_in_place(device, holder, cases[: 20 + turn // 2])
            lease.release()
            if rng.integers(2) and holder.would_take_back(0):
                holder.take_back()
                assert not holder.paging
        assert holder.moves > 2 and account.peak <= limit
        assert holder.store.copies.nbytes <= [limit, 6 * MIB, 0][seed]


def test_giving_up_weights_reads_no_more_than_a_handle_again(monkeypatch):
    monkeypatch.setattr(arena, "_LARGEST_HANDLE", 4 * MIB)
    monkeypatch.setattr(policy, "MOST_PACED_BYTES", 0)
    device, cases = Emulator(), [permuted((MIB,), (0,), "u1", seed) for seed in range(24)]
    with holder_on(device, 24 * MIB) as (holder, account):
        holder.admit(uses_of(weight for weight, _ in cases))
        lease = account.lease(Tier.DEVICE, Role.ACTIVATIONS, 7 * MIB)
        assert_in_place(device, holder, cases)
        assert (
            holder.loader.counts()["loaded_bytes"] < 28 * MIB
            and holder.store.evicted_bytes == holder.store.copies.nbytes
        )
        lease.release()
