"""Cases for the kernels that are no steps of a plan: the loader's, the clocks and the copy for strided arrays."""

import functools
import itertools

import numpy as np

from cudaep import dtypes
from cudaep.kernels import clock, packing, scatter, transfer
from cudaep.observe import timed
from cudaep.residency.boxes import Box
from cudaep.residency.transfer import scatter_call
from tests.reliability.isolation import launch_alone


def _strides(array):
    return tuple(stride // array.itemsize for stride in array.strides)


def _lay_out(shape, order, size, skew):
    values = np.random.default_rng(0).integers(0, 256, shape).astype(f"u{size}")
    target = np.zeros_like(values.transpose(order), order="C")
    written = target.transpose(np.argsort(order))
    source = np.zeros(-(-(skew + values.nbytes) // scatter.READ_BYTES) * scatter.READ_BYTES, np.uint8)
    source[skew : skew + values.nbytes] = values.view(np.uint8).ravel()
    box = Box(None, 0, 0, size, shape, _strides(values), _strides(written))
    launch_alone([target, source], lambda to, at: scatter_call(box._replace(target=to), at + skew))
    assert np.array_equal(written, values)


def laying_out():
    layouts = ((301, 203), (1, 0)), ((3, 20001), (0, 1)), ((1001, 3), (1, 0)), ((9, 5, 3, 3), (0, 2, 3, 1))
    for (shape, order), (size, skew) in itertools.product(layouts, [(1, 0), (2, 6), (4, 3), (8, 8)]):
        _lay_out(shape, order, size, skew)


def _pack(dtype, room):
    values = np.random.default_rng(0).integers(64, 128, (37, 192)).astype(dtype)
    values[::5, ::7] = 1e-4
    planes, claimed = packing.Planes(*values.shape, room), np.zeros(1, np.uint32)
    rectangle = functools.partial(packing.pack_values, planes, rows=range(planes.rows), columns=range(planes.columns))
    launch_alone(
        [np.zeros(planes.nbytes, np.uint8), values, claimed],
        lambda to, at, count: (packing.pack(dtype), rectangle(to, source=at, claimed=count)),
    )
    return claimed.item()


def packing_weights():
    """With too small a pool of escapes, and then with the one that it asked for."""
    for dtype in dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT32:
        escapes = _pack(dtype, 4)
        assert _pack(dtype, escapes) == escapes > 4


def restriding():
    source = np.arange(37 * 301, dtype=np.uint16).reshape(37, 301)
    target = np.zeros((301, 37), np.uint16)
    axes = 301, 37, 1, 37, 1, 301, *[1, 0, 0] * (transfer.RESTRIDE_RANK - 2)
    blocks = -(-source.size // transfer.THREADS)
    launch_alone([target, source], lambda to, at: (transfer.restride(2), (blocks, to, at, source.size, *axes)))
    assert np.array_equal(target, source.T)


def clocks():
    time, run, totals = np.zeros(1, np.int64), np.zeros(clock.RUN_BYTES, np.uint8), np.zeros(1, clock.TOTAL)
    launch_alone([time], lambda at: (timed._stamp(0), (1, at)))
    for moment, step in clock.READINGS.items():
        launch_alone([run, totals], lambda *at, moment=moment, step=step: (step, (1, moment, *at, 7)))
    assert time.item() and totals["nbytes"] == 7
