"""What the driver's management library says of a GPU."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from uuid import UUID

import pynvml

from cudaep.errors import DeviceError


@functools.cache
def _handle(uuid: bytes) -> object:
    """By UUID, since CUDA_VISIBLE_DEVICES renumbers GPUs for CUDA alone."""
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{UUID(bytes=uuid)}")


def used_bytes(uuid: bytes) -> int:
    """By this process. In a container NVML knows processes by other numbers, and then it is the whole GPU's."""
    try:
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(_handle(uuid)):
            if process.pid == os.getpid() and process.usedGpuMemory:
                return int(process.usedGpuMemory)
        return int(pynvml.nvmlDeviceGetMemoryInfo(_handle(uuid), pynvml.nvmlMemory_v2).used)
    except pynvml.NVMLError as error:
        raise DeviceError(f"NVML could not measure the GPU's memory: {error}.") from error


_READINGS: dict[str, Callable[[object], float]] = {
    "memory_used_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).used,
    "memory_total_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total,
    "utilization_ratio": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    "temperature_celsius": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    "power_watts": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
}


def status(uuid: bytes) -> dict[str, float]:
    """Empty where NVML does not work."""
    readings = {}
    for name, read in _READINGS.items():
        with suppress(pynvml.NVMLError):
            readings[name] = read(_handle(uuid))
    return readings
