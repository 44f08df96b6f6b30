"""What `cudaep.onnxruntime` and DLPack each add to a call.

Each row times two ways to make the same call of one tiny model, in alternating rounds, and gives the difference of
the medians of all their calls. It exits with 1 if a row misses the target.
"""

import argparse
import importlib
import importlib.util
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser

import cudaep
import cudaep.onnxruntime as ort
from benchmarks.overhead.report import line, misses
from benchmarks.progress import save, today
from benchmarks.results import Record
from cudaep.device.dlpack import view

MODEL = '<ir_version: 10, opset_import: ["" : 21]> double (float[N] x) => (float[N] y) { y = Add(x, x) }'
X = np.arange(1024, dtype=np.float32)

Call = Callable[[], Any]


@dataclass(frozen=True)
class Pair:
    """`read` gives what `call` returned, as a NumPy array."""

    name: str
    plain: Call
    call: Call
    read: Callable[[Any], np.ndarray]
    judged: bool = True  # False for what only shows a part of another row


def prepared(array: cudaep.DeviceArray) -> Any:
    """It needs no exchange."""
    return view(array, array.address, array.shape, array.dtype, array.__dlpack_device__())


def pairs(layer: ort.InferenceSession, session: cudaep.Session, packages: list[str]) -> Iterator[Pair]:
    x, y = cudaep.DeviceArray.from_numpy(X), cudaep.DeviceArray.from_numpy(0 * X)
    feed, ready, out = {"x": X}, {"x": prepared(x)}, {"y": prepared(y)}

    def into_out() -> Any:
        return session.run(ready, out=out)

    def into_new() -> Any:
        return session.run(ready)

    def run_bound(rebind: bool) -> Call:
        binding, target = layer.io_binding(), cudaep.DeviceArray.from_numpy(0 * X)
        source_address, target_address, bound = x.address, target.address, False

        def call() -> Any:
            nonlocal bound
            if rebind or not bound:
                binding.bind_input("x", "cuda", 0, np.float32, X.shape, source_address)
                binding.bind_output("y", "cuda", 0, np.float32, X.shape, target_address)
                bound = True
            layer.run_with_iobinding(binding)
            return target

        return call

    numpy = cudaep.DeviceArray.numpy
    yield Pair("layer: run", lambda: session.run(feed), lambda: layer.run(None, feed), lambda arrays: arrays[0])
    yield Pair("layer: run_with_iobinding", into_out, run_bound(False), numpy)
    yield Pair("layer: the same, binding both arrays", into_out, run_bound(True), numpy)

    def through_dlpack(name: str, take: Callable[[Any], Any], read: Callable[[Any], Any]) -> Iterator[Pair]:
        source, target = take(x), take(cudaep.DeviceArray.from_numpy(0 * X))
        inputs, targets = {"x": source}, {"y": target}
        if name != "JAX":  # whose arrays cannot be written
            yield Pair(f"{name}: input and out", into_out, lambda: session.run(inputs, out=targets)["y"], read)
        yield Pair(f"{name}: input", into_new, lambda: session.run(inputs)["y"], numpy)
        yield Pair(f"{name}: input, and from_dlpack", into_new, lambda: take(session.run(inputs)["y"]), read)
        if name != "DeviceArray":
            yield Pair(f"{name}: from_dlpack, with no call", lambda: None, lambda: take(doubled), read, False)

    doubled = cudaep.DeviceArray.from_numpy(2 * X)

    def exported() -> cudaep.DeviceArray:
        doubled.__dlpack_device__()
        doubled.__dlpack__(stream=1, max_version=(1, 0))
        return doubled

    yield Pair("cudaep's part of any from_dlpack", lambda: None, exported, numpy, False)
    yield from through_dlpack("DeviceArray", lambda array: array, numpy)
    libraries = {
        "torch": ("PyTorch", "torch", lambda tensor: tensor.cpu().numpy()),
        "cupy": ("CuPy", "cupy", lambda array: array.get()),
        "jax": ("JAX", "jax.dlpack", np.asarray),
    }
    for package, (name, module, read) in libraries.items():
        if package in packages and session._holder.device.name != "emulator" and importlib.util.find_spec(package):
            yield from through_dlpack(name, importlib.import_module(module).from_dlpack, read)


def microseconds(call: Call, calls: int) -> list[float]:
    moments = [time.perf_counter_ns()]
    for _ in range(calls):
        call()
        moments.append(time.perf_counter_ns())
    return (np.diff(moments) / 1000).tolist()


def measure(pair: Pair, session: cudaep.Session, rounds: int, calls: int) -> Record:
    before = session.metrics()
    times = [[microseconds(call, calls) for call in (pair.plain, pair.call)] for _ in range(1 + rounds)]
    np.testing.assert_array_equal(pair.read(pair.call()), 2 * X, pair.name)
    plain, other = np.median(times[1:], axis=(0, 2)).tolist()
    after = session.metrics()
    return {
        "name": pair.name,
        "judged": pair.judged,
        "plain_microseconds": plain,
        "added_microseconds": other - plain,
        "captures": after.captures - before.captures,
        "fallbacks": after.fallbacks - before.fallbacks,
    }


def main() -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--calls", type=int, default=50, help="in a round")
    parser.add_argument("--json", type=Path, metavar="FILE", default=Path(__file__).with_name("results.json"))
    packages = ["torch", "cupy", "jax"]
    parser.add_argument("--libraries", nargs="*", choices=packages, default=packages, help="their imports take longest")
    arguments = parser.parse_args()
    layer = ort.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
    assert layer.cudaep_session is not None
    session = layer.cudaep_session
    results: Record = {"date": today(), "card": session._holder.device.description, "overhead": []}
    for pair in pairs(layer, session, arguments.libraries):
        results["overhead"].append(row := measure(pair, session, arguments.rounds, arguments.calls))
        save(results, arguments.json)
        print(*line(row).values(), sep=" | ", flush=True)
    return any(map(misses, results["overhead"]))


if __name__ == "__main__":
    sys.exit(main())
