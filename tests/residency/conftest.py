import gc
from contextlib import ExitStack

import pytest

import cudaep.device
from cudaep.device import open_device
from cudaep.device.emulator.device import Emulator
from cudaep.memory import arena
from cudaep.residency import heaps
from tests.residency.crowd import Saved


@pytest.fixture
def emulator(monkeypatch):
    """Makes a fresh emulator the default device."""

    def make(**options):
        monkeypatch.setitem(cudaep.device._opened, "emulator", Emulator(**options))
        monkeypatch.setenv("CUDAEP_DEVICE", "emulator")
        return open_device("emulator")

    return make


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crowd")
    return [Saved(folder, seed) for seed in range(4)]


@pytest.fixture
def opened(monkeypatch):
    """Opens sessions, with small heaps and handles. Afterwards it closes them and lifts the process's limit."""
    monkeypatch.setattr(heaps, "HEAP_BYTES", 4 << 20)
    monkeypatch.setattr(arena, "_LARGEST_HANDLE", 2 << 20)
    gc.collect()  # other tests' sessions
    cudaep.clear_sessions()
    with ExitStack() as stack:
        stack.callback(cudaep.set_memory_limit, None)
        yield lambda graph, kind=cudaep.Session, **options: stack.enter_context(
            kind(getattr(graph, "path", graph), **options)
        )
