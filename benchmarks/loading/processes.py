"""New processes that open a model, and the calls that they are to make."""

import functools
import importlib.util
import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from benchmarks.feeds import Feed
from benchmarks.loading.sessions import PROMPT, Call
from benchmarks.results import Record
from cudaep.device import open_device
from cudaep.dtypes import BFLOAT16
from cudaep.graph.read import open_model
from cudaep.options import default_device

ROOT = Path(__file__).parents[2]
MOST_DISTANCE = 0.2  # of an output from ONNX Runtime's, relative, after up to 32 layers of bfloat16 rounding


def call_of(path: Path, feed: Feed, in_place: Mapping[str, str] = {}) -> Call:
    with closing(open_model(path)) as file:
        output = file.model.outputs[0].name
    inputs = {
        name: (np_dtype_to_tensor_dtype(x.dtype), "u2" if x.dtype == BFLOAT16 else x.dtype.str, x.shape, x.tobytes())
        for name, x in feed.items()
    }
    return output, inputs, dict(in_place)


def prompt_call(path: Path) -> Call:
    """A decoder's first call, with an empty cache."""
    with closing(open_model(path)) as file:
        model = file.model
    feed = {"input_ids": np.array([PROMPT]), "attention_mask": np.ones((1, len(PROMPT)), np.int64)}
    types = {info.name: info.dtype for info in model.inputs}
    in_place: dict[str, str] = {}
    for node in (node for node in model.nodes if node.op == "GroupQueryAttention"):
        given = node.attributes
        rows = given["local_window_size"] if given.get("sliding_window_cache") else 0
        shape = 1, given["kv_num_heads"], rows, round(given["scale"] ** -2)
        feed |= {past: np.zeros(shape, types[past]) for past in node.inputs[3:5]}
        in_place |= zip(node.inputs[3:5], node.outputs[1:3], strict=True) if rows else ()
    return call_of(path, feed, in_place)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def saved(call: Call) -> str:
    with tempfile.NamedTemporaryFile(dir=_scratch().name, delete=False) as file:
        pickle.dump(call, file)
    return file.name


def environment() -> dict[str, str]:
    """Imports are timed, and an installed package has its bytecode. The first process to need it writes it."""
    return {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": _scratch().name}


def _library_path() -> str:
    """With NVIDIA's wheels on it, ONNX Runtime loads only what it uses. `preload_dlls` would cost it 0.6 s more."""
    wheels = importlib.util.find_spec("nvidia")
    folders = [
        str(lib) for root in (wheels and wheels.submodule_search_locations) or () for lib in Path(root).glob("*/lib")
    ]
    return os.pathsep.join(filter(None, (*folders, os.environ.get("LD_LIBRARY_PATH"))))


def child(module: str, variables: Mapping[str, str], **arguments: object) -> Record:
    """Runs the module's `measure`. Gives the last line that it printed, with its `failure` if it had one."""
    command = [sys.executable, "-m", f"benchmarks.loading.{module}", json.dumps(arguments)]
    started = time.time()
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=variables)
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    found: Record = json.loads(lines[-1]) if lines else {}
    if done.returncode:
        found["failure"] = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
    return found | {"started_at": started}


def opened(engine: str, path: Path, call_file: str, variables: Mapping[str, str] = {}, **settings: object) -> Record:
    """What `sessions.measure` finds in a new process."""
    libraries = {"LD_LIBRARY_PATH": _library_path()} if engine == "ort" else {}
    own = {**environment(), **libraries, **variables}
    return child("sessions", own, engine=engine, path=str(path), call_file=call_file, **settings)


def first_result_ms(found: Record) -> float | str:
    """From the start of the process, or why there was none."""
    return found.get("failure") or float(found["result_at"] - found["started_at"]) * 1e3


def check_against(ours: Record, theirs: Record) -> None:
    """Only that both answered the same question: the other benchmarks hold the accuracy."""
    own, peers = ours.get("values"), theirs.get("values")
    if own and peers and not (len(own) == len(peers) and math.dist(own, peers) <= MOST_DISTANCE * math.hypot(*peers)):
        ours["failure"] = "its answer is not ONNX Runtime's"


def machine() -> Record:
    return {"card": open_device(default_device()).description, "cores": len(os.sched_getaffinity(0))}
