import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from cudaep.device.emulator.device import Emulator
from cudaep.errors import OutOfMemoryError
from cudaep.memory.arena import open_fixed_arena
from cudaep.memory.governor import Role, Tier, governor_for
from cudaep.memory.results import result_pool

MIB = 2**20


def test_the_ledger_follows_leases():
    device = Emulator()
    account = governor_for(device).account(1000)
    weights = account.lease(Tier.DEVICE, Role.WEIGHTS, 600)
    account.lease(Tier.DEVICE, Role.ACTIVATIONS, 400)
    account.lease(Tier.PINNED, Role.TRANSFERS, 5000)
    governor_for(device).account(None).lease(Tier.DEVICE, Role.WEIGHTS, 7)
    assert (account.held(Tier.DEVICE), account.held(Tier.DEVICE, Role.WEIGHTS)) == (1000, 600)
    weights.release()
    weights.release()
    assert (account.held(Tier.DEVICE), account.held(Tier.PINNED), account.peak) == (400, 5000, 1000)
    assert governor_for(device).held(Tier.DEVICE) == 407


def test_passing_the_limit_says_request_role_limit_and_held():
    account = governor_for(Emulator()).account(1000)
    account.lease(Tier.DEVICE, Role.WEIGHTS, 600)
    with pytest.raises(OutOfMemoryError, match=r"401 bytes more for activations.*1,000 bytes.*600 bytes"):
        account.lease(Tier.DEVICE, Role.ACTIVATIONS, 401)
    assert account.held(Tier.DEVICE) == account.peak == 600


def test_threads_and_the_garbage_collector_keep_the_ledger_exact():
    account = governor_for(Emulator()).account(None)

    class Cycle:
        def __init__(self):
            self.lease, self.cycle = account.lease(Tier.DEVICE, Role.RESULTS, 3), self

        def __del__(self):
            self.lease.release()

    def churn(_):
        for _ in range(1000):
            Cycle()

    thresholds = gc.get_threshold()
    gc.set_threshold(3)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(churn, range(4)))
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert account.held(Tier.DEVICE) == account.governor.held(Tier.DEVICE) == 0


@pytest.mark.parametrize("allocator", ["vmm", "plain"])
def test_a_full_device_takes_idle_memory_back_from_the_pools(allocator):
    device = Emulator(capacity=16 * MIB)
    account = governor_for(device).account(None)
    kept = result_pool(device).take(12 * MIB, set())
    with pytest.raises(OutOfMemoryError, match=r"no room for 8.0 MiB .* for weights, beside the 12.0 MiB"):
        open_fixed_arena(device, account, Role.WEIGHTS, allocator, 8 * MIB)
    assert account.peak == 0
    del kept
    open_fixed_arena(device, account, Role.WEIGHTS, allocator, 8 * MIB)
    assert account.governor.held(Tier.DEVICE) == 8 * MIB
