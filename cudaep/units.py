"""Figures as people read them."""

import math


def size(nbytes: float) -> str:
    power = min(int(math.log2(max(nbytes, 1))) // 10, 4)
    return f"{nbytes / 1024**power:,.{bool(power):d}f} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def spelled(nbytes: int) -> str:
    """Finer than `size`, for messages that set sizes against each other."""
    return f"{nbytes:,} bytes" if nbytes < 2**20 else f"{nbytes / 2**20:,.1f} MiB"


def duration(microseconds: float) -> str:
    power = min(int(math.log10(max(microseconds, 1))) // 3, 2)
    return f"{microseconds / 1000**power:.4g} {('µs', 'ms', 's')[power]}"
