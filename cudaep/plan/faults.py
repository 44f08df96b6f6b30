"""What a kernel's report of a bad index means."""

from cudaep.errors import InputError
from cudaep.graph.model import Node
from cudaep.plan.sizes import Dim, spell

CODE_BITS = 20  # as checked_index in kernels/rows.cuh packs them


class Faults:
    """One table serves all of a session's plans, since a fault may be found after the next call has begun."""

    def __init__(self) -> None:
        self.codes: dict[tuple[str, str], int] = {}

    def code(self, origins: tuple[Node, ...], size: Dim) -> int:
        return self.codes.setdefault((", ".join(map(str, origins)), spell(size)), len(self.codes) + 1)

    def error(self, report: int) -> InputError:
        index, code = divmod(report, 1 << CODE_BITS)
        node, size = list(self.codes)[code - 1]
        return InputError(f"{node}: index {index} is out of range for an axis of size {size}.")
