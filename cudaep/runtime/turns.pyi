import threading
from typing import Any

from cudaep.memory.tenant import Tenant

class Turns:
    _engine: Any
    _lock: threading.RLock
    _tenant: Tenant
    _closed: bool
    def _take_turns(self, engine: object, lock: threading.RLock, tenant: Tenant) -> None: ...
    def _turn(self) -> threading.RLock: ...
    def _awake(self) -> Any:
        """The engine. Within a turn, for a call that runs the model."""

    def _run(self, inputs: object, outputs: object, out: object, stream: object) -> dict[str, Any]:
        """A session's call, in its turn."""
