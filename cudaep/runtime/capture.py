"""What the `capture` option means."""

from cudaep import watch
from cudaep.device.interface import Graph, Program, Registers
from cudaep.errors import CaptureError
from cudaep.observe.metrics import Metrics
from cudaep.options import Options


class Capturer:
    def __init__(self, options: Options, metrics: Metrics) -> None:
        self.wanted, self._required = options.capture != "off", options.capture == "required"
        self._metrics = metrics
        self.fallback_reasons: set[str] = set()

    def capture(self, program: Program, registers: Registers) -> Graph | None:
        """None if the steps are to be launched one by one."""
        if not self.wanted:
            return None
        try:
            graph = program.capture(registers)
        except CaptureError as error:
            if str(error) not in self.fallback_reasons:
                watch.log.warning("not captured: %s", str(error))  # a kept record must not hold the call's arrays
            self.fallback_reasons.add(str(error))
            if self._required:
                raise CaptureError(f"{error} Pass capture='preferred' to launch them one by one.") from error
            return None
        self._metrics.captures += 1
        return graph
