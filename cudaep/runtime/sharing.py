"""What all sessions of the process may hold together on one device, and what they do."""

from dataclasses import dataclass

from cudaep.device import open_device
from cudaep.device.interface import Device
from cudaep.memory.governor import Tier, governor_for
from cudaep.memory.landlord import landlord_for
from cudaep.options import Options
from cudaep.runtime import process


@dataclass(frozen=True)
class MemoryUsage:
    """Weights that sessions share count once, and arrays that they returned not at all."""

    limit: int | None
    device_bytes: int
    peak_device_bytes: int  # since the limit was last set
    pinned_bytes: int


def _open(options: Options) -> Device:
    process.claim()
    return open_device(options.device)


def set_memory_limit(memory_limit: int | str | None, device: str | None = None) -> None:
    """One limit for all sessions and generators, those that are open too. It holds when this returns."""
    options = Options.of({"memory_limit": memory_limit, "device": device})
    opened = _open(options)
    landlord_for(opened).set_limit(options.limit_bytes(opened.memory_info()[1]))


def memory_usage(device: str | None = None) -> MemoryUsage:
    governor = governor_for(_open(Options.of({"device": device})))
    return MemoryUsage(governor.limit, governor.charged(), governor.peak, governor.held(Tier.PINNED))
