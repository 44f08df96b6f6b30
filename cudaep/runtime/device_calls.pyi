from typing import Any

from cudaep.device.interface import Device
from cudaep.runtime.arguments import Arguments
from cudaep.runtime.launcher import Launcher
from cudaep.runtime.plans import Plans

LEAST_REPEATS: int

class DeviceCalls:
    def __init__(self, roles: list[str], device: Device, plans: Plans, launcher: Launcher) -> None: ...
    def run(
        self, arguments: Arguments, wanted: dict[str, int], wants_all: bool, caller: int | None, warming: bool
    ) -> dict[str, Any]: ...
    def clear(self) -> None: ...
