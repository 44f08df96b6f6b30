"""If, Loop and Scan. Where the host knows which nodes will run, those take their place."""

from collections.abc import Mapping, Sequence

from cudaep import dtypes
from cudaep.errors import InputError, ModelError, UnsupportedError
from cudaep.graph.inline import inlined
from cudaep.graph.model import Node, Subgraph, TensorInfo
from cudaep.ir.compute import require
from cudaep.ir.fold import contents
from cudaep.ir.values import Known, Value
from cudaep.ir.views import move_axis, normalize_axis
from cudaep.ops.registry import OWN_DOMAIN, Expansion, Handover, operator
from cudaep.ops.writer import Writer
from cudaep.plan.sizes import Size, hints

UNROLLED_TRIPS = 64
UNROLLED_NODES = 4096
STRIDE = 16  # trips in one graph of a longer loop, whose small body takes less time than the host's turn
STRIDE_NODES = 1024


def _single(value: Value, dtype: dtypes.DType, role: str) -> None:
    require(value, frozenset({dtype}))
    if value.size != 1:
        raise InputError(f"its {role} has the shape {hints(value.shape)}, where one element is needed")


@operator("If")
def if_(condition: Value, *, node: Node, then_branch: Subgraph, else_branch: Subgraph) -> Expansion:
    if any(branch.inputs or len(branch.outputs) != len(node.outputs) for branch in (then_branch, else_branch)):
        raise ModelError(f"each of its branches must have no inputs, and {len(node.outputs)} outputs")
    _single(condition, dtypes.BOOL, "condition")
    branch, label = (then_branch, "then") if contents(condition, "condition").item() else (else_branch, "else")
    return Expansion(inlined(branch, (), node.outputs, f"{node.scope}\0{label}"))


def _is_true(value: Value) -> bool:
    return (
        isinstance(value, Known) and value.array.size == 1 and value.array.dtype != object and bool(value.array.item())
    )


def _never_breaks(body: Subgraph, values: Mapping[str, Value]) -> bool:
    name = body.outputs[0].name
    for node in reversed(body.nodes):
        if name in node.outputs and node.op == "Constant":
            return bool(node.attributes["value"].nbytes == 1 and node.attributes["value"].read().item())
        if name in node.outputs and node.op in ("Identity", "Cast"):
            name = node.inputs[0]
    return name == body.inputs[1].name or (name in body.captured and _is_true(values[body.captured[name]]))


def _most_nodes(graph: Subgraph) -> int:
    """If its own loops were unrolled too."""
    return len(graph.nodes) + sum(
        _most_nodes(inner) * (1 if node.op == "If" else UNROLLED_TRIPS)
        for node in graph.nodes
        for inner in node.subgraphs
    )


