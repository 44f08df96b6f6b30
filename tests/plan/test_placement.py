import itertools
import random

import pytest

from cudaep.plan.placement import ALIGNMENT, place
from cudaep.plan.sizes import Trace
from cudaep.plan.steps import Address, Kernel, Launch, Scratch
from cudaep.plan.tape import Tape


def step(*buffers):
    return Launch(Kernel("unused", ""), 1, 1, tuple(map(Address, buffers)))


@pytest.mark.parametrize("seed", range(5))
def test_live_buffers_never_overlap_at_any_size(seed):
    rng, trace = random.Random(seed), Trace()
    n = trace.symbol("n", 10)
    buffers = [Scratch(rng.choice([n, 4 * n, n * n, 1000])) for _ in range(12)]
    uses = [rng.sample(buffers[i : i + 4], 2) for i in range(10)]
    offsets, total = place([step(*used) for used in uses], ())
    assert not trace.guards
    tape = Tape(locate=None)
    symbol, end = tape.register(n), tape.register(total)
    spans = {buffer: [tape.register(at), tape.register(at + buffer.nbytes)] for buffer, at in offsets.items()}
    lives = {buffer: [i for i, used in enumerate(uses) if buffer in used] for buffer in offsets}
    arithmetic = tape.finish()
    for size in 1, 10, 5000:
        registers = arithmetic.registers()
        registers[symbol] = size
        arithmetic.run(registers)
        for a, b in itertools.permutations(offsets, 2):
            (a_start, a_end), (b_start, b_end) = registers[spans[a]], registers[spans[b]]
            assert a_start % ALIGNMENT == 0 and a_end <= registers[end]
            assert lives[a][-1] < lives[b][0] or lives[b][-1] < lives[a][0] or a_end <= b_start or b_end <= a_start


def test_a_chain_needs_two_buffers():
    buffers = [Scratch(1024) for _ in range(10)]
    assert place([step(a, b) for a, b in itertools.pairwise(buffers)], ())[1] == 2048
