"""Weights in every kind of layout, each with the bytes that it should come to."""

import math

import numpy as np

from cudaep.errors import ModelError
from cudaep.graph.model import MemorySource, Stored
from cudaep.plan.weights import Piece, Weight


class Unreadable:
    def read_into(self, target, position):
        raise ModelError("unreadable")


def drawn(shape, dtype="u2", seed=0):
    return np.random.default_rng(seed).integers(1, np.iinfo(dtype).max, shape, dtype)


def laid_out(expected, *parts):
    """The weight whose bytes are `expected`, after each array is written to its view of that."""
    pieces = []
    for array, view in parts:
        view[...] = array
        stored = Stored(array.dtype, (array.size,), MemorySource(b"odd" + array.tobytes()), 3)
        strides = tuple(stride // array.itemsize for stride in view.strides)
        pieces.append(Piece(stored, array.shape, strides, (view.ctypes.data - expected.ctypes.data) // array.itemsize))
    return Weight(expected.nbytes, tuple(pieces)), expected


def permuted(shape, order, dtype="u2", seed=0):
    expected = np.zeros([shape[axis] for axis in order], dtype)
    return laid_out(expected, (drawn(shape, dtype, seed), expected.transpose(np.argsort(order))))


def unreadable(shape):
    return Weight(math.prod(shape), (Piece(Stored(np.dtype("u1"), shape, Unreadable()), shape, (1,)),))


def layouts(dtype):
    merged, padded, woven = np.zeros((90, 37), dtype), np.zeros((5, 7, 7, 8), dtype), np.zeros((33, 2, 5), dtype)
    return [
        permuted((), (), dtype),
        permuted((0, 4), (1, 0), dtype),
        permuted((301, 257), (0, 1), dtype),
        permuted((301, 257), (1, 0), dtype),
        permuted((128, 512), (1, 0), dtype),
        permuted((3, 5000), (1, 0), dtype),
        permuted((5000, 3), (1, 0), dtype),
        permuted((9, 4, 70), (1, 0, 2), dtype),
        permuted((6, 1, 5, 3, 3), (0, 3, 1, 4, 2), dtype),
        permuted((2, 3, 2, 3, 2, 3, 2, 3), tuple(reversed(range(8))), dtype),
        laid_out(merged, *((drawn((37, 30), dtype, i), merged[30 * i : 30 * i + 30].T) for i in range(3))),
        laid_out(padded, (drawn((5, 3, 7, 7), dtype), padded[..., :3].transpose(0, 3, 1, 2))),
        laid_out(woven, *((drawn((33, 5), dtype, i), woven[:, i]) for i in range(2))),
        laid_out(np.zeros(100, dtype)),
    ]
