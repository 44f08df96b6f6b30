"""Results that were slow to make, on disk and shared between processes. A cache that cannot be used only costs time."""

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder(kind: str) -> Path:
    return Path(os.environ.get("CUDAEP_CACHE_DIR") or platformdirs.user_cache_dir("cudaep")).expanduser() / kind


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()


def read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if hashlib.sha256(data).digest() != checksum:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by the time of last use
    return data


def write(path: Path, data: bytes, folder_bytes: int) -> None:
    """Its folder then loses the entries that were used longest ago, until it holds at most `folder_bytes`."""
    import tempfile  # a start that finds everything does without its imports

    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.writelines((hashlib.sha256(data).digest(), data))
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        _evict(path.parent, folder_bytes)


def _evict(parent: Path, folder_bytes: int) -> None:
    entries = {path: path.stat() for path in parent.iterdir()}
    excess = sum(status.st_size for status in entries.values()) - folder_bytes
    for path in sorted(entries, key=lambda path: entries[path].st_mtime_ns):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= entries[path].st_size