@operator("Loop", structures=True)
def loop(
    most: Value | None = None,
    condition: Value | None = None,
    *carried: Value,
    node: Node,
    values: Mapping[str, Value],
    body: Subgraph,
) -> Expansion | Handover:
    count = len(carried)
    if len(body.inputs) != 2 + count or not count <= len(node.outputs) == len(body.outputs) - 1:
        raise ModelError(f"its body must have {2 + count} inputs and {len(node.outputs) + 1} outputs")
    if most is not None:
        _single(most, dtypes.INT64, "trip count")
    if condition is not None:
        _single(condition, dtypes.BOOL, "condition")
    if not ((condition is None or _is_true(condition)) and _never_breaks(body, values)):
        return Handover("the host runs its body until the condition fails")
    if most is None:
        raise ModelError("it has no trip count, and its condition always holds, so it would never end")
    nodes = 1 + _most_nodes(body)
    stride = STRIDE if STRIDE * nodes <= STRIDE_NODES else 1
    if not isinstance(most, Known) or isinstance(trips := most.array.item(), Size):
        return Handover("the host runs its body, since the trip count varies", stride=stride)
    if not 0 < trips <= min(UNROLLED_TRIPS, UNROLLED_NODES // nodes):
        return Handover(f"the host runs its body, since {trips} trips are not unrolled", stride=stride)
    # With seams in its body, each mix of what the trips do there would be a plan.
    otherwise = Handover("the host runs its body, which has seams of its own", stride=1)
    return Expansion(unrolled(node, node.scope, trips, "", node.inputs[2:], node.outputs), otherwise)


def unrolled(
    node: Node, scope: str, trips: int, first: str, state: Sequence[str], outputs: Sequence[str]
) -> list[Node]:
    """So many trips of a loop that never breaks. `first` holds the number of the first, unless that is 0."""
    new, body = Writer(node, scope), node.attributes["body"]
    read = {name for inner in body.nodes for name in inner.reads} | {info.name for info in body.outputs}
    counts = body.inputs[0].name in read
    rows: list[list[str]] = []
    for trip in range(trips):
        own = f"{scope}\0trip {trip}"
        results = [f"{own} {index}" for index in range(len(outputs))]
        number = new.add("Add", first, new.constant(trip)) if first and counts else new.constant(trip)
        inputs = [number, new.constant(True), *state]
        new.nodes += inlined(body, inputs, ["", *results], own)
        state = results[: len(state)]
        rows.append([new.add("Unsqueeze", name, axes=(0,)) for name in results[len(state) :]])
    for name, last in zip(outputs, state, strict=False):
        if name:
            new.add("Identity", last, to=[name])
    for name, *column in zip(outputs[len(state) :], *rows, strict=True):
        if name:
            new.add("Concat", *column, to=[name], axis=0)
    return new.nodes


@operator("MoveFirstAxis", OWN_DOMAIN)
def move_first_axis(x: Value, *, to_axis: int) -> Value:
    return move_axis(x, 0, normalize_axis(to_axis, x.rank))


@operator("Scan")
def scan(
    first: Value | None = None,
    *rest: Value,
    node: Node,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Expansion:
    """As a Loop, whose body first picks its rows."""
    if node.opset < 9:
        if first is not None:
            raise UnsupportedError("sequence_lens is not supported. Convert the model to opset 9 or later")
        return Expansion([_over_the_batch(node, body, num_scan_inputs, directions)])
    states = len(node.inputs) - num_scan_inputs
    if first is None or not 0 <= states < len(node.inputs) or len(body.inputs) != len(node.inputs):
        raise ModelError(f"num_scan_inputs={num_scan_inputs} and its body do not fit its {len(node.inputs)} inputs")
    if not states <= len(node.outputs) == len(body.outputs):
        raise ModelError(f"its body must have {len(node.outputs)} outputs, and at least one for each state")
    scanned, gathered = [first, *rest][states:], node.outputs[states:]
    axes, backwards = (_each(given, len(scanned)) for given in (scan_input_axes, scan_input_directions))
    axes = [normalize_axis(axis, x.rank) for axis, x in zip(axes, scanned, strict=True)]
    lengths = [x.shape[axis] for x, axis in zip(scanned, axes, strict=True)]
    if any(length != lengths[0] for length in lengths):
        raise InputError(f"the inputs that it scans have the unequal lengths {hints(lengths)}")

    outer, inner = Writer(node, node.scope), Writer(node, "\0scan")
    captured = dict(body.captured)
    trip, going = (TensorInfo(f"\0{name}", None, ()) for name in ("trip", "going"))
    for info, name, axis, backward in zip(body.inputs[states:], node.inputs[states:], axes, backwards, strict=True):
        captured[f"\0{info.name} whole"] = outer.reversed(name, axis) if backward else name
        inner.add("Gather", f"\0{info.name} whole", trip.name, to=[info.name], axis=axis)
    nodes = (*inner.nodes, *body.nodes)
    looped = Subgraph((trip, going, *body.inputs[:states]), (going, *body.outputs), nodes, captured, body.opset)
    trips = outer.add("Gather", outer.add("Shape", node.inputs[states]), outer.constant(axes[0]))
    stacks = [name and f"{name}\0stacked" for name in gathered]
    outer.add("Loop", trips, "", *node.inputs[:states], to=[*node.outputs[:states], *stacks], body=looped)
    placed, prepended = (_each(given, len(gathered)) for given in (scan_output_axes, scan_output_directions))
    for name, stack, axis, backward in zip(gathered, stacks, placed, prepended, strict=True):
        if name:
            stack = outer.reversed(stack, 0) if backward else stack
            outer.add("MoveFirstAxis", stack, to=[name], domain=OWN_DOMAIN, to_axis=axis)
    return Expansion(outer.nodes)


def _each(given: Sequence[int], count: int) -> list[int]:
    if given and len(given) != count:
        raise ModelError(f"it has {len(given)} axes or directions, where {count} are needed")
    return list(given) or [0] * count


def _over_the_batch(node: Node, body: Subgraph, scanned: int, directions: Sequence[int]) -> Node:
    """Opset 8 gives every input and output a batch axis, so that is a scan around the later kind of scan."""
    inputs, outputs = (
        tuple(TensorInfo(f"\0{side} {index}", None, None) for index in range(count))
        for side, count in (("in", len(node.inputs) - 1), ("out", len(node.outputs)))
    )
    own = {name: name for name in body.captured}
    inner, outer = Writer(node, ""), Writer(node, "")
    inner.add(
        "Scan",
        *(info.name for info in inputs),
        to=[info.name for info in outputs],
        body=Subgraph(body.inputs, body.outputs, body.nodes, own, body.opset),
        num_scan_inputs=scanned,
        scan_input_directions=tuple(directions),
    )
    each = Subgraph(inputs, outputs, tuple(inner.nodes), body.captured, body.opset)
    outer.add("Scan", *node.inputs[1:], to=node.outputs, body=each, num_scan_inputs=len(inputs))
    return outer.nodes[0]
