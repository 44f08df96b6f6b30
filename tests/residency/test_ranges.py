import subprocess
import sys
import threading

import numpy as np
import pytest

import cudaep
from cudaep.device import open_device

SIZE = 6 << 20


@pytest.fixture
def files(tmp_path):
    contents = [np.random.default_rng(seed).integers(1, 256, 3_000_001, np.uint8) for seed in range(2)]
    for number, content in enumerate(contents):
        content.tofile(tmp_path / str(number))
    return {tmp_path / str(number): content for number, content in enumerate(contents)}


@pytest.fixture
def memory(device):
    """The address of zeroed device memory, and a function that fetches it."""
    device = open_device(device)
    address, stream = device.allocate(SIZE), device.stream()
    stream.zero(address, SIZE)

    def fetch():
        found = np.empty(SIZE, np.uint8)
        stream.download(found.ctypes.data, address, SIZE)
        stream.wait()
        return found

    yield address, fetch
    stream.wait()
    stream.close()
    device.free(address)


@pytest.mark.parametrize("seed", range(4))
def test_ranges_of_any_size_order_and_alignment_arrive(seed, files, memory):
    (address, fetch), rng = memory, np.random.default_rng(seed)
    expected, ranges, place, end, reports = np.zeros(SIZE, np.uint8), [], 0, 0, []
    for nbytes in rng.permutation([0, 0, 1, 15, 4095, 4096, 4097, 300_001, 1 << 20, 3_000_001, *range(100, 200)]):
        path = list(files)[int(rng.integers(8) == 0)]
        offset = min(rng.choice([end, end + 3, rng.integers(3_000_000)]), 3_000_001 - nbytes)
        place += rng.integers(3)
        expected[place : place + nbytes] = files[path][offset : offset + nbytes]
        ranges.append((path, offset, nbytes, address + place))
        place, end = place + nbytes, offset + nbytes
    cudaep.load_ranges(ranges, progress=lambda *report: reports.append(report))
    np.testing.assert_array_equal(fetch(), expected)
    assert reports[-1] == (sum(nbytes for _, _, nbytes, _ in ranges),) * 2


def test_bad_ranges_are_refused_before_any_is_loaded(files, memory):
    (address, fetch), path = memory, next(iter(files))
    for bad, error, message in [
        ((path, 3_000_000, 2, address + 100), cudaep.InputError, "past the end"),
        ((path, -1, 2, address + 100), cudaep.InputError, "not negative"),
        ((path, 0, 2.0, address + 100), cudaep.InputError, "whole numbers"),
        ((path, 0, 2), cudaep.InputError, "device address"),
        ((path, 0, 2, 0), cudaep.InputError, "device address"),
        ((path, 0, 2, address + 9), cudaep.InputError, "both be written"),
        ((path.parent / "absent", 0, 2, address + 100), cudaep.ModelError, "does not exist"),
        ((path.parent, 0, 2, address + 100), cudaep.ModelError, "not a regular file"),
    ]:
        with pytest.raises(error, match=message):
            cudaep.load_ranges([(path, 0, 10, address), bad])
    assert not fetch().any()


def test_cancelling_holds_with_nothing_to_read():
    cancel = threading.Event()
    cudaep.load_ranges([], cancel=cancel)
    cancel.set()
    with pytest.raises(cudaep.CancelledError):
        cudaep.load_ranges([], cancel=cancel)


def test_it_needs_neither_onnx_nor_sessions():
    code = "import sys, cudaep; cudaep.load_ranges([]); sys.exit(bool({'onnx', 'cudaep.session'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
