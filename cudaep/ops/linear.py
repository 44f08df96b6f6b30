"""Matrix products and determinants."""

import dataclasses

from cudaep import dtypes
from cudaep.errors import InputError, UnsupportedError
from cudaep.ir import compute, views
from cudaep.ir import functions as fn
from cudaep.ir.calls import Site, call
from cudaep.ir.compute import apply, plus, require, retype, widen
from cudaep.ir.values import MatMul, Value
from cudaep.kernels import sources
from cudaep.ops.registry import operator
from cudaep.plan.sizes import hints, product
from cudaep.plan.steps import Kernel, Launch


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return compute.matmul(a, b)


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else retype(apply(fn.MULTIPLY, widen(x), factor), x.dtype)


def scaled_matmul(a: Value, b: Value, alpha: float) -> Value:
    result = compute.matmul(a, b)
    # cuBLASLt skips the product for an alpha of 0, which would lose a NaN.
    return dataclasses.replace(result, alpha=alpha) if isinstance(result, MatMul) and alpha else _scaled(result, alpha)


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    opset: int,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if b.rank != 2 or (a.rank != 2 and opset < 29):
        raise InputError(f"the shapes {hints(a.shape)} and {hints(b.shape)} are not both matrices")
    if a.dtype.kind in "iu" and (alpha % 1 or beta % 1):
        raise UnsupportedError("with integers, alpha and beta must be whole numbers")
    a, b = views.swap_last(a) if transA and a.rank > 1 else a, views.swap_last(b) if transB else b
    return plus(scaled_matmul(a, b, alpha), _scaled(c, beta) if c and beta else None)


def _eliminate(site: Site) -> list[Launch]:
    (x,) = site.call.inputs
    threads = 32 if x.shape[-1] <= 16 else 256
    source = sources.configured("determinant.cu", ELEMENT=dtypes.c_name(x.dtype), THREADS=threads)
    operands = *site.results, x.shape[-1]
    return [Launch(Kernel("determinant", source), product(x.shape[:-2]), threads, operands, label="elimination")]


@operator("Det")
def determinant(x: Value) -> Value:
    require(x, dtypes.FLOATS)
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise InputError(f"the shape {hints(x.shape)} holds no square matrices")
    if x.empty:
        return views.full(x.shape[:-2], 1, x.dtype)
    wide = widen(x)
    return retype(call(_eliminate, [wide], [(wide.dtype, x.shape), (wide.dtype, x.shape[:-2])], seeded=1)[1], x.dtype)
