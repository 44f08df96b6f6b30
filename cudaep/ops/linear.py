"""Matrix products."""

import dataclasses

from cudaep.errors import InputError, UnsupportedError
from cudaep.ir import compute, views
from cudaep.ir import functions as fn
from cudaep.ir.compute import apply, retype, widen
from cudaep.ir.values import MatMul, Value
from cudaep.ops.registry import operator
from cudaep.plan.sizes import hints


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return compute.matmul(a, b)


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else retype(apply(fn.MULTIPLY, widen(x), factor), x.dtype)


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
    result = compute.matmul(views.swap_last(a) if transA and a.rank > 1 else a, views.swap_last(b) if transB else b)
    # cuBLASLt skips the product for an alpha of 0, which would lose a NaN.
    result = (
        dataclasses.replace(result, alpha=alpha) if isinstance(result, MatMul) and alpha else _scaled(result, alpha)
    )
    if c is None or beta == 0:
        return result
    return apply(fn.ADD, result, views.broadcast(_scaled(c, beta), result.shape))
