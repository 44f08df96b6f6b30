"""If, whose chosen branch takes its place."""

from cudaep import dtypes
from cudaep.errors import InputError, ModelError
from cudaep.graph.inline import inlined
from cudaep.graph.model import Node, Subgraph
from cudaep.ir.compute import require
from cudaep.ir.fold import contents
from cudaep.ir.values import Value
from cudaep.ops.registry import Expansion, operator
from cudaep.plan.sizes import hints


def truth(condition: Value) -> bool:
    require(condition, frozenset({dtypes.BOOL}))
    if condition.size != 1:
        raise InputError(f"its condition has the shape {hints(condition.shape)}, where one element is needed")
    return bool(contents(condition, "condition").item())


@operator("If")
def if_(condition: Value, *, node: Node, then_branch: Subgraph, else_branch: Subgraph) -> Expansion:
    if any(branch.inputs or len(branch.outputs) != len(node.outputs) for branch in (then_branch, else_branch)):
        raise ModelError(f"each of its branches must have no inputs, and {len(node.outputs)} outputs")
    return Expansion(inlined(then_branch if truth(condition) else else_branch, (), node.outputs, node.scope))
