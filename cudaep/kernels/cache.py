"""Compiled kernels on disk, shared between processes. A cache that cannot be used only costs time."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

from cudaep import watch
from cudaep.kernels import sources
from cudaep.plan.steps import Kernel

# Entries are spread over 256 folders, each bounded by itself, so that a write never scans the whole cache.
FOLDER_BYTES = 4 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("CUDAEP_CACHE_DIR") or platformdirs.user_cache_dir("cudaep")) / "kernels"


def build(
    kernels: Sequence[Kernel], toolchain: Sequence[str], compile_one: Callable[[Kernel], bytes]
) -> tuple[list[bytes], int]:
    """Each kernel's binary, and how many were in no cache. Those are compiled in parallel.

    `toolchain` is all that decides a binary besides the kernel and the packaged headers: the compiler's
    version, its options and its target.
    """
    root = folder()
    context = _digest(*toolchain, *(text for header in sources.headers().items() for text in header))
    keys = {kernel: _digest(context, kernel.name, kernel.source) for kernel in kernels}
    paths = {kernel: root / key[:2] / key for kernel, key in keys.items()}
    binaries = {kernel: binary for kernel, path in paths.items() if (binary := _read(path)) is not None}
    missing = [kernel for kernel in paths if kernel not in binaries]

    def compile_and_keep(kernel: Kernel) -> bytes:
        binary = compile_one(kernel)
        _write(paths[kernel], binary)
        return binary

    span = watch.span("host", f"compile {len(missing)} kernels") if missing else contextlib.nullcontext()
    with span, ThreadPoolExecutor(len(os.sched_getaffinity(0)), "cudaep-compile") as pool:
        binaries.update(zip(missing, pool.map(compile_and_keep, missing), strict=True))
    return [binaries[kernel] for kernel in kernels], len(missing)


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, binary = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if hashlib.sha256(binary).digest() != checksum:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by the time of last use
    return binary


def _write(path: Path, binary: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(hashlib.sha256(binary).digest() + binary)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        _evict(path.parent)


def _evict(shard: Path) -> None:
    entries = {path: path.stat() for path in shard.iterdir()}
    excess = sum(status.st_size for status in entries.values()) - FOLDER_BYTES
    for path in sorted(entries, key=lambda path: entries[path].st_mtime_ns):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= entries[path].st_size
