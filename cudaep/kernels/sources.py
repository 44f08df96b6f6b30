"""The CUDA sources that ship in this package."""

import functools
from collections.abc import Mapping
from importlib import resources


@functools.cache
def read(name: str) -> str:
    """The text of a .cu or .cuh file."""
    return resources.files("cudaep.kernels").joinpath(name).read_text(encoding="utf-8")


@functools.cache
def headers() -> Mapping[str, str]:
    """All that a kernel may include, by name."""
    names = sorted(entry.name for entry in resources.files("cudaep.kernels").iterdir())
    return {name: read(name) for name in names if name.endswith(".cuh")}


def configured(file: str, **macros: object) -> str:
    """The text of a .cu file, behind these macros. They follow its headers, whose own names they cannot disturb."""
    lines = (f"#define {name} {int(text) if isinstance(text, bool) else text}\n" for name, text in macros.items())
    includes = (line for line in read(file).splitlines(keepends=True) if line.startswith("#include"))
    return "".join(('#include "rows.cuh"\n', *includes, *lines, read(file)))
