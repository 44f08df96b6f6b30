"""Operators of your own, as CUDA kernels. docs/custom-operators.md shows how."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from cudaep import dtypes
from cudaep.errors import InputError, OptionError, UnsupportedError
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.values import Value
from cudaep.kernels.spelling import literal
from cudaep.ops import registry
from cudaep.plan.sizes import Dim, Size, ceil_div, hints, is_empty, maximum, minimum
from cudaep.plan.steps import Kernel, Launch
from cudaep.runtime import stored_plans

__all__ = ["Size", "Tensor", "ceil_div", "launch", "maximum", "minimum", "operator"]

Tensor: TypeAlias = Value
F = TypeVar("F", bound=Callable[..., Any])

MOST_THREADS = 1024
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_own: set[tuple[str, str]] = set()


def operator(domain: str, name: str) -> Callable[[F], F]:
    """Registers a function from a node's inputs and attributes to its outputs, for every session of the process."""
    key = "" if domain == "ai.onnx" else domain, name
    if key[0] == registry.OWN_DOMAIN or (key in registry.OPERATORS and key not in _own):
        raise OptionError(f"cudaep has an operator {name!r} in the domain {domain!r}. Choose a domain of your own.")

    def register(function: F) -> F:
        _own.add(key)
        stored_plans.enabled = False
        return registry.operator(name, key[0])(function)

    return register


def _spelled(name: str, value: object) -> str:
    """Values may come from a model's attributes, so none is pasted as it is."""
    if isinstance(value, np.dtype):
        return dtypes.c_name(value)
    if isinstance(value, bool | int | np.bool_ | np.integer):
        return f"({int(value)})"
    if isinstance(value, float | np.floating):
        return literal(np.asarray(value, np.float32 if type(value) is float else None))
    advice = " A size that varies goes in `sizes`." if isinstance(value, Size) else ""
    raise OptionError(f"defines[{name!r}] is a {type(value).__name__}, where a number or a dtype is needed.{advice}")


def _steps(site: Site, kernel: Kernel, blocks: Dim, threads: int, sizes: tuple[Dim, ...], shared: int) -> list[Launch]:
    operands = *site.inputs, *site.results, *sizes
    return [Launch(kernel, blocks, threads, operands, shared, overlaps=False, label=f"custom kernel {kernel.name}")]


def launch(
    source: str,
    name: str,
    *,
    inputs: Sequence[Tensor],
    outputs: Sequence[tuple[DTypeLike, Sequence[Dim]]],
    blocks: Dim,
    threads: int,
    sizes: Sequence[Dim] = (),
    defines: Mapping[str, object] | None = None,
    shared_bytes: int = 0,
) -> list[Tensor]:
    """The outputs of the kernel `name`, which gets a pointer to each input and each output, and then the sizes."""
    defines = defines or {}
    if bad := [word for word in (name, *defines) if not _IDENTIFIER.fullmatch(word)]:
        raise OptionError(f"{bad[0]!r} is no C identifier, so it cannot name a kernel or a macro.")
    if not all(isinstance(x, Value) for x in inputs):
        raise OptionError("inputs must be tensors. Leave out an optional input that is None.")
    if not isinstance(threads, int) or not 0 < threads <= MOST_THREADS or not isinstance(shared_bytes, int):
        raise OptionError(
            f"threads must be a plain integer from 1 to {MOST_THREADS}, and shared_bytes a plain integer."
        )
    results = [(np.dtype(dtype), tuple(shape)) for dtype, shape in outputs]
    if not all(isinstance(size, int | Size) for size in (blocks, *sizes, *(n for _, shape in results for n in shape))):
        raise OptionError("blocks, sizes and shapes must be integers, or arithmetic on the sizes of tensors.")
    for dtype, shape in results:
        if dtype not in dtypes.SUPPORTED:
            raise UnsupportedError(f"it gives {dtype}, where numbers and booleans are supported")
        if any(size < 0 for size in shape):
            raise InputError(f"it would give the shape {hints(shape)}")
    results = [(dtype, tuple(size if size > 0 else 0 for size in shape)) for dtype, shape in results]
    macros = "".join(f"#define {macro} {_spelled(macro, value)}\n" for macro, value in defines.items())
    kernel = Kernel(name, f'#include "primitives.cuh"\n{macros}#line 1\n{source}')
    made = call(_steps, inputs, results, kernel, blocks, threads, tuple(sizes), shared_bytes)
    return [views.full(x.shape, 0, x.dtype) if is_empty(x.shape) else x for x in made]
