"""`cudaep inspect`. It plans as for an H100, and opens no device."""

import argparse
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from cudaep.cli.inputs import shapes_of
from cudaep.cli.models import locate, options_of
from cudaep.cli.output import FAILED, OK, as_json, print_lines, print_table
from cudaep.device.emulator.device import H100, Emulator
from cudaep.device.emulator.memory import GRANULE
from cudaep.errors import ModelError, OptionError, UnsupportedError
from cudaep.graph.model import Model, TensorInfo, all_nodes
from cudaep.graph.read import open_model
from cudaep.ir.fold import NeedsHostValues
from cudaep.ir.needs import NeedsSeams
from cudaep.memory.host import pinning_limit
from cudaep.options import Options
from cudaep.plan.plan import Plan
from cudaep.plan.sizes import hint, hints, round_up
from cudaep.residency.placement import Demand, Place, consult
from cudaep.residency.policy import by_bytes
from cudaep.residency.uses import uses_of
from cudaep.runtime.feeds import FeedReader, spelled_shape
from cudaep.runtime.planner import Example, Planner
from cudaep.runtime.recipe import model_name
from cudaep.units import size

_UNLIMITED = 1 << 60
_LISTED_TENSORS = 12


def _described(infos: Sequence[TensorInfo]) -> list[dict[str, Any]]:
    return [{"name": info.name, "dtype": str(info.dtype or info.kind), "shape": info.shape} for info in infos]


def _plan(model: Model, options: Options, arguments: argparse.Namespace) -> tuple[list[Example], Plan] | None:
    """None if what it needs depends on values."""
    planner = Planner(model, H100, options.allow_tf32, fallback=options.host_fallback)
    shapes_of(arguments, model.inputs, {}, ())  # a wrong name is refused even where no plan can be made
    try:
        nominal = planner.try_out()
        if not (arguments.dim or arguments.shape):
            return nominal
        shapes = shapes_of(arguments, model.inputs, {}, [example.shape for example in nominal[0]] if nominal else ())
        switches = [example.contents for example in nominal[0]] if nominal else [None] * len(shapes)
        examples = list(map(Example, shapes.values(), switches))
        pairs = zip(model.inputs, examples, strict=True)
        FeedReader(model, Emulator()).check([np.broadcast_to(np.zeros((), i.dtype), e.shape) for i, e in pairs])
        return examples, planner.plan(examples)
    except (NeedsSeams, NeedsHostValues):
        return None


def _memory(model: Model, examples: list[Example], plan: Plan, options: Options) -> dict[str, Any]:
    inputs = [(info.dtype, example.shape) for info, example in zip(model.inputs, examples, strict=True)]
    arrays = sum(math.prod(hints(shape)) * dtype.itemsize for dtype, shape in (*inputs, *plan.outputs) if dtype)
    activations = round_up(hint(plan.scratch_bytes) + arrays, GRANULE)
    host_limit, runs = pinning_limit(options), [uses_of(plan.steps)]

    def demand(limit: int) -> Demand:
        room = max(limit - activations, 0) // GRANULE * GRANULE
        return Demand(runs, room, host_limit)

    def needed(limit: int) -> int:
        return round_up(consult(by_bytes, demand(limit)).device_bytes, GRANULE) + activations

    limit = options.limit_bytes(_UNLIMITED)
    asked = demand(limit or _UNLIMITED)
    placement = consult(by_bytes, asked)
    return {
        "shapes": {info.name: example.shape for info, example in zip(model.inputs, examples, strict=True)},
        "activation_bytes": activations,
        "resident_bytes": needed(_UNLIMITED),
        "least_bytes": needed(0),
        "limit_bytes": limit,
        "fits": limit is None or needed(limit) <= limit,
        "ring_bytes": placement.ring_bytes,
        "placed_bytes": {place.value: placement.nbytes(place) for place in Place},
        "weights": [
            {"name": uses[0].name, "bytes": weight.nbytes, "place": placement.places[weight].value}
            for weight, uses in asked.uses.items()
        ],
    }


def _print_tensors(title: str, tensors: list[dict[str, Any]]) -> None:
    print(f"\n{title}")
    rows = [
        (each["name"], each["dtype"], "any rank" if each["shape"] is None else spelled_shape(each["shape"]))
        for each in tensors[:_LISTED_TENSORS]
    ]
    print_table(rows, "  ")
    if len(tensors) > len(rows):
        print(f"  and {len(tensors) - len(rows)} more, which --json lists")


def _print_memory(memory: dict[str, Any], each_weight: bool) -> None:
    shapes = ", ".join(f"{name} {spelled_shape(shape)}" for name, shape in list(memory["shapes"].items())[:3])
    print_lines(f"\nDevice memory, estimated{f' for {shapes}' if shapes else ''}")
    rows = [
        ("with all weights kept", size(memory["resident_bytes"])),
        ("of which activations", size(memory["activation_bytes"])),
        ("at least, with paging", size(memory["least_bytes"])),
    ]
    print_table(rows, "  ")
    if not memory["fits"]:
        print(f"\nIt does not fit a limit of {size(memory['limit_bytes'])}.")
    elif memory["limit_bytes"]:
        print(f"\nWeights under a limit of {size(memory['limit_bytes'])}")
        placed = {**memory["placed_bytes"], "ring": memory["ring_bytes"]}
        print_table([(place, size(nbytes)) for place, nbytes in placed.items() if nbytes], "  ")
    if each_weight:
        print("\nEach weight, in order of use")
        print_table([(each["place"], size(each["bytes"]), each["name"]) for each in memory["weights"]], "  ")


def command(arguments: argparse.Namespace) -> int:
    options = Options.of(options_of(arguments))
    if str(options.memory_limit).strip().endswith("%"):
        raise OptionError(f"--memory-limit {options.memory_limit} needs a GPU to take a share of. Give a size.")
    path, problem, memory = locate(arguments), None, None
    with closing(open_model(path)) as source:
        model = source.model
        try:
            if planned := _plan(model, options, arguments):
                memory = _memory(model, *planned, options)
        except (UnsupportedError, ModelError) as error:
            problem = str(error)
    operators = Counter(f"{node.domain}.{node.op}".lstrip(".") for node in all_nodes(model.nodes))
    result: dict[str, Any] = {
        "model": model_name(path),
        "inputs": _described(model.inputs),
        "outputs": _described(model.outputs),
        "operators": dict(operators.most_common()),
        "weight_bytes": sum(stored.nbytes for stored in model.stored),
        "problem": problem,
        "memory": memory,
    }
    if arguments.json:
        print(as_json(result))
    else:
        print_lines(f"{result['model']}: {operators.total():,} nodes, and {size(result['weight_bytes'])} of weights")
        _print_tensors("Inputs", result["inputs"])
        _print_tensors("Outputs", result["outputs"])
        print_lines("\nOperators\n  " + ", ".join(f"{count} {name}" for name, count in operators.most_common()))
        if memory:
            _print_memory(memory, arguments.weights)
        elif not problem:
            print("\nThe memory that it needs beside its weights depends on the inputs.")
            sizes = "" if arguments.dim or arguments.shape else "Give their sizes with --dim or --shape. "
            print(f"{sizes}Where their values matter, `cudaep bench` measures it.")
        print_lines(f"\n{problem or 'No node is refused.'}")
    return FAILED if problem or (memory and not memory["fits"]) else OK
