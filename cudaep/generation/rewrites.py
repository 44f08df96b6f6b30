"""Changes to a decoder's graph that let a generator hold its cache. The logits stay the same."""

from dataclasses import replace

from cudaep import dtypes
from cudaep.dtypes import DType
from cudaep.generation.decoder import IS_LONG, RAGGED, SAME_NUMBERS, Wiring, may_be_past, presents_of
from cudaep.generation.parts import Parts
from cudaep.graph.model import Model, Node, TensorInfo
from cudaep.graph.tensors import dtype_of

_BIAS = 10
_MEASURES = SAME_NUMBERS | {"Shape", "Gather", "ReduceSum", "ReduceMax"}
_ROTATING = frozenset({RAGGED, "RotaryEmbedding"})


def prepared(parts: Parts) -> Parts:
    step, switch = _with_a_switch(_without_cache_casts(_with_whole_caches(parts.step)))
    return replace(parts, step=step, switch=switch)


def _with_whole_caches(model: Model) -> Model:
    """A cache that evicts gives the same logits as one that does not, and only the latter has prefixes to reuse."""

    def whole(node: Node) -> Node:
        if node.op != RAGGED or any(node.inputs[_BIAS : _BIAS + 1]):  # a bias has a column for each row of the cache
            return node
        return replace(node, attributes={k: v for k, v in node.attributes.items() if k != "sliding_window_cache"})

    return replace(model, nodes=tuple(map(whole, model.nodes)))


def _producers(model: Model) -> dict[str, Node]:
    return {name: node for node in model.nodes for name in node.outputs if name}


def _without_cache_casts(model: Model) -> Model:
    """Tracing leaves casts that change nothing, and a float16 model may hand its cache over in float32."""
    producers = _producers(model)

    def uncast(name: str) -> tuple[str, list[DType | None]]:
        """What it is a copy of, and the types on the way, the last first."""
        types = []
        while (node := producers.get(name)) and node.op in ("Cast", "Identity") and node.inputs:
            types += [dtype_of(node.attributes.get("to", 0))] * (node.op == "Cast")
            name = node.inputs[0]
        return name, types

    inputs, outputs, nodes = {info.name: info for info in model.inputs}, list(model.outputs), list(model.nodes)
    given = {name: (at, types) for at, info in enumerate(outputs) for name, types in [uncast(info.name)]}
    for place, node in enumerate(model.nodes):
        presents = [name for name in presents_of(node) if name in given]
        for index, (name, types) in enumerate(map(uncast, node.inputs) if presents else ()):
            if name not in inputs or not may_be_past(inputs[name], node, index):
                continue
            dtype = [*types, inputs[name].dtype][0]
            passed = {*types, inputs[name].dtype, *(each for present in presents for each in given[present][1])}
            if dtype in (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32) and passed <= {dtype, dtypes.FLOAT32}:
                inputs[name], reads = replace(inputs[name], dtype=dtype), nodes[place].inputs
                nodes[place] = replace(node, inputs=(*reads[:index], name, *reads[index + 1 :]))
                for present in presents:
                    outputs[given[present][0]] = replace(outputs[given[present][0]], name=present, dtype=dtype)
    return replace(model, inputs=tuple(inputs.values()), outputs=tuple(outputs), nodes=tuple(nodes))


def _with_a_switch(model: Model) -> tuple[Model, int | None]:
    """LongRoPE takes other rotary tables for a sequence of more than so many tokens, and then for all of its keys.

    A step may be a part of a prompt, so its own length cannot tell. The choice becomes an input.
    """
    choices = [node for node in model.nodes if node.op == "If" and node.inputs]
    if not choices:
        return model, None
    producers, wiring = _producers(model), Wiring(model)
    for choice in choices:
        test = producers.get(choice.inputs[0])
        users = {user.op for name in choice.outputs for user, _ in wiring.readers(name)}
        if not (test and test.op == "Greater" and len(test.inputs) == 2 and users and users <= _ROTATING):
            continue
        length, bound = test.inputs[0], model.constants.get(test.inputs[1])
        while (node := producers.get(length)) and node.op in _MEASURES and node.inputs:
            length = node.inputs[0]
        is_length = length not in producers and ("mask" in length or "total" in length)
        if is_length and bound and bound.dtype in dtypes.SIGNED and bound.nbytes == bound.dtype.itemsize:
            told = replace(test, op="Identity", inputs=(IS_LONG,))
            nodes = tuple(told if node is test else node for node in model.nodes)
            inputs = (*model.inputs, TensorInfo(IS_LONG, dtypes.BOOL, ()))
            return replace(model, inputs=inputs, nodes=nodes), int(bound.read().item())
    return model, None
