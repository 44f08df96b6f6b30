import contextlib
import mmap

import numpy as np
import pytest

from cudaep.device import open_device
from cudaep.plan.steps import Address, Given, Kernel


class Bench:
    """A device with a stream, and all that a test takes from it, to be given back afterwards."""

    def __init__(self, device, stack):
        self.device = device
        self._stack = stack
        self._operands = []
        self._given = {}
        self.stream = self.closing(device.stream())

    @staticmethod
    def kernel(parameters, body):
        """In `body`, `i` counts the threads of the grid."""
        source = f"""#include "primitives.cuh"
            extern "C" __global__ void probe({parameters}) {{
                start_next_kernel();
                wait_for_inputs();
                const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
                {body}
            }}"""
        return Kernel("probe", source)

    def closing(self, thing):
        self._stack.callback(thing.close)
        return thing

    def allocate(self, nbytes):
        address = self.device.allocate(nbytes)
        self._stack.callback(self.device.free, address)
        return address

    def pinned(self, values):
        """A page-locked copy, and the address at which kernels reach it."""
        array = np.ndarray(values.shape, values.dtype, mmap.mmap(-1, values.nbytes, mmap.MAP_PRIVATE))
        array[...] = values
        address = self.device.pin(array.ctypes.data, array.nbytes)
        self._stack.callback(lambda: self.device.unpin(array.ctypes.data))
        return array, address

    def put(self, values):
        values = np.ascontiguousarray(values)
        address = self.allocate(values.nbytes)
        self.stream.upload(address, values.ctypes.data, values.nbytes)
        self.stream.wait()
        return address

    def get(self, address, shape, dtype):
        values = np.empty(shape, dtype)
        self.stream.download(values.ctypes.data, address, values.nbytes)
        self.stream.wait()
        return values

    def at(self, address):
        self._given[str(address)] = address
        return Address(Given(str(address)))

    def program(self, *steps):
        def register(operand):
            self._operands.append(operand)
            return len(self._operands) - 1

        return self.closing(self.device.program(steps, register))

    def registers(self, **given):
        def value(operand):
            if isinstance(operand, Address):
                return value(operand.buffer) + operand.offset
            return (self._given | given)[operand.name] if isinstance(operand, Given) else operand

        return np.array([value(operand) for operand in self._operands], np.int64)

    def run(self, *steps):
        self.program(*steps).launch(self.stream, self.registers())
        self.stream.wait()


@pytest.fixture
def bench_on():
    with contextlib.ExitStack() as stack:
        devices = []

        def make(device):
            devices.append(device)
            return Bench(device, stack)

        yield make
        for device in devices:
            device.wait()


@pytest.fixture
def bench(bench_on, device):
    return bench_on(open_device(device))
