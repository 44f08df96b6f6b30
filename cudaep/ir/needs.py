"""How an operator asks for numbers that the host does not have."""

from cudaep.errors import UnsupportedError
from cudaep.ir.values import Value


class NeedsSeams(UnsupportedError):
    """The model is no single plan."""


class NeedsValue(Exception):
    """A shape or a branch depends on what `value` holds: lower the node again once that has been read."""

    def __init__(self, value: Value, role: str) -> None:
        self.value, self.role = value, role
