"""From a model's nodes to core values."""

from collections.abc import Mapping, Sequence
from typing import Any

from cudaep import dtypes
from cudaep.cancellation import checkpoint
from cudaep.errors import InputError, ModelError, UnsupportedError
from cudaep.graph.limits import MOST_FOLDED_BYTES
from cudaep.graph.model import Model, Node, Stored, all_nodes
from cudaep.ir import views
from cudaep.ir.fold import FOLDED_ELEMENTS, NeedsHostValues
from cudaep.ir.needs import NeedsSeams, NeedsValue
from cudaep.ir.structures import kind_of
from cudaep.ir.values import Constant, Known, Value, credit
from cudaep.ops import reading, registry
from cudaep.ops.registry import Expansion, Handover

MOST_AXES = 32


def _is_constant(node: Node) -> bool:
    return node.op == "Constant" and not node.domain


class Lowering:
    """One pass over the nodes. It goes on past a node that fails or must wait, so that it finds them all."""

    def __init__(
        self, model: Model, constants: Mapping[str, Value], inputs: Mapping[str, Value], fallback: bool = False
    ) -> None:
        self._model, self._fallback = model, fallback
        self.values = {**constants, **inputs}
        self.done: list[Node] = []
        self.waiting: list[Node] = []  # for the host, or for a node that does
        self.host_inputs: set[str] = set()  # those that the host can read without running anything
        self.reads: list[tuple[Node, str, list[str]]] = []  # a node, what it needs, and its inputs which hold that
        self.handovers: list[tuple[Node, Handover]] = []
        self._refused: dict[tuple[str, str], list[Node]] = {}
        self._invalid = False
        self._folded_bytes = 0
        self._misfit: InputError | None = None

    def outputs(self) -> list[Value]:
        """Raises `InputError` where only these shapes are at fault, and `NeedsHostValues` to ask for more."""
        self.run(self._model.nodes)
        if waits := [node for node, *_ in (*self.reads, *self.handovers)]:
            raise NeedsSeams(f"{waits[0]} needs the host in the course of a run, which only a Session provides for.")
        if self.host_inputs:
            raise NeedsHostValues(frozenset(self.host_inputs))
        outputs = [self.values[info.name] for info in self._model.outputs]
        for info, value in zip(self._model.outputs, outputs, strict=True):
            if value.dtype not in dtypes.STORED:
                problem = UnsupportedError if isinstance(value, Constant) else NeedsSeams
                raise problem(f"output {info.name!r} is {kind_of(value)}, which is not supported.")
        return outputs

    def run(self, nodes: Sequence[Node]) -> None:
        self._lower_all(nodes)
        unchecked = self.waiting if nodes is self._model.nodes else ()  # a later segment has no new ones
        for node in (node for node in all_nodes(unchecked) if not _is_constant(node)):
            try:
                registry.find(node)
            except (UnsupportedError, ModelError) as error:
                if not self._falls_back(node, error):
                    self._refuse(node, error)
        if self._refused:
            raise (ModelError if self._invalid else UnsupportedError)(self._report())
        if self._misfit:
            raise self._misfit

    def _lower_all(self, nodes: Sequence[Node]) -> None:
        pending = list(reversed(nodes))
        while pending:
            checkpoint()
            node = pending.pop()
            try:
                pending += reversed(self._lower(node))
            except (UnsupportedError, ModelError) as error:
                self._refuse(node, error)
            except InputError as error:
                self._misfit = self._misfit or InputError(f"{node}: {error}.")
            if self._folded_bytes > MOST_FOLDED_BYTES:
                raise ModelError(
                    f"up to {node}, the model computes over {MOST_FOLDED_BYTES >> 20} MiB of small constants from "
                    "other constants. Fold them when exporting it."
                )

    def _lowers_at_once(self, nodes: Sequence[Node]) -> bool:
        """If not, it leaves no trace of them, but for the inputs that they ask the host to read."""
        lists: tuple[list[Any], ...] = self.done, self.waiting, self.reads, self.handovers
        lengths, known = list(map(len, lists)), len(self.values)
        self._lower_all(nodes)
        if len(self.waiting) == lengths[1]:
            return True
        for entries, length in zip(lists, lengths, strict=True):
            del entries[length:]
        while len(self.values) > known:
            self.values.popitem()
        return False

    def _lower(self, node: Node) -> Sequence[Node]:
        """Returns the nodes that take its place, if any do."""
        if not all(name in self.values for name in node.reads):
            self.waiting.append(node)
            return ()
        try:
            results = self._results(node)
        except UnsupportedError as error:
            if not self._falls_back(node, error):
                raise
            results = Handover(f"it runs on onnx.reference, since {error}", falls_back=True)
        except NeedsValue as need:
            self._wait_for(node, need)
            return ()
        if isinstance(results, Expansion):
            if results.otherwise is None:
                return results.nodes
            if self._lowers_at_once(results.nodes):
                return ()
            if self.host_inputs:  # with those it may
                self.waiting.append(node)
                return ()
            results = results.otherwise
        if isinstance(results, Handover):
            self.handovers.append((node, results))
            self.waiting.append(node)
            return ()
        for name, value in zip(node.outputs, results, strict=False):
            credit(value, (node.within or node,))
            if isinstance(value, Known):
                self._folded_bytes += value.array.nbytes
            if name:
                self.values.setdefault(name, value)  # the host may have read it in an earlier segment
        self.done.append(node)
        return ()

    def _results(self, node: Node) -> Sequence[Value] | Expansion | Handover:
        if _is_constant(node):
            return [lower_constant(node.attributes["value"])]
        operator = registry.find(node)
        inputs = [self.values.get(name) for name in node.inputs]
        for value in inputs:
            if value is not None and value.rank > MOST_AXES:
                raise UnsupportedError(f"it reads a tensor of {value.rank} axes, where up to {MOST_AXES} are supported")
            if value is not None and value.dtype not in dtypes.STORED:
                if node.op == "Identity":
                    return [value]
                if not operator.structures or isinstance(value, Constant):
                    raise UnsupportedError(f"it reads {kind_of(value)}, which is not supported")
        results = operator(node, inputs, self.values)
        if not isinstance(results, Expansion | Handover) and any(node.outputs[len(results) :]):
            raise UnsupportedError(f"only its first {len(results)} of {len(node.outputs)} outputs can be computed")
        return results

    def _wait_for(self, node: Node, need: NeedsValue) -> None:
        if sources := reading.host_sources(need.value) if node.domain != registry.OWN_DOMAIN else None:
            self.host_inputs |= sources
        elif names := reading.inputs_behind(need.value, node, self.values):
            self.reads.append((node, need.role, names))
        else:
            raise UnsupportedError(f"the host needs its {need.role}, and reads at most {FOLDED_ELEMENTS} numbers")
        self.waiting.append(node)

    def _falls_back(self, node: Node, error: Exception) -> bool:
        if not self._fallback or not isinstance(error, UnsupportedError):
            return False
        from cudaep.graph.reference import can_run  # onnx.reference is slow to import

        return can_run(node)

    def _refuse(self, node: Node, error: Exception) -> None:
        defined = node.within and node.domain != registry.OWN_DOMAIN
        reason = f"ONNX defines it by {node.op}, and there {error}" if defined else str(error)
        self._refused.setdefault(((node.within or node).op, reason), []).append(node)
        self._invalid |= isinstance(error, ModelError)

    def _report(self) -> str:
        named = {key: list(dict.fromkeys(map(str, nodes))) for key, nodes in self._refused.items()}
        lines = [f"  {', '.join(nodes)}: {reason}." for (_, reason), nodes in named.items()]
        count = len({node for nodes in named.values() for node in nodes})
        remedy = "Export the model with the operators in docs/operators.md, or see docs/custom-operators.md."
        if not self._fallback and not self._invalid:
            remedy += " Or pass host_fallback=True, to run those that onnx.reference has on the CPU."
        total = sum(1 for _ in all_nodes(self._model.nodes))
        return "\n".join([f"{count} of the model's {total} nodes cannot run:", *lines, remedy])


def lower_constant(stored: Stored) -> Value:
    return views.constant(stored) if stored.dtype in dtypes.STORED else Constant(stored.dtype, stored.shape, (), stored)


def lower_constants(model: Model) -> dict[str, Value]:
    """These hold no symbolic size, so every lowering of the model can share them."""
    return {name: lower_constant(stored) for name, stored in model.constants.items()}
