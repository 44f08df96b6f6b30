import numpy as np
import pytest

from cudaep.device import open_device
from cudaep.device.emulator.device import Emulator
from cudaep.errors import DeviceError, ModelError, OutOfMemoryError
from cudaep.memory.governor import Tier, governor_for
from cudaep.options import Options
from cudaep.residency.holder import Holder
from cudaep.residency.loader import Loader
from tests.residency.weights import layouts, permuted, unreadable


def holder_on(device, allocator="auto", limit=None):
    account = governor_for(device).account(limit)
    return Holder(device, account, allocator, Loader(device, account, Options(weight_load="required"))), account


def assert_resident(device, holder, cases):
    stream = device.stream()
    for weight, expected in cases:
        found = np.empty_like(expected)
        assert holder.address(weight) % 256 == 0
        if weight.nbytes:
            stream.download(found.ctypes.data, holder.address(weight), weight.nbytes)
        stream.wait()
        np.testing.assert_array_equal(found, expected)
    stream.close()


def test_weights_are_counted_and_given_back(device):
    cases = layouts("u2")
    device = open_device(device)
    holder, account = holder_on(device)
    holder.place(weight for weight, _ in cases)
    assert_resident(device, holder, cases)
    assert holder.resident_bytes == sum(expected.nbytes for _, expected in cases)
    assert holder.htod_bytes == sum(piece.stored.nbytes for weight, _ in cases for piece in weight.pieces)
    holder.close()
    holder.close()
    assert holder.resident_bytes == account.held(Tier.DEVICE) == 0


@pytest.mark.parametrize("allocator", ["vmm", "plain"])
def test_later_weights_join_the_earlier_ones(allocator, device):
    device = open_device(device)
    holder, account = holder_on(device, allocator)
    cases = [permuted((50, 70), (1, 0), seed=seed) for seed in range(5)]
    addresses = []
    for count in range(1, 6):
        holder.place([weight for weight, _ in cases[:count]] * 2)
        addresses.append(holder.address(cases[count - 1][0]))
    assert [holder.address(weight) for weight, _ in cases] == addresses
    assert holder.htod_bytes == holder.resident_bytes == 5 * 7000
    assert account.held(Tier.DEVICE) <= device.granule
    assert_resident(device, holder, cases)
    holder.close()


def test_the_limit_is_checked_before_a_byte_is_read():
    holder, _ = holder_on(Emulator(), "plain", limit=1000)
    with pytest.raises(OutOfMemoryError, match="weights"):
        holder.place([unreadable((1001,))])


@pytest.mark.parametrize("call", ["read", "allocate", "pin", "stream", "event", "program", "upload", "record"])
def test_a_failed_call_gives_everything_back_and_can_be_repeated(call):
    device = Emulator()
    holder, account = holder_on(device, "plain")
    earlier, *later = permuted((9,), (0,)), permuted((200, 200), (1, 0)), permuted((200, 200), (0, 1))
    holder.place([earlier[0]])
    weights = [weight for weight, _ in later]
    if call != "read":
        device.fail(call, error=DeviceError("refused"))
    with pytest.raises((DeviceError, ModelError), match=r"refused|unreadable"):
        holder.place([*weights, unreadable((5,))] if call == "read" else weights)
    free, total = device.memory_info()
    assert (account.held(Tier.DEVICE), total - free, holder.resident_bytes) == (256, 256, 18)
    holder.place(weights)
    assert_resident(device, holder, [earlier, *later])
