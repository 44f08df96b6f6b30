"""Seeded damage to a model's nodes, attributes, types and constants. `python -m` it for a long run."""

import collections
import functools
import itertools
import os
import pickle
import random
import re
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
from tests.generation import decoders
from tests.reliability.isolation import isolated

INTEGERS = 0, 1, -1, 2, 3, -2, 7, -9, 255, 1 << 20, (1 << 31) - 1, 1 << 40, (1 << 63) - 1, -(1 << 63)
FLOATS = 0.0, -1.0, 1e38, 1e-40, float("inf"), float("nan")
HOSTILE = '"}; */ hostile_name {0} \\'
SECONDS = 5
RUN_BYTES = 12 << 20


def _node_test(case):
    proto, ((inputs, _), *_) = pickle.loads(case.pickled)
    arrays = (numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in inputs)
    return proto, {info.name: np.asarray(array) for info, array in zip(proto.graph.input, arrays, strict=True)}


def _decoder(form):
    graph = decoders.decoder(form, layers=1)
    return onnx.load_from_string(graph), decoders.feeds(graph, decoders.prompt_of(3))


def seeds():
    """By name, what makes a model and its inputs: ONNX's node tests, and our decoders."""
    cases = (case for case in all_cases() if case.counted and "_expanded" not in case.name)
    found = {case.name: functools.partial(_node_test, case) for case in cases}
    return found | {form: functools.partial(_decoder, form) for form in ("grouped", "multi-head", "concat")}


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


def _output(rng, graph):
    name = f"more {len(graph.output)}"
    rng.choice(graph.node).output.append(name)
    graph.output.add(name=name)


def _feed(rng, info, array):
    """For what the input now declares. Now and then an integer in it is far out of range."""
    kind = info.type.tensor_type
    sizes = array.shape if len(kind.shape.dim) == array.ndim else [1] * len(kind.shape.dim)
    shape = [dim.dim_value if dim.HasField("dim_value") else n for dim, n in zip(kind.shape.dim, sizes, strict=True)]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    fed = np.resize(array if array.dtype == dtype else array.astype(np.float64).astype(dtype), shape)
    if fed.size and dtype.kind in "if" and rng.random() < 0.5:
        fed.flat[rng.randrange(fed.size)] = np.array(rng.choice(FLOATS if dtype.kind == "f" else INTEGERS)).astype(
            dtype
        )
    return fed


@np.errstate(all="ignore")
def mutated(name, make, seed):
    """The model and its inputs. Most of the integer and the small ones have become constants."""
    rng, (proto, feeds) = random.Random(f"{name} {seed}"), make()
    for info in list(proto.graph.input):
        if (feeds[info.name].dtype.kind == "i" or 0 < feeds[info.name].size < 9) and rng.random() < 0.8:
            proto.graph.initializer.append(numpy_helper.from_array(feeds[info.name], info.name))
            proto.graph.input.remove(info)
    for change in rng.choices((_attribute, _input, _constant, _wiring, _output), (6, 6, 6, 2, 1), k=rng.randint(1, 2)):
        change(rng, proto.graph)
    for node in proto.graph.node:
        node.name = HOSTILE
    return proto, {info.name: _feed(rng, info, feeds[info.name]) for info in proto.graph.input}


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
        assert not re.search(
            r"hostile_name|[ (=]-?(inf|nan)f?[;)\n]", getattr(getattr(step, "kernel", None), "source", "")
        )


def run(proto, feeds):
    """Whether it ran. A kernel that leaves its buffers meets a guard page of the emulator, which is a `DeviceError`."""
    try:
        with isolated(), cudaep.Session(proto, memory_limit=RUN_BYTES, allocator="plain", capture="off") as session:
            session.run(feeds)
    except cudaep.DeviceError:
        raise
    except cudaep.Error:
        return False
    return True


def _attempt(name, make, seed):
    signal.alarm(10 * SECONDS)
    try:
        plan((found := mutated(name, make, seed))[0])
        os._exit(0 if run(*found) else 1)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f"{Path(each.filename).name}:{each.lineno}" for each in frames if "/cudaep/" in each.filename]
        print(name, seed, *own[-2:], f"{error!r:.200}", flush=True)
        os._exit(2)


def fuzz(makers, numbers):
    """Each model gets a process, so that a crash or a hang is told with its seed."""
    endings = collections.Counter()
    for seed, (name, make) in itertools.product(numbers, makers.items()):
        if not os.fork():
            _attempt(name, make, seed)
        if (code := os.waitstatus_to_exitcode(os.wait()[1])) < 0:
            print(name, seed, signal.strsignal(-code), flush=True)
        endings[{0: "ran", 1: "refused"}.get(code, "failed")] += 1
    print(dict(endings))


if __name__ == "__main__":
    os.environ.setdefault("CUDAEP_DEVICE", "emulator")
    fuzz(seeds(), range(*map(int, sys.argv[1:])))
