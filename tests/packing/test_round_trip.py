"""What the loader packs, the unpack kernel gives back bit for bit."""

import operator
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from cudaep.device import open_device
from cudaep.kernels import packing
from cudaep.kernels.nvrtc import compile_kernels
from cudaep.kernels.packing import Packed, Planes
from cudaep.memory.governor import Tier, governor_for
from cudaep.options import Options
from cudaep.plan.steps import Address, Scratch
from cudaep.residency import landing, staging
from cudaep.residency.loader import Loader
from cudaep.residency.staging import PoolOverflow
from tests.packing.matrices import BF16, DTYPES, HOSTILE, matrix
from tests.residency.test_loader import on_disk
from tests.residency.weights import laid_out

GUARD = 0xA5


def stored(values, layout):
    """The dense weight of `values`, from pieces that lie otherwise in their sources."""
    bits = values.view(f"u{values.itemsize}")
    image = np.zeros_like(bits)
    views = {
        "plain": lambda a: [a.reshape(-1)],
        "transposed": lambda a: [a.T],
        "merged": lambda a: [a[:5].T, a[5:27].reshape(-1), a[27:].T],
        "interleaved": lambda a: [a[::2].T, a[1::2]],
        "side by side": lambda a: [a[:, :100], a[:, 100:].T],
        "flat": lambda a: [a.reshape(-1)[:77], a.reshape(-1)[77:]],
    }[layout]
    return laid_out(image, *zip(views(bits), views(image), strict=True))


def round_trip(device, dense, values, escapes, loader):
    weight = Packed.of(dense, values.dtype, Planes(*values.shape, escapes))
    found = np.full(weight.nbytes + 256 + values.nbytes + 256, GUARD, np.uint8)
    with ExitStack() as cleanup:
        stream = cleanup.enter_context(closing(device.stream()))
        base = device.allocate(found.size)
        cleanup.callback(device.free, base)
        stream.upload(base, found.ctypes.data, found.size)
        stream.wait()
        try:
            loader.load({weight: base})
            step = packing.unpack(weight, Address(Scratch(0), weight.nbytes + 256), 1)
            operands = [base + at.offset if isinstance(at, Address) else at for at in (step.blocks, *step.arguments)]
            step = replace(step, blocks=0, arguments=tuple(range(1, len(operands))))
            cleanup.enter_context(closing(device.program([step], operator.index))).launch(stream, np.array(operands))
        finally:
            stream.download(found.ctypes.data, base, found.size)
            stream.wait()
            assert set(found[weight.nbytes :][:256]) == set(found[-256:]) == {GUARD}
    assert found[weight.nbytes + 256 : -256].tobytes() == values.tobytes()


def loader_on(device, limit=None, weight_load="required"):
    loader = Loader(device, governor_for(device).account(limit), Options(weight_load=weight_load))
    loader.ring_bytes = 8 * 4096
    return loader


def exact_room(device, values):
    with pytest.raises(PoolOverflow) as caught:
        round_trip(device, stored(values, "plain")[0], values, 0, loader_on(device))
    [larger] = caught.value.larger.values()
    return larger.planes.escapes


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_pattern_of_16_bits_comes_back(dtype, device):
    device, dtype = open_device(device), DTYPES[dtype]
    patterns = np.arange(1 << 16, dtype=f"u{dtype.itemsize}") << 8 * (dtype.itemsize - 2)
    values = patterns.view(dtype).reshape(-1, 64)  # in order, so that each is tried inside its window
    round_trip(device, stored(values, "plain")[0], values, values.size, loader_on(device))


@pytest.mark.parametrize("kind", HOSTILE)
@pytest.mark.parametrize("dtype", DTYPES)
def test_hostile_values_come_back(kind, dtype, device):
    device = open_device(device)
    for seed, shape in enumerate([(1, 64), (41, 192)]):
        values = matrix(*shape, DTYPES[dtype], kind, seed)
        round_trip(device, stored(values, "transposed")[0], values, 2 * values.size, loader_on(device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_pool_that_overflows_names_the_room_that_is_just_enough(dtype, device):
    device, values = open_device(device), matrix(32, 128, DTYPES[dtype], "any bits")
    room, dense = exact_room(device, values), stored(values, "plain")[0]
    round_trip(device, dense, values, room, loader_on(device))
    with pytest.raises(PoolOverflow):
        round_trip(device, dense, values, room - 1, loader_on(device))


def test_an_outlier_costs_one_escape(device):
    values = np.ones((16, 64), BF16)
    values[3, 5], values[9, 60], values[10, 0] = 1e30, 0, np.inf
    assert exact_room(open_device(device), values) == 2  # the first lies in the header


@pytest.mark.parametrize("way", ["whole", "rectangles", "no room", "off"])
@pytest.mark.parametrize("layout", ["plain", "transposed", "merged", "interleaved", "side by side", "flat"])
def test_any_layout_packs_through_any_staging(layout, way, device, tmp_path):
    device, values = open_device(device), matrix(90, 256, kind="infinities")
    [(dense, _)] = on_disk([stored(values, layout)], tmp_path)
    limit = {"whole": None, "no room": 1}.get(way, 25_000)
    loader = loader_on(device, limit, "off" if way == "off" else "required")
    round_trip(device, dense, values, 100, loader)
    assert loader.counts()["loaded_bytes"] == values.nbytes


@pytest.mark.parametrize("lead", [0, 1 << 30])
def test_a_head_start_packs_too(lead, device, tmp_path, monkeypatch):
    for name, value in ("LEAST_MODEL_BYTES", 0), ("LEAST_TENSOR_BYTES", 0), ("_LEAD_BYTES", lead):
        monkeypatch.setattr(landing, name, value)
    monkeypatch.setattr(staging, "MOST_BYTES", 20_000)
    device, values = open_device(device), matrix(90, 256)
    [(dense, _)] = on_disk([stored(values, "merged")], tmp_path)
    account = governor_for(device).account(None)
    loader = Loader(device, account, Options(weight_load="required"))
    with loader.opening(piece.stored for piece in dense.pieces):
        round_trip(device, dense, values, 100, loader)
        assert account.held(Tier.DEVICE) == 0


@pytest.mark.parametrize("arch", [75, 90])
def test_the_kernels_compile(arch):
    weights = [Packed(0, (), dtype, Planes(16, 64, 0)) for dtype in DTYPES.values()]
    steps = [step for w in weights for step in (packing.pack(w.dtype), packing.unpack(w, Address(Scratch(0)), 1))]
    assert all(cubin.startswith(b"\x7fELF") for cubin in compile_kernels([step.kernel for step in steps], arch)[0])
