"""Turns kernel sources into host code, with the host's C++ compiler."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from cudaep.errors import CompileError, DeviceError
from cudaep.kernels import cache, sources
from cudaep.plan.steps import Kernel

_COMMON_OPTIONS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-exceptions")
# A fortified longjmp refuses to go to another stack.
_RUNTIME_OPTIONS = ("-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-pthread")
_KERNEL_OPTIONS = (
    *("-O1", "-include", "host.h", "-nostdinc", "-nostdlib", "-Werror=return-type"),
    *("-fno-strict-aliasing", "-fwrapv", "-fno-math-errno", "-fno-stack-protector", "-fno-threadsafe-statics"),
    *("-fno-asynchronous-unwind-tables", "-fno-zero-initialized-in-bss"),
    *("-fsanitize=alignment,bounds,integer-divide-by-zero", "-fno-sanitize-recover=all"),
)


@dataclass(frozen=True)
class HostKernel:
    name: str
    entry: int  # the address of its CudaepKernel

    def run(
        self, arguments: Sequence[int], blocks: int, threads: int, shared_bytes: int, overlaps: bool, seed: int
    ) -> None:
        """Only one kernel may run at a time, in the whole process."""
        values = (ctypes.c_int64 * len(arguments))(*arguments)
        failure = _runtime().cudaep_launch(
            self.entry, values, len(values), blocks, threads, shared_bytes, overlaps, seed
        )
        if failure:
            raise DeviceError(f"kernel '{self.name}' failed: {failure.decode()}.")


def load(kernels: Sequence[Kernel], arch: int) -> tuple[list[HostKernel], int]:
    """Each kernel ready to run, and how many were in no cache. Only one thread may load at a time."""
    entries = [Kernel(kernel.name, f"{kernel.source}\nCUDAEP_ENTRY({kernel.name})\n") for kernel in kernels]
    binaries, compiled = _build(entries, (*_KERNEL_OPTIONS, f"-D__CUDA_ARCH__={10 * arch}"))
    _runtime()
    addresses = [ctypes.addressof(ctypes.c_char.in_dll(_open(binary), "cudaep_kernel")) for binary in binaries]
    return [HostKernel(kernel.name, entry) for kernel, entry in zip(kernels, addresses, strict=True)], compiled


@functools.cache
def _runtime() -> ctypes.CDLL:
    (binary,), _ = _build([Kernel("runtime", _read("runtime.cpp"))], _RUNTIME_OPTIONS)
    runtime = _open(binary, ctypes.RTLD_GLOBAL)  # kernels find its symbols by name
    runtime.cudaep_launch.argtypes = [*[ctypes.c_void_p] * 2, *[ctypes.c_uint] * 4, ctypes.c_bool, ctypes.c_uint64]
    runtime.cudaep_launch.restype = ctypes.c_char_p
    return runtime


@functools.cache
def _read(name: str) -> str:
    return resources.files("cudaep.device.emulator").joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _version(compiler: tuple[str, ...]) -> str:
    try:
        return subprocess.run([*compiler, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise DeviceError(
            f"the emulator needs a C++ compiler, and '{shlex.join(compiler)}' did not run ({error}). "
            "Install g++, or name a compiler in $CXX."
        ) from error


def _build(kernels: Sequence[Kernel], options: Sequence[str]) -> tuple[list[bytes], int]:
    compiler = tuple(shlex.split(os.environ.get("CXX") or "c++"))
    command = (*compiler, *_COMMON_OPTIONS, *options)
    own_headers = {name: _read(name) for name in ("host.h", "runtime.h")}

    def compile_one(kernel: Kernel) -> bytes:
        name = f"{kernel.name[:100]}.cu"
        with tempfile.TemporaryDirectory(prefix="cudaep-") as folder:
            for file, text in {**sources.headers(), **own_headers, name: kernel.source}.items():
                Path(folder, file).write_text(text, encoding="utf-8")
            done = subprocess.run(
                [*command, "-x", "c++", name, "-o", "kernel.so", "-lgcc"], cwd=folder, capture_output=True, check=False
            )
            if done.returncode:
                log = done.stderr.decode(errors="replace")
                raise CompileError(f"kernel '{kernel.name}' did not compile for the emulator:\n{log}")
            return Path(folder, "kernel.so").read_bytes()

    toolchain = _version(compiler), platform.machine(), *command, *own_headers.values()
    return cache.KernelCache(toolchain, compile_one).build(kernels)


@functools.cache
def _open(binary: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix="cudaep-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        try:
            return ctypes.CDLL(file.name, mode)
        except OSError as error:
            raise DeviceError(f"the emulator could not load a kernel that it had compiled: {error}") from error
