"""Arithmetic on shapes and strides. Nothing here records a guard."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

from cudaep.plan.sizes import Dim, Shape, divides, same

Order: TypeAlias = tuple[int, ...]  # axes, from the outermost in memory to the innermost
Groups: TypeAlias = list[tuple[list[int], list[int]]]


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def dense_strides(shape: Sequence[Dim], order: Order) -> Shape:
    """An axis of size 1 has stride 0, here and everywhere, so that equal layouts have equal strides."""
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(order):
        if not same(shape[axis], 1):
            strides[axis] = step
            step = step * shape[axis]
    return tuple(strides)


def reshape_groups(old: Sequence[Dim], new: Sequence[Dim]) -> Groups:
    """The shortest runs of old axes and of new axes that hold the same elements. Axes of size 1 are in none."""
    left, right = ([axis for axis, size in enumerate(shape) if not same(size, 1)] for shape in (old, new))
    groups: Groups = []
    a: Dim = 1
    b: Dim = 1
    while left or right:
        if same(a, b):
            groups.append(([], []))
            a = b = 1
        if left and (not right or divides(a, b)):
            groups[-1][0].append(left.pop(0))
            a = a * old[groups[-1][0][-1]]
        else:
            groups[-1][1].append(right.pop(0))
            b = b * new[groups[-1][1][-1]]
    return groups


def merges(shape: Sequence[Dim], strides: Sequence[Dim], outer: int, inner: int) -> bool:
    """Whether two axes can be walked as one."""
    return same(strides[outer], strides[inner] * shape[inner])


def reshaped_strides(old: Sequence[Dim], strides: Sequence[Dim], new: Sequence[Dim], groups: Groups) -> Shape | None:
    """None where the reshape needs a copy."""
    result: list[Dim] = [0] * len(new)
    for before, after in groups:
        if not all(merges(old, strides, outer, inner) for outer, inner in pairwise(before)):
            return None
        step = strides[before[-1]] if before else 0
        for axis in reversed(after):
            result[axis] = step
            step = step * new[axis]
    return tuple(result)


def coalesce(shape: Sequence[Dim], layouts: Sequence[Sequence[Dim]], axes: Sequence[int]) -> list[tuple[Dim, int]]:
    """Merge the neighbours in `axes` that every layout walks as one. Gives each run's size and innermost axis."""
    runs: list[tuple[Dim, int]] = []
    for axis in axes:
        if same(shape[axis], 1):
            continue
        if runs and all(merges(shape, strides, runs[-1][1], axis) for strides in layouts):
            runs[-1] = runs[-1][0] * shape[axis], axis
        else:
            runs.append((shape[axis], axis))
    return runs
