import gc

import pytest

import cudaep
import cudaep.device
from cudaep.device import open_device
from cudaep.device.emulator.device import Emulator
from tests.models import model


@pytest.fixture
def session():
    """Opens sessions of `tests.models.model`'s text, and closes them afterwards."""
    opened = []

    def make(text, initializers=None, **options):
        opened.append(cudaep.Session(model(text, **initializers or {}), **options))
        return opened[-1]

    yield make
    for each in opened:
        each.close()


@pytest.fixture
def emulator(monkeypatch):
    """A fresh emulator as the default device, for tests that count its calls or make them fail."""
    monkeypatch.setitem(cudaep.device._opened, "emulator", Emulator(capacity=256 << 20))
    monkeypatch.setenv("CUDAEP_DEVICE", "emulator")
    yield open_device("emulator")
    cudaep.clear_sessions()


@pytest.fixture
def stream(device):
    stream = open_device(device).stream()
    yield stream
    stream.wait()
    stream.close()


@pytest.fixture
def no_collector():
    """Whatever is freed in the test is then freed by its count of references."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()
