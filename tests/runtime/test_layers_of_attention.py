"""Decoding steps whose later layers read their caches early, and whose splits meet in clusters of any size."""

import numpy as np
import pytest

from tests.models import draw
from tests.runtime.cases import host, on_device

LAYERS, HEADS, SIZE, CAPACITY = 3, 7, 16, 700
CACHES = [f"{part}{layer}" for layer in range(LAYERS) for part in "kv"]
MODEL = (
    f"(float[B, 1, {HEADS * SIZE}] y0, float[B, 1, {SIZE}] new, int32[B] lengths, "
    + ", ".join(f"float[B, 1, P, {SIZE}] past_{name}" for name in CACHES)
    + f") => (y{LAYERS}, {', '.join(CACHES)}) {{ last = Sub(lengths, one) "
    + " ".join(
        f"y{i + 1}, k{i}, v{i} = com.microsoft.GroupQueryAttention<num_heads = {HEADS}, kv_num_heads = 1>"
        f"(y{i}, new, new, past_k{i}, past_v{i}, last, total)"
        for i in range(LAYERS)
    )
    + "}"
)
CONSTANTS = {"one": np.array(1, np.int32), "total": np.array(CAPACITY, np.int32)}


def reference(y, new, lengths, caches):
    y = y.reshape(-1, HEADS, SIZE).astype(np.float64)
    for k, v in zip(caches[::2], caches[1::2], strict=True):
        for row, length in enumerate(lengths):
            k[row, 0, length - 1] = v[row, 0, length - 1] = new[row, 0]
            weights = np.exp(y[row] @ k[row, 0, :length].T / SIZE**0.5)
            y[row] = weights / weights.sum(-1, keepdims=True) @ v[row, 0, :length]
    return y.reshape(len(y), 1, -1)


@pytest.mark.parametrize(
    "batch", [2, *(pytest.param(n, marks=pytest.mark.gpu) for n in (1, 18, 21, 25, 33, 40, 60, 70))]
)
def test_each_step_sees_its_own_lengths_and_the_rows_of_the_step_before(session, batch):
    s = session(MODEL, CONSTANTS)
    plain = [draw(batch, 1, CAPACITY, SIZE, seed=seed) for seed in range(len(CACHES))]
    caches = dict(zip(CACHES, map(on_device, plain), strict=True))
    starts = np.random.default_rng(batch).integers(1, CAPACITY - 1, batch, np.int32)
    for step, lengths in enumerate([starts, starts + 1, CAPACITY - starts, np.full_like(starts, CAPACITY)]):
        y, new = 4 * draw(batch, 1, HEADS * SIZE, seed=step), draw(batch, 1, SIZE, seed=step)
        inputs = {"y0": y, "new": new, "lengths": lengths} | {f"past_{name}": caches[name] for name in CACHES}
        got = host(s.run(inputs, out=caches)[f"y{LAYERS}"])
        np.testing.assert_allclose(got, reference(y, new, lengths, plain), atol=2e-5)
