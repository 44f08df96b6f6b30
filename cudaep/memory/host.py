"""How much memory the host has for this process."""

import re
from contextlib import suppress
from pathlib import Path

from cudaep.options import Options

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")

# By version: the folder of the memory controller, its limit, its use, and the page cache within that.
_VERSIONS = (
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)}


def host_memory() -> tuple[int, int]:
    """Free and total bytes, within every cgroup that holds the process. The page cache counts as free."""
    system = _numbers(PROC / "meminfo")
    free, total = system["MemAvailable"] << 10, system["MemTotal"] << 10
    own = PROC / "self/cgroup"
    for controllers, path in re.findall(r"^\d+:(.*?):/(.*)$", own.read_text() if own.exists() else "", re.MULTILINE):
        for controller, limit_file, use_file, cached in _VERSIONS:
            for group in (Path(path), *Path(path).parents) if controller in controllers.split(",") else ():
                folder = CGROUPS / controller / group
                with suppress(OSError, ValueError):  # a group that is not visible here, or whose limit is "max"
                    limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                    free, total = min(free, limit), min(total, limit)
                    statistics = _numbers(folder / "memory.stat")
                    free = min(free, limit - used + sum(statistics.get(name, 0) for name in cached))
    return max(free, 0), total


def pinning_limit(options: Options) -> int:
    """The bytes that `host_memory_limit` comes to, as of now."""
    free, total = host_memory()
    limit = options.host_limit_bytes(total)
    return free // 2 if limit is None else limit
