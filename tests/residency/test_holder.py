import math

import numpy as np
import pytest

from cudaep.device import open_device
from cudaep.device.emulator.device import Emulator
from cudaep.errors import DeviceError, ModelError, OutOfMemoryError
from cudaep.graph.model import MemorySource, Stored
from cudaep.memory.governor import Tier, governor_for
from cudaep.memory.pinned import pinned_pool
from cudaep.plan.weights import Piece, Weight
from cudaep.residency import loader
from cudaep.residency.holder import Holder


@pytest.fixture(autouse=True)
def small_slots(monkeypatch):
    """So that small weights span several slots, and the ring goes round."""
    monkeypatch.setattr(loader, "SLOT_BYTES", 4096)


class Unreadable:
    def read_into(self, target, position):
        raise ModelError("unreadable")


def drawn(shape, dtype="u2", seed=0):
    return np.random.default_rng(seed).integers(1, np.iinfo(dtype).max, shape, dtype)


def laid_out(expected, *parts):
    """The weight whose bytes are `expected`, after each array is written to its view of that."""
    pieces = []
    for array, view in parts:
        view[...] = array
        stored = Stored(array.dtype, (array.size,), MemorySource(b"odd" + array.tobytes()), 3)
        strides = tuple(stride // array.itemsize for stride in view.strides)
        pieces.append(Piece(stored, array.shape, strides, (view.ctypes.data - expected.ctypes.data) // array.itemsize))
    return Weight(expected.nbytes, tuple(pieces)), expected


def permuted(shape, order, dtype="u2", seed=0):
    expected = np.zeros([shape[axis] for axis in order], dtype)
    return laid_out(expected, (drawn(shape, dtype, seed), expected.transpose(np.argsort(order))))


def holder_on(device, allocator="auto", limit=None):
    account = governor_for(device).account(limit)
    return Holder(device, account, allocator), account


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


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_every_layout_arrives(dtype, device):
    merged, padded, flipped = np.zeros((90, 37), dtype), np.zeros((5, 7, 7, 8), dtype), np.zeros((33, 5), dtype)
    cases = [
        permuted((), (), dtype),
        permuted((0, 4), (1, 0), dtype),
        permuted((301, 257), (0, 1), dtype),
        permuted((301, 257), (1, 0), dtype),
        permuted((6, 1, 5, 3, 3), (0, 3, 1, 4, 2), dtype),
        permuted((2, 3, 2, 3, 2, 3, 2, 3), tuple(reversed(range(8))), dtype),
        laid_out(merged, *((drawn((37, 30), dtype, i), merged[30 * i : 30 * i + 30].T) for i in range(3))),
        laid_out(padded, (drawn((5, 3, 7, 7), dtype), padded[..., :3].transpose(0, 3, 1, 2))),
        laid_out(flipped, (drawn((33, 5), dtype), flipped[::-1, ::-1])),
        laid_out(np.zeros(100, dtype)),
    ]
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


def test_dense_weights_need_no_kernel_and_little_host_memory():
    device = Emulator()
    holder, _ = holder_on(device)
    cases = [permuted((500, 1, 500), (1, 0, 2)), *(permuted((3,), (0,), seed=seed) for seed in range(100))]
    holder.place(weight for weight, _ in cases)
    assert_resident(device, holder, cases)
    assert device.calls["program"] == 0
    assert pinned_pool(device).account.held(Tier.PINNED) <= 16 * 4096


def unreadable(shape):
    return Weight(math.prod(shape), (Piece(Stored(np.dtype("u1"), shape, Unreadable()), shape, (1,)),))


def test_the_limit_is_checked_before_a_byte_is_read():
    holder, _ = holder_on(Emulator(), "plain", limit=1000)
    with pytest.raises(OutOfMemoryError, match="weights"):
        holder.place([unreadable((1001,))])


@pytest.mark.parametrize("call", ["read", "allocate", "pin", "stream", "event", "program", "upload", "event_wait"])
def test_a_failed_call_gives_everything_back_and_can_be_repeated(call):
    device = Emulator()
    holder, account = holder_on(device, "plain")
    earlier, *later = permuted((9,), (0,)), permuted((200, 200), (1, 0)), permuted((200, 200), (0, 1))
    holder.place([earlier[0]])
    weights = [weight for weight, _ in later]
    if call != "read":
        device.fail(call, error=DeviceError("refused"))
    with pytest.raises((DeviceError, ModelError), match=r"refused|unreadable"):
        holder.place([*weights, unreadable((5,))])
    free, total = device.memory_info()
    assert (account.held(Tier.DEVICE), total - free, holder.resident_bytes) == (256, 256, 18)
    holder.place(weights)
    assert_resident(device, holder, [earlier, *later])
    assert pinned_pool(device).account.held(Tier.PINNED) <= 17 * 4096


def test_a_piece_that_leaves_its_weight_is_refused():
    weight, _ = permuted((4, 4), (1, 0))
    with pytest.raises(ValueError, match="does not fit"):
        holder_on(Emulator())[0].place([Weight(weight.nbytes - 2, weight.pieces)])
