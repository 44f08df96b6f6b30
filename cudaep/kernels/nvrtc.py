"""Compiles kernels for a GPU. It needs no driver."""

import ctypes
import functools
import marshal
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from cuda.pathfinder import load_nvidia_dynamic_lib

from cudaep.errors import CompileError, DeviceError
from cudaep.kernels import nvrtc_program, sources
from cudaep.kernels.cache import KernelCache
from cudaep.plan.steps import Kernel

# NVRTC parses in one thread of a process at a time, for a third of a compile. Further ones get a process each.
_in_process = threading.BoundedSemaphore(3)


def compile_kernels(kernels: Sequence[Kernel], arch: int) -> tuple[list[bytes], int]:
    """Each kernel's cubin for sm_`arch`, and how many were in no cache."""
    return cache_for(arch).build(kernels)


def cache_for(arch: int) -> KernelCache:
    target = "sm_90a" if arch == 90 else f"sm_{arch}"  # wgmma is in no other
    # --minimal spares a fifth of the cost of NVRTC's built-in declarations.
    options = (f"--gpu-architecture={target}", "--std=c++17", "--device-as-default-execution-space", "--minimal")
    return KernelCache(("NVRTC {}.{}".format(*library()[1]), *options), functools.partial(_compile, options=options))


@functools.cache
def library() -> tuple[str, tuple[int, int]]:
    """Loads NVRTC, and gives its path and version."""
    try:
        path = str(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except RuntimeError as error:
        raise DeviceError(
            f"NVRTC could not be loaded: install nvidia-cuda-nvrtc, or nvidia-cuda-nvrtc-cu12 for CUDA 12. ({error})"
        ) from error
    major, minor = ctypes.c_int(), ctypes.c_int()
    ctypes.CDLL(path).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return path, (major.value, minor.value)


def _compile(kernel: Kernel, options: Sequence[str]) -> bytes:
    path, version = library()
    uncached = ["--no-cache"] * (version >= (12, 9))  # its own cache would start the driver in each process
    job = path, f"{kernel.name}.cu", kernel.source, dict(sources.headers()), [*options, *uncached]
    if _in_process.acquire(blocking=False):
        try:
            result = nvrtc_program.build(*job)
        finally:
            _in_process.release()
    else:
        result = _build_apart(marshal.dumps(job), os.path.dirname(path)) or nvrtc_program.build(*job)
    if isinstance(result, str):
        raise CompileError(f"kernel '{kernel.name}' did not compile with {options[0]}. {result}")
    return result


def _build_apart(job: bytes, folder: str) -> bytes | None:
    """The cubin, if another process can make it. Where Python is embedded, `sys.executable` may be the host program."""
    if os.path.basename(sys.executable or "").startswith("python"):
        command = sys.executable, "-I", "-S", nvrtc_program.__file__
        libraries = os.pathsep.join(filter(None, (folder, os.environ.get("LD_LIBRARY_PATH"))))  # for its built-ins
        with suppress(OSError, subprocess.CalledProcessError, EOFError, ValueError):
            environment = {**os.environ, "LD_LIBRARY_PATH": libraries}
            done = subprocess.run(command, input=job, capture_output=True, env=environment, check=True)
            if isinstance(result := marshal.loads(done.stdout), bytes):
                return result
    return None
