from typing import Any

from cudaep.device.interface import Device, Stream
from cudaep.dtypes import Array
from cudaep.memory.governor import Account
from cudaep.observe.metrics import Metrics
from cudaep.options import Options
from cudaep.plan.faults import Faults
from cudaep.residency.holder import Holder
from cudaep.residency.loader import Loader
from cudaep.runtime.capture import Capturer
from cudaep.runtime.copier import Copier
from cudaep.runtime.linked import Shaped
from cudaep.runtime.ordering import Ordering
from cudaep.runtime.route import Route, Routes

class Launcher:
    stream: Stream
    ordering: Ordering
    copier: Copier
    holder: Holder
    capturer: Capturer
    routes: Routes
    metrics: Metrics
    fault: memoryview[int]
    draws: memoryview[int]
    def __init__(
        self, device: Device, account: Account, loader: Loader, options: Options, faults: Faults, metrics: Metrics
    ) -> None: ...
    def expect(self, shaped: Shaped) -> None: ...
    def route(self, shaped: Shaped, ways: tuple[int, ...], signals: bool = False) -> Route: ...
    def launch(self, route: Route, feeds: list[Any], warming: bool) -> None: ...
    def fetch(self, shaped: Shaped, route: Route, feeds: list[Any], warming: bool) -> dict[int, Array]: ...
    def upload(self, target: int, array: Array) -> None: ...
    def wait(self) -> None: ...
    def raise_fault(self) -> None: ...
    def close(self) -> None: ...
