"""Code that is recalled is the code that would have been written."""

import gc
from contextlib import closing

import numpy as np
import pytest

from cudaep.graph.read import open_model
from cudaep.kernels import generator, recall
from cudaep.plan.sizes import Size
from cudaep.plan.steps import Address, Launch, Scratch
from cudaep.plan.traits import Traits
from cudaep.runtime.planner import Planner
from tests.generation.decoders import decoder
from tests.models import model

NEARLY_ALIKE = model(
    """(float[N, 8] x, float[N, 8] z, int64[N] i, int64[N] j) => (a, b, c, d, e, f, g, h, k, l) {
    a = Mul(x, two) b = Mul(z, three) c = Add(x, x) d = Add(x, z) e = Sub(x, row) f = Sub(z, other_row)
    g = Gather(x, i) h = Gather(z, j) k = Softmax<axis=0>(x) l = Softmax<axis=1>(z) }""",
    two=np.float32(2), three=np.float32(3), row=np.arange(8, dtype="f4"), other_row=-np.arange(8, dtype="f4"),
)  # fmt: skip


def spelled_launches(source):
    numbers = {}

    def plain(operand):
        if isinstance(operand, Address):
            buffer = operand.buffer
            return numbers.setdefault(buffer, len(numbers)) if isinstance(buffer, Scratch) else buffer, plain(
                operand.offset
            )
        return operand.terms if isinstance(operand, Size) else operand

    _, plan = Planner(source.model, Traits(90, 64, 64 << 10), tf32=False).try_out()
    launches = [step for step in plan.steps if isinstance(step, Launch)]
    return [(step.kernel, step.threads, plain(step.blocks), *map(plain, step.arguments)) for step in launches]


@pytest.mark.parametrize("form", ["grouped", "nearly alike"])
def test_recalled_launches_equal_written_ones(form, monkeypatch):
    written, write = [], generator._kernel
    monkeypatch.setattr(generator, "_kernel", lambda *arguments: written.append(1) or write(*arguments))
    thresholds = gc.get_threshold()
    with closing(open_model(decoder(form) if form == "grouped" else NEARLY_ALIKE, None)) as source:
        recalled, fewer = spelled_launches(source), len(written)
        monkeypatch.setattr(recall, "_structure", lambda _: object())
        assert spelled_launches(source) == recalled
    assert fewer < len(written) - fewer
    assert gc.get_threshold() == thresholds
