"""`cudaep doctor`."""

import argparse
import importlib
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib import metadata

import cudaep
from cudaep.cli.output import FAILED, OK, as_json, print_table
from cudaep.device import open_device
from cudaep.options import Options

LINK_BYTES = 64 << 20
_LINK_COPIES = 4
_PRODUCT = '<ir_version: 10, opset_import: ["" : 21]> g (float[2, 2] x) => (y) { p = MatMul(x, x)  y = Relu(p) }'
_EXTRAS = {
    "tokenizers": ("text in `cudaep generate`", "tokenizers"),
    "onnxruntime": ("`cudaep compare`", "onnxruntime-gpu"),
}


@dataclass(frozen=True)
class Check:
    name: str
    status: str  # "ok", "failed", or "absent" for what only some uses need
    detail: str


def _check(name: str, look: Callable[[], str], remedy: str = "", needed: bool = True) -> Check:
    try:
        return Check(name, "ok", look())
    except Exception as error:  # a broken library can raise anything, and telling of that is the point
        reason = str(error).partition("\n")[0] or type(error).__name__
        return Check(name, "failed" if needed else "absent", remedy or reason)


def _build() -> str:
    importlib.import_module("cudaep.device.cuda.context")  # which refuses bindings of another major version
    bindings = metadata.version("cuda-bindings")
    return f"for CUDA {bindings.partition('.')[0]}, with cuda-bindings {bindings}"


def _driver() -> str:
    import pynvml

    pynvml.nvmlInit()
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    gpus = pynvml.nvmlDeviceGetCount()
    return (
        f"{pynvml.nvmlSystemGetDriverVersion()}, for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}, with {gpus} GPU(s)"
    )


def _library(name: str, package: str) -> str:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    path = load_nvidia_dynamic_lib(name).abs_path
    release = next((found.version for found in metadata.distributions(name=package)), None)
    return f"{package} {release}" if release and "site-packages" in str(path) else str(path)


def _cache() -> str:
    from cudaep.kernels.cache import folder

    folder().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder()).close()
    return str(folder())


def _compiler() -> str:
    if path := shutil.which((os.environ.get("CXX") or "c++").split()[0]):
        return path
    raise FileNotFoundError


def _device(name: str) -> str:
    device = open_device(name)
    free, total = device.memory_info()
    return f"{device.description}, sm_{device.traits.arch}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free"


def _link(name: str) -> str:
    from cudaep.memory.pinned import pinned_pool

    device, seconds = open_device(name), []
    target = cudaep.DeviceArray.empty([LINK_BYTES], "uint8", name)
    with ExitStack() as undo:
        block = pinned_pool(device).take(LINK_BYTES)
        undo.callback(block.release)
        stream = undo.enter_context(closing(device.stream()))
        for _ in range(_LINK_COPIES):
            started = time.perf_counter()
            stream.upload(target.address, block.address, LINK_BYTES)
            stream.wait()
            seconds.append(time.perf_counter() - started)
    return f"{LINK_BYTES / min(seconds) / 1e9:.1f} GB/s from pinned memory"


def _answer(name: str) -> str:
    import onnx.parser

    with cudaep.Session(onnx.parser.parse_model(_PRODUCT), device=name, capture="required") as session:
        answers = [session.run({"x": [[1, -2], [3, 4]]})["y"].tolist() for _ in range(2)]
    if answers != [[[0, 0], [15, 10]]] * 2:
        raise cudaep.DeviceError(f"a product of two small matrices came out as {answers}. Please report this.")
    return "compiles, runs and replays, with the right answer"


def _checks(device: str) -> Iterator[Check]:
    on_gpu = device.strip().lower() != "emulator"
    yield Check("cudaep", "ok", f"{cudaep.__version__}, on Python {platform.python_version()}, {platform.platform()}")
    yield _check("build", _build)
    yield _check(
        "driver", _driver, "NVML finds no NVIDIA driver. Install one, or start the container with --gpus.", False
    )
    major = metadata.version("cuda-bindings").partition(".")[0]
    suffix = "-cu12" * (major == "12")
    for title, name, package in (
        ("NVRTC", "nvrtc", f"nvidia-cuda-nvrtc{suffix}"),
        ("cuBLASLt", "cublasLt", f"nvidia-cublas{suffix}"),
        ("cuDNN", "cudnn", f"nvidia-cudnn-cu{major}"),
    ):
        remedy = f"it could not be loaded. Run: pip install {package}"
        yield _check(title, lambda: _library(name, package), remedy, on_gpu)  # noqa: B023 (it is called at once)
    yield _check("kernel cache", _cache, "it cannot be written, so every start compiles. Set CUDAEP_CACHE_DIR.", False)
    yield _check("C++ compiler", _compiler, "only the emulator needs one. Install g++, or set CXX.", not on_gpu)
    providers = metadata.packages_distributions()
    for module, (purpose, package) in _EXTRAS.items():
        names = providers.get(module, [])
        releases = ", ".join(f"{name} {metadata.version(name)}" for name in dict.fromkeys(names))
        yield Check(module, "ok" if names else "absent", releases or f"for {purpose}, run: pip install {package}")
    yield (opened := _check(device, lambda: _device(device)))
    if opened.status == "ok":
        yield _check("link", lambda: _link(device))
        yield _check("a small model", lambda: _answer(device))


def command(arguments: argparse.Namespace) -> int:
    checks = list(_checks(Options.of({"device": arguments.device}).device))
    healthy = all(check.status != "failed" for check in checks)
    if arguments.json:
        print(as_json({"healthy": healthy, "checks": list(map(vars, checks))}))
    else:
        print_table((check.status, check.name, check.detail) for check in checks)
    return OK if healthy else FAILED
