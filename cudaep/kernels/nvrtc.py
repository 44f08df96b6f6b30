"""Compiles kernels for a GPU. It needs no driver."""

import functools
from collections.abc import Sequence
from typing import Any

from cuda.bindings import nvrtc

from cudaep.errors import CompileError, DeviceError
from cudaep.kernels import sources
from cudaep.kernels.cache import KernelCache
from cudaep.plan.steps import Kernel


def compile_kernels(kernels: Sequence[Kernel], arch: int) -> tuple[list[bytes], int]:
    """Each kernel's cubin for sm_`arch`, and how many were in no cache."""
    return cache_for(arch).build(kernels)


def cache_for(arch: int) -> KernelCache:
    target = "sm_90a" if arch == 90 else f"sm_{arch}"  # wgmma is in no other
    # NVRTC parses in one thread at a time, and --minimal spares it a fifth of its built-in declarations' cost.
    options = (f"--gpu-architecture={target}", "--std=c++17", "--device-as-default-execution-space", "--minimal")
    return KernelCache((version(), *options), functools.partial(_compile, options=options))


def version() -> str:
    try:
        major, minor = _checked(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        raise DeviceError(
            f"NVRTC could not be loaded: install nvidia-cuda-nvrtc, or nvidia-cuda-nvrtc-cu12 for CUDA 12. ({error})"
        ) from error
    return f"NVRTC {major}.{minor}"


def _compile(kernel: Kernel, options: Sequence[str]) -> bytes:
    names = [name.encode() for name in sources.headers()]
    texts = [text.encode() for text in sources.headers().values()]
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(kernel.source.encode(), f"{kernel.name}.cu".encode(), len(names), texts, names)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            text = log.rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"kernel '{kernel.name}' did not compile with {options[0]} ({status.name}):\n{text}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    (size,) = _checked(get_size(program))
    buffer = bytearray(size)
    _checked(get_bytes(program, buffer))
    return bytes(buffer)


def _checked(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    if answer[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"NVRTC failed with {answer[0].name}.")
    return answer[1:]
