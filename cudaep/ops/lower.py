"""From a model's nodes to core values."""

from collections.abc import Mapping, Sequence

from cudaep import dtypes
from cudaep.cancellation import checkpoint
from cudaep.errors import InputError, ModelError, UnsupportedError
from cudaep.graph.model import Model, Node, Stored, all_nodes
from cudaep.ir import views
from cudaep.ir.fold import NeedsHostValues
from cudaep.ir.values import Value, credit
from cudaep.ops import registry


class Lowering:
    """One pass over the nodes. It goes on past a node that fails, so that one error can list them all."""

    def __init__(self, model: Model, constants: Mapping[str, Value], inputs: Mapping[str, Value]) -> None:
        self._model = model
        self._values = {**constants, **inputs}
        self._stored = dict(model.constants)
        self._refused: dict[tuple[str, str], list[Node]] = {}
        self._invalid = False
        self._misfit: InputError | None = None
        self._host_inputs: set[str] = set()

    def outputs(self) -> list[Value]:
        """Raises `InputError` where only these shapes are at fault, and `NeedsHostValues` to ask for more."""
        pending = list(reversed(self._model.nodes))
        while pending:
            checkpoint()
            node = pending.pop()
            try:
                pending += reversed(self._lower(node))
            except (UnsupportedError, ModelError) as error:
                reason = f"ONNX defines it by {node.op}, and there {error}" if node.within else str(error)
                self._refused.setdefault(((node.within or node).op, reason), []).append(node)
                self._invalid |= isinstance(error, ModelError)
            except InputError as error:
                self._misfit = self._misfit or InputError(f"{node}: {error}.")
            except NeedsHostValues as request:
                self._host_inputs |= request.names
        if self._refused:
            raise (ModelError if self._invalid else UnsupportedError)(self._report())
        if self._misfit:
            raise self._misfit
        if self._host_inputs:
            raise NeedsHostValues(frozenset(self._host_inputs))
        if missing := [info.name for info in self._model.outputs if info.name not in self._values]:
            raise UnsupportedError(f"output {missing[0]!r} is a constant of a type that is not supported.")
        return [self._values[info.name] for info in self._model.outputs]

    def _lower(self, node: Node) -> Sequence[Node]:
        """Returns the nodes that take its place, if any do."""
        if node.op == "Constant" and not node.domain:
            stored = self._stored[node.outputs[0]] = node.attributes["value"]
            if (constant := lower_constant(stored)) is not None:
                self._values[node.outputs[0]] = constant
            return ()
        operator = registry.find(node)
        for name in node.inputs:
            stored = self._stored.get(name)
            if stored and stored.dtype not in dtypes.STORED:
                raise UnsupportedError(f"it reads a constant of type {stored.dtype}, which is not supported")
        if any(name and name not in self._values for name in node.inputs):
            return ()  # it follows a node that failed
        results = operator(node, [self._values.get(name) for name in node.inputs])
        if isinstance(results, registry.Expansion):
            return results.nodes
        if any(node.outputs[len(results) :]):
            raise UnsupportedError(f"only its first {len(results)} of {len(node.outputs)} outputs can be computed")
        for name, value in zip(node.outputs, results, strict=False):
            credit(value, (node.within or node,))
            if name:
                self._values[name] = value
        return ()

    def _report(self) -> str:
        lines = [f"  {', '.join(map(str, nodes))}: {reason}." for (_, reason), nodes in self._refused.items()]
        count = sum(map(len, self._refused.values()))
        return "\n".join([
            f"{count} of the model's {sum(1 for _ in all_nodes(self._model.nodes))} nodes cannot run:",
            *lines,
            "Export the model with the operators in docs/operators.md, or cut these nodes off with "
            "onnx.utils.extract_model and run them elsewhere.",
        ])  # fmt: skip


def lower_constant(stored: Stored) -> Value | None:
    """None for a type that no operator takes."""
    return views.constant(stored) if stored.dtype in dtypes.STORED else None


def lower_constants(model: Model) -> dict[str, Value]:
    """These hold no symbolic size, so every lowering of the model can share them."""
    return {name: value for name, stored in model.constants.items() if (value := lower_constant(stored)) is not None}
