import dataclasses
import os
from contextlib import ExitStack

import numpy as np
import pytest

from cudaep.device import open_device
from cudaep.device.emulator.device import Emulator
from cudaep.errors import ModelError
from cudaep.graph.files import File
from cudaep.memory.governor import Tier, governor_for
from cudaep.memory.pinned import pinned_pool
from cudaep.options import Options
from cudaep.plan.weights import Weight
from cudaep.residency import landing, transfer
from cudaep.residency.loader import Loader
from tests.residency.weights import layouts, permuted

GUARD = 0xA5
DTYPES = ["u1", "u2", "u4", "u8"]


def loader_on(device, ring_bytes=8 * 4096, weight_load="required"):
    """The ring is small, so that small weights span several slots, and it goes round."""
    loader = Loader(device, governor_for(device).account(None), Options(weight_load=weight_load))
    loader.ring_bytes = ring_bytes
    return loader


def on_disk(cases, folder, gaps=(0, 0, 1, 4099)):
    """The same weights, over two files in which tensors adjoin, or lie at odd offsets."""
    paths, contents, places = [folder / "a", folder / "b"], [bytearray(b"x"), bytearray(b"y")], {}
    for number, stored in enumerate(piece.stored for weight, _ in cases for piece in weight.pieces):
        content = contents[number // 3 % 2]
        content += bytes(gaps[number % len(gaps)])
        places[stored] = number // 3 % 2, len(content)
        content += stored.read().tobytes()
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    files = [File(str(path)) for path in paths]

    def moved(piece):
        file, offset = places[piece.stored]
        return dataclasses.replace(piece, stored=dataclasses.replace(piece.stored, source=files[file], offset=offset))

    return [(Weight(weight.nbytes, tuple(map(moved, weight.pieces))), expected) for weight, expected in cases]


def assert_loads(device, cases, load, pinned=False):
    """Every byte arrives, and none beside them is touched."""
    cases = list(dict(cases).items())
    offsets = np.cumsum([256] + [weight.nbytes // 256 * 256 + 512 for weight, _ in cases]).tolist()
    wanted = np.full(offsets[-1], GUARD, np.uint8)
    found = wanted.copy()
    for (weight, expected), offset in zip(cases, offsets, strict=False):
        wanted[offset : offset + weight.nbytes] = expected.reshape(-1).view(np.uint8)
    with ExitStack() as cleanup:
        stream = device.stream()
        cleanup.callback(stream.close)
        if pinned:
            block = pinned_pool(device).take(found.size)
            cleanup.callback(block.release)
            base, found = block.device_address, block.array
            found[:] = GUARD
        else:
            base = device.allocate(found.size)
            cleanup.callback(device.free, base)
            stream.upload(base, found.ctypes.data, found.size)
            stream.wait()
        load({weight: base + offset for (weight, _), offset in zip(cases, offsets, strict=False)})
        if not pinned:
            stream.download(found.ctypes.data, base, found.size)
            stream.wait()
        np.testing.assert_array_equal(found, wanted)


def parts_of(cases, seed=0):
    rng, parts = np.random.default_rng(seed), []
    for weight, expected in cases:
        cuts = sorted({0, expected.size, *rng.integers(0, expected.size + 1, 3).tolist()})
        flat, size = expected.reshape(-1), expected.itemsize
        parts += [(weight.part(a * size, b * size), flat[a:b]) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    return parts


@pytest.mark.parametrize("weight_load", ["required", "off"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_layout_arrives(dtype, weight_load, device, tmp_path):
    device = open_device(device)
    cases = layouts(dtype)
    assert_loads(device, cases + on_disk(cases, tmp_path), loader_on(device, weight_load=weight_load).load)


@pytest.mark.parametrize("weight_load", ["required", "off"])
def test_pinned_memory_gets_the_same_bytes(weight_load, device, tmp_path):
    device = open_device(device)
    loader = loader_on(device, 1 << 20, weight_load)
    assert_loads(device, on_disk(layouts("u2"), tmp_path), lambda addresses: loader.load({}, addresses), pinned=True)


@pytest.mark.parametrize("dtype", ["u1", "u4"])
def test_any_part_of_a_weight_is_those_bytes_of_it(dtype, device, tmp_path):
    device = open_device(device)
    parts = parts_of(parts_of(on_disk(layouts(dtype), tmp_path)), seed=1)
    assert_loads(device, parts, loader_on(device, 1 << 17).load)


@dataclasses.dataclass(frozen=True)
class Counted:
    source: object
    reads: list = dataclasses.field(default_factory=list, compare=False)

    def read_into(self, target, position):
        self.reads.append(len(target))
        self.source.read_into(target, position)


@pytest.mark.parametrize("taken", [[0, 1, 2, 3], [1], [0, 3]])
def test_columns_are_read_once_and_only_if_needed(taken):
    device = Emulator()
    weight, expected = permuted((40, 2048), (1, 0))
    [piece] = weight.pieces
    source = Counted(piece.stored.source)
    weight = Weight(
        weight.nbytes, (dataclasses.replace(piece, stored=dataclasses.replace(piece.stored, source=source)),)
    )
    size = weight.nbytes // 4
    parts = [(weight.part(n * size, (n + 1) * size), expected[512 * n : 512 * (n + 1)]) for n in taken]
    assert_loads(device, parts, loader_on(device, 1 << 18).load)
    assert sum(source.reads) == len(taken) * size


def test_large_tensors_arrive_from_a_cold_and_from_a_warm_cache(device, tmp_path):
    device = open_device(device)
    cases = [permuted((700, 1100), order, seed=seed) for seed, order in enumerate([(1, 0), (0, 1)] * 2)]
    cases = on_disk(cases, tmp_path)
    warm, cold = loader_on(device, 8 << 20), loader_on(device, 8 << 20)
    assert_loads(device, cases, warm.load)
    assert warm.counts()["direct_read_bytes"] == 0
    for path in tmp_path.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert_loads(device, cases, cold.load)
    if not cold.counts()["direct_read_bytes"]:
        pytest.skip("this file system has no direct reads")
    assert cold.counts()["direct_read_bytes"] > cold.counts()["loaded_bytes"] // 2


@pytest.mark.parametrize("seed", range(12))
def test_no_slot_is_refilled_before_the_device_has_read_it(seed):
    device = Emulator(seed)
    assert_loads(device, [permuted((200, 200), (0, 1)), permuted((200, 100), (1, 0))], loader_on(device).load)


@pytest.mark.parametrize("lead", [0, 100_000, 1 << 30])
def test_a_head_start_gives_the_same_bytes_and_its_memory_back(lead, device, tmp_path, monkeypatch):
    for name, value in ("LEAST_MODEL_BYTES", 0), ("LEAST_TENSOR_BYTES", 2000), ("_LEAD_BYTES", lead):
        monkeypatch.setattr(landing, name, value)
    device = open_device(device)
    cases = on_disk(layouts("u2"), tmp_path)
    account = governor_for(device).account(None)
    loader = Loader(device, account, Options(weight_load="required"))
    loader.ring_bytes = 8 * 4096
    with loader.opening(piece.stored for weight, _ in cases for piece in weight.pieces):
        assert account.held(Tier.DEVICE) > 0
        assert_loads(device, cases[:4] + parts_of(cases[4:]), loader.load)
        assert account.held(Tier.DEVICE) == 0


def test_dense_weights_need_no_kernel_and_only_the_ring_of_host_memory():
    device = Emulator()
    cases = [permuted((500, 1, 500), (1, 0, 2)), *(permuted((3,), (0,), seed=seed) for seed in range(100))]
    loader = loader_on(device)
    assert_loads(device, cases, loader.load)
    pins = device.calls["pin"]
    assert_loads(device, cases, loader.load)
    assert device.calls["program"] == 0
    assert device.calls["pin"] == pins == transfer.SLOTS
    assert pinned_pool(device).account.held(Tier.PINNED) == loader.ring_bytes


@pytest.mark.parametrize("weight_load", ["off", "preferred", "required"])
@pytest.mark.parametrize("change", ["truncate", "overwrite"])
def test_a_file_that_changed_is_an_error(change, weight_load, device, tmp_path):
    device = open_device(device)
    cases = on_disk([permuted((300, 300), (1, 0))], tmp_path)
    with open(tmp_path / "a", "r+b") as file:
        file.truncate(100_000) if change == "truncate" else file.write(b"other")
    with pytest.raises(ModelError, match="changed or truncated"):
        assert_loads(device, cases, loader_on(device, weight_load=weight_load).load)


def test_a_piece_that_leaves_its_weight_is_refused():
    weight, _ = permuted((4, 4), (1, 0))
    with pytest.raises(ValueError, match="does not fit"):
        loader_on(Emulator()).load({Weight(weight.nbytes - 2, weight.pieces): 4096})
