from typing import Any

from cudaep.device.interface import Device
from cudaep.runtime.arguments import Arguments, Collector
from cudaep.runtime.launcher import Launcher
from cudaep.runtime.plans import Plans

LEAST_REPEATS: int

class DeviceCalls:
    def __init__(
        self, names: list[str], collector: Collector, device: Device, plans: Plans, launcher: Launcher
    ) -> None: ...
    def repeat(self, inputs: object, selection: object, out: object) -> dict[str, Any] | None:
        """Makes the call if its arrays are just as in the latest one, and so need no checks. Otherwise None."""

    def run(
        self, arguments: Arguments, wanted: dict[str, int], wants_all: bool, caller: int | None, warming: bool
    ) -> dict[str, Any]: ...
    def clear(self) -> None: ...
