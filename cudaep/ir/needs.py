"""How an operator asks for numbers that the host does not have."""

from cudaep.ir.values import Value


class NeedsValue(Exception):
    """A shape or a branch depends on what `value` holds: lower the node again once that has been read."""

    def __init__(self, value: Value, role: str) -> None:
        self.value, self.role = value, role
