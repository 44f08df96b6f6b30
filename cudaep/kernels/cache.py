"""Compiled kernels on disk."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path

from cudaep import disk_cache, watch
from cudaep.kernels import sources
from cudaep.kernels.compilers import compilers
from cudaep.plan.steps import Kernel

# Entries are spread over 256 folders, each bounded by itself, so that a write never scans the whole cache.
FOLDER_BYTES = 4 << 20


def folder() -> Path:
    return disk_cache.folder("kernels")


class KernelCache:
    """`toolchain` is all that decides a binary besides the kernel and the headers: compiler, options and target."""

    def __init__(self, toolchain: Sequence[str], compile_one: Callable[[Kernel], bytes]) -> None:
        self._context = disk_cache.digest(*toolchain, *(text for item in sources.headers().items() for text in item))
        self._compile_one = compile_one

    def build(self, kernels: Sequence[Kernel]) -> tuple[list[bytes], int]:
        """Each kernel's binary, and how many had to be compiled for this call. Those are compiled in parallel."""
        paths = self._paths(kernels)
        binaries = {kernel: binary for kernel, path in paths.items() if (binary := disk_cache.read(path)) is not None}
        missing = {kernel: path for kernel, path in paths.items() if kernel not in binaries}
        with watch.span("host", f"compile {len(missing)} kernels") if missing else contextlib.nullcontext():
            futures, new = self._submit(missing, urgent=True)
            binaries |= {kernel: future.result() for kernel, future in zip(missing, futures, strict=True)}
        return [binaries[kernel] for kernel in kernels], new

    def absent(self, kernels: Iterable[Kernel]) -> dict[Kernel, Path]:
        return {kernel: path for kernel, path in self._paths(kernels).items() if not os.path.exists(path)}

    def build_behind(self, kernels: Iterable[Kernel]) -> int:
        """Returns at once, with how many it has queued. A failure shows only if the kernel is needed after all."""
        return self._submit(self.absent(kernels), urgent=False)[1]

    def _paths(self, kernels: Iterable[Kernel]) -> dict[Kernel, Path]:
        root = folder()
        keys = {each: disk_cache.digest(self._context, each.name, each.source) for each in dict.fromkeys(kernels)}
        return {kernel: root / key[:2] / key for kernel, key in keys.items()}

    def _submit(self, paths: dict[Kernel, Path], urgent: bool) -> tuple[list[Future[bytes]], int]:
        return compilers.submit({path: functools.partial(self._make, k, path) for k, path in paths.items()}, urgent)

    def _make(self, kernel: Kernel, path: Path) -> bytes:
        binary = disk_cache.read(path)  # another process may have made it since it was queued
        if binary is None:
            disk_cache.write(path, binary := self._compile_one(kernel), FOLDER_BYTES)
        return binary
