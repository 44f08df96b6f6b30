import pytest

import cudaep
import cudaep.generation.engine
from cudaep.device.emulator.device import Emulator


@pytest.fixture
def opened():
    """Opens generators, and closes them after the test."""
    generators = []

    def open_generator(graph, **options):
        generators.append(cudaep.Generator(graph, **options))
        return generators[-1]

    yield open_generator
    for generator in generators:
        generator.close()


@pytest.fixture
def emulator(monkeypatch):
    """Makes an emulator, on which the test's generators then run."""

    def make(**options):
        device = Emulator(**options)
        monkeypatch.setattr(cudaep.generation.engine, "open_device", lambda _: device)
        return device

    return make
