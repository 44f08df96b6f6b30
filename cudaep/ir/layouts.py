"""A guess at how a value will lie in memory, for those who must choose before the schedule does."""

from cudaep.ir.values import Conv, Value

NEAR = 64  # how many values back a convolution is looked for


def follows_convolution(x: Value, through: tuple[type[Value], ...] = (Value,)) -> bool:
    """Then it most likely lies with its channels last. Only speed depends on the answer."""
    seen = [x]
    for value in seen:
        if isinstance(value, Conv) or len(seen) > NEAR:
            return isinstance(value, Conv)
        seen += [operand for operand in value.inputs if operand.rank > 2 and isinstance(value, through)]
    return False
