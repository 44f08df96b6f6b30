"""Seeded damage to a model's nodes, attributes, types and constants. `python -m` it for a long run."""

import collections
import pickle
import random
import signal
import sys
import traceback
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

import cudaep
from cudaep.graph.read import open_model
from cudaep.plan.traits import Traits
from cudaep.runtime.planner import Planner
from tests.conformance.cases import all_cases

INTEGERS = 0, 1, -1, 2, 3, -2, 7, -9, 255, 1 << 20, (1 << 31) - 1, 1 << 40, (1 << 63) - 1, -(1 << 63)
FLOATS = 0.0, -1.0, 1e38, 1e-40, float("inf"), float("nan")
HOSTILE = '"}; */ hostile_name {0} \\'
SECONDS = 5


def seeds():
    """One model of each of ONNX's node tests, with its integer inputs as constants."""
    for case in all_cases():
        if case.counted and "_expanded" not in case.name:
            yield case


def _load(case):
    proto, ((inputs, _), *_) = pickle.loads(case.pickled)
    for info, given in list(zip(proto.graph.input, inputs, strict=True)):
        if isinstance(given, np.ndarray | np.generic) and (given.dtype.kind == "i" or given.size < 9):
            proto.graph.initializer.append(numpy_helper.from_array(np.asarray(given), info.name))
            proto.graph.input.remove(info)
    return proto


def _resized(rng, sizes):
    sizes = list(sizes)
    match rng.randrange(3):
        case 0 if sizes:
            sizes.pop(rng.randrange(len(sizes)))
        case 1 if sizes:
            sizes[rng.randrange(len(sizes))] = rng.choice((0, 1, 2, 5))
        case _:
            sizes.insert(rng.randint(0, len(sizes)), rng.choice((0, 1, 3)))
    return sizes


def _attribute(rng, graph):
    node = rng.choice(graph.node)
    declared = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    kinds = {name: int(each.type) for name, each in declared.items()} | {a.name: a.type for a in node.attribute}
    if not kinds:
        return
    name = rng.choice(sorted(kinds))
    old = next((each for each in node.attribute if each.name == name), None) or node.attribute.add(name=name)
    old.type = kinds[name]
    if old.type == AttributeProto.INT:
        old.i = rng.choice(INTEGERS)
    elif old.type == AttributeProto.FLOAT:
        old.f = rng.choice(FLOATS)
    elif old.type == AttributeProto.STRING:
        old.s = rng.choice((b"", b"\xff", HOSTILE.encode()))
    elif old.type == AttributeProto.INTS and old.ints and rng.random() < 0.6:
        old.ints[rng.randrange(len(old.ints))] = rng.choice(INTEGERS)
    elif old.type == AttributeProto.INTS:
        old.ints[:] = _resized(rng, old.ints)


def _input(rng, graph):
    if graph.input:
        kind = rng.choice(graph.input).type.tensor_type
        if rng.random() < 0.3:
            kind.elem_type = rng.randint(1, 24)
        else:
            sizes = _resized(rng, (dim.dim_value for dim in kind.shape.dim))
            del kind.shape.dim[:]
            for size in sizes:
                kind.shape.dim.add(dim_value=size)


def _constant(rng, graph):
    if graph.initializer:
        tensor = rng.choice(graph.initializer)
        array = numpy_helper.to_array(tensor).copy()
        if array.size and rng.random() < 0.6:
            array.flat[rng.randrange(array.size)] = np.array(
                rng.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)
            ).astype(array.dtype)
        elif rng.random() < 0.3:
            array = array.astype(rng.choice((np.float32, np.int64, np.uint8, np.bool_)))
        else:
            array = np.resize(array, _resized(rng, array.shape))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _wiring(rng, graph):
    node = rng.choice(graph.node)
    if node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice(["", *node.input])


def mutated(case, seed):
    rng, proto = random.Random(f"{case.name} {seed}"), _load(case)
    with np.errstate(all="ignore"):
        for change in rng.choices((_attribute, _input, _constant, _wiring), (3, 3, 3, 1), k=rng.randint(1, 2)):
            change(rng, proto.graph)
    for node in proto.graph.node:
        node.name = HOSTILE
    return proto


def _too_slow(*_):
    raise TimeoutError(f"planning took over {SECONDS} s of the processor")


def plan(proto):
    """Gets a plan whose kernels hold none of the model's text, or one of our errors."""
    before = signal.signal(signal.SIGVTALRM, _too_slow)
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
    try:
        with closing(open_model(proto, None)) as source:
            found = Planner(source.model, Traits(90, 132, 227 << 10), tf32=False).try_out()
    except cudaep.Error:
        return
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    for step in found[1].steps if found else ():
        assert "hostile_name" not in getattr(getattr(step, "kernel", None), "source", "")


if __name__ == "__main__":
    failures = collections.defaultdict(list)
    for seed in range(*map(int, sys.argv[1:])):
        for case in seeds():
            proto = mutated(case, seed)
            try:
                plan(proto)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                own = [f"{Path(each.filename).name}:{each.lineno}" for each in frames if "/cudaep/" in each.filename]
                failures[" ".join(own[-2:]), type(error).__name__].append(f"{case.name} {seed}: {error!s:.80}")
    for (place, kind), found in sorted(failures.items()):
        print(len(found), place, kind, found[0])
