"""`cudaep compare`."""

import argparse
import contextlib
import importlib
import math
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudaep import dtypes
from cudaep.cli.inputs import inputs_of
from cudaep.cli.models import locate, options_of
from cudaep.cli.output import FAILED, OK, as_json, note, print_table
from cudaep.cli.run import flattened
from cudaep.cli.timing import Timing, time_calls, timed
from cudaep.errors import Error
from cudaep.graph.paths import model_in
from cudaep.onnxruntime import native
from cudaep.onnxruntime.providers import CPU, CUDA
from cudaep.session import Session
from cudaep.units import duration


@dataclass(frozen=True)
class Difference:
    """`relative` is the norm of the difference over the norm of ONNX Runtime's answer."""

    largest: float
    relative: float
    agrees: bool


def difference(ours: Any, theirs: Any, tolerance: float) -> Difference:
    """Integers must be equal, and so must NaN and infinities."""
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return Difference(math.inf, math.inf, False)
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return Difference(math.inf, math.inf, False)
    gaps = np.abs(a[finite] - b[finite])
    relative = float(np.linalg.norm(gaps) / (np.linalg.norm(b[finite]) or 1))
    agrees = relative <= tolerance if ours.dtype in dtypes.FLOATS else np.array_equal(ours, theirs)
    return Difference(float(gaps.max(initial=0)), relative, bool(agrees))


def _time_theirs(path: str, inputs: dict[str, Any], ordinal: int, seconds: float) -> tuple[str, dict[str, Any], Timing]:
    """With its default options. Gives its name too."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    real = importlib.import_module("onnxruntime")
    providers: list[object] = [CPU]
    if CUDA in native.original("get_available_providers")():
        with contextlib.redirect_stdout(sys.stderr):
            real.preload_dlls()
        providers.insert(0, (CUDA, {"device_id": ordinal}))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # where it tells of falling back to the CPU
            session, load = timed(lambda: native.original("InferenceSession")(path, None, providers))
        _, last, timing = time_calls(lambda: session.run(None, inputs), load, seconds, "ONNX Runtime")
    except Exception as error:  # its errors share no narrower base
        raise Error(f"ONNX Runtime could not run the model: {error}") from error
    place = "GPU" if session.get_providers()[0] == CUDA else "CPU"
    if place == "CPU":
        note("ONNX Runtime ran on the CPU. To compare speed on the GPU, install onnxruntime-gpu in its place.")
    outputs = {arg.name: value for arg, value in zip(session.get_outputs(), last, strict=True)}
    return f"ONNX Runtime {real.__version__} ({place})", outputs, timing


def command(arguments: argparse.Namespace) -> int:
    if not native.is_installed():
        raise Error("there is no ONNX Runtime to compare with. Run: pip install onnxruntime-gpu")
    path = locate(arguments)
    session, load = timed(lambda: Session(path, **options_of(arguments)))
    with session:
        inputs, device = inputs_of(arguments, session), session._holder.device
        _, ours, our_timing = time_calls(lambda: session.run(inputs), load, arguments.seconds, "cudaep")
        metrics = session.metrics()
    file = model_in(path) if os.path.isdir(path) else path
    peer, theirs, their_timing = _time_theirs(file, inputs, device.dlpack_device[1], arguments.seconds)
    ours, theirs = flattened(ours), flattened(theirs)
    differences = {name: difference(ours.get(name), theirs.get(name), arguments.tolerance) for name in ours | theirs}
    agree, ratio = all(each.agrees for each in differences.values()), their_timing.median / our_timing.median
    if arguments.json:
        print(as_json({
            "model": session.name, "device": device.description, "peer": peer, "agree": agree, "speed_up": ratio,
            "outputs": {name: vars(each) for name, each in differences.items()},
            "cudaep": our_timing.as_dict() | {"metrics": metrics.as_dict()}, "onnxruntime": their_timing.as_dict(),
        }))  # fmt: skip
    else:
        engines = (f"cudaep ({device.description})", our_timing), (peer, their_timing)
        times = [(name, *map(duration, (t.load, t.first_call, t.median, t.p99))) for name, t in engines]
        print_table([("", "load", "first call", "a call", "p99"), *times])
        print()
        gaps = [
            (name, f"{each.largest:.3g}", f"{each.relative:.3g}", "" if each.agrees else "differs")
            for name, each in differences.items()
        ]
        print_table([("output", "largest difference", "relative error", ""), *gaps])
        speed = f"{ratio:.3g} times as fast" if ratio >= 1 else f"{1 / ratio:.3g} times as slow"
        print(f"\nThe answers {'agree' if agree else 'DIFFER'}, and cudaep is {speed}.")
    return OK if agree else FAILED
