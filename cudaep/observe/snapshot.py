"""The metrics of every open session, and of every device in use, as plain data."""

from typing import Any

from cudaep.device import opened_devices
from cudaep.device.interface import Device
from cudaep.memory.governor import Account, Governor, Role, Tier, governor_for
from cudaep.observe.opened import Observed, opened


def held_by_role(ledger: Account | Governor) -> dict[str, dict[str, int]]:
    """Bytes by tier, and then by role."""
    return {tier.value: {role.name.lower(): ledger.held(tier, role) for role in Role} for tier in Tier}


def of_session(observed: Observed) -> dict[str, Any]:
    """All but its metrics."""
    holder = observed._holder
    return {
        "name": observed.name,
        "number": observed.number,
        "device": holder.device.name,
        "limit_bytes": holder.account.limit,
        "held_bytes": held_by_role(holder.account),
    }


def of_device(device: Device) -> dict[str, Any]:
    governor = governor_for(device)
    return {
        "device": device.name,
        "description": device.description,
        "limit_bytes": governor.limit,
        "held_bytes": held_by_role(governor),
        "nvml": device.status(),
    }


def metrics() -> dict[str, list[dict[str, Any]]]:
    """For `json.dumps`. It waits for each session's call in progress, and opens no device."""
    return {
        "sessions": [of_session(observed) | {"metrics": observed.metrics().as_dict()} for observed in opened()],
        "devices": [of_device(device) for device in opened_devices()],
    }
