"""The generated kernel that reads a product's result, as that product would run it."""

from cudaep.kernels.expression import Affine, Expression, Load, moved, parts, reshaped
from cudaep.kernels.generator import Generated
from cudaep.kernels.tiling import memory_order
from cudaep.plan.sizes import Shape
from cudaep.plan.steps import Buffer


def over_matrix(reader: Generated, result: Buffer, shape: Shape) -> tuple[Expression, Load] | None:
    """Its root and its output over the rows and columns of `result`, whichever order its own axes have."""
    loads = [part for part in parts(reader.root) if isinstance(part, Load) and part.buffer is result]
    if not loads:
        return None
    order = memory_order(loads[0].at.strides, range(len(reader.shape)))

    def turned(expression: Expression) -> Expression | None:
        ordered = moved(expression, lambda at: Affine(at.offset, tuple(at.strides[axis] for axis in order)))
        return reshaped(ordered, tuple(reader.shape[axis] for axis in order), shape)

    root, out = turned(reader.root), turned(reader.out)
    return (root, out) if root is not None and isinstance(out, Load) else None
