"""Which of a plan's kernels a call waits for."""

import numpy as np
import pytest

from cudaep.runtime import linked
from tests.models import draw

TEXT = "(float[N, 256] x) => (y) { y = MatMul(x, w) }"
W = draw(256, 128)


def check(session, rows):
    x = draw(rows, 256)
    np.testing.assert_allclose(session.run({"x": x})["y"], x @ W, atol=1e-3)


def test_a_call_loads_only_the_variants_of_its_sizes_and_a_later_size_gets_its_own(emulator, session):
    opened = session(TEXT, {"w": W})
    for _ in range(2):
        check(opened, 2)
    few = set(emulator._kernels)
    for rows in (100, 100, 2, 100):
        check(opened, rows)
    assert few < set(emulator._kernels) and opened.metrics().plans == 1 and opened.metrics().captures == 2


def test_after_warming_up_no_size_loads_a_kernel(emulator, session):
    opened = session(TEXT, {"w": W})
    opened.warm_up({"x": draw(2, 256)})
    loaded = set(emulator._kernels)
    check(opened, 100)
    assert set(emulator._kernels) == loaded


@pytest.mark.parametrize("long", [False, True])
def test_other_variants_are_compiled_behind_a_long_load_or_else_behind_the_first_call(
    emulator, session, monkeypatch, long
):
    behind = set()
    monkeypatch.setattr(emulator, "compile_behind", lambda kernels: behind.update(kernels) or 0)
    monkeypatch.setattr(linked, "LEAST_MODEL_BYTES", 0 if long else 1 << 30)
    opened = session(TEXT, {"w": W})
    at_open = set(behind)
    check(opened, 2)
    assert at_open and (at_open == behind) == long
    loaded = set(emulator._kernels)
    check(opened, 100)
    assert set(emulator._kernels) - loaded <= behind
