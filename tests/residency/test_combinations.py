"""Where packing, paging, seams and the sharing of a device meet."""

import functools
import threading
import time

import numpy as np
import pytest

import cudaep
from cudaep.memory.governor import Tier, governor_for
from cudaep.memory.landlord import landlord_for
from cudaep.memory.tenant import Offer
from cudaep.residency import packer
from cudaep.runtime.seams.backend import Backend
from tests.generation.decoders import decoder
from tests.models import model
from tests.packing.matrices import matrix
from tests.residency.crowd import in_threads
from tests.residency.paged import MIB
from tests.seams.test_memory import layered


@pytest.mark.parametrize("seed", range(8))
def test_a_table_that_was_packed_twice_is_looked_up_right_during_its_refill(seed, emulator, opened, monkeypatch):
    emulator(seed=seed)
    monkeypatch.setattr(packer, "escapes_per_tile", lambda *_: 0.0)
    table, ids = matrix(256, 128, np.float32, "heavy tails"), np.array([3, 200])
    body = "y = Gather(table, ids) h = MatMul(y, w) turned = Transpose(table) logits = MatMul(h, turned)"
    graph = model(f"(int64[N] ids) => (y, logits) {{ {body} }}", table=table, w=matrix(128, 128, np.float32))
    session = opened(graph, weight_compression="always")
    assert session.metrics().packed_bytes
    for _ in range(3):
        session.sleep()
        np.testing.assert_array_equal(session.run({"ids": ids})["y"], table[ids])


def test_a_load_that_lacks_room_does_not_wait_for_a_session_that_waits_for_it(emulator):
    landlord = landlord_for(emulator())
    landlord.set_limit(MIB)
    loading, waiting = (landlord.admit(landlord.governor.account(None), evictable=True) for _ in range(2))
    loading.family = waiting.family = "a file"
    loading.loading, loading.callee = True, None

    def wait():
        with landlord.turn(waiting, Offer.WEIGHTS):
            return not loading.loading

    def load():
        while waiting.offer is None:
            time.sleep(0.001)
        with landlord.turn(loading, Offer.NOTHING):
            short = landlord.make_room(loading, lambda: 3 * MIB)
        loading.loading = False
        return short

    assert in_threads(wait, load) == [True, 2 * MIB]


def test_memory_stays_on_the_ledger_until_it_is_free(emulator, opened, monkeypatch):
    """Another thread could otherwise lease it first, and the two would pass the limit together."""
    device, unlisted = emulator(), []

    def watched(free):
        def call(*arguments):
            unlisted.append(device.used_bytes() - governor_for(device).held(Tier.DEVICE))
            free(*arguments)

        return call

    for name in "free", "unmap", "release_page":
        monkeypatch.setattr(device, name, watched(getattr(device, name)))
    with opened(layered()) as session, opened(decoder("grouped"), cudaep.Generator) as generator:
        session.run({"x0": np.ones((2, 512), np.float32)})
        list(generator.generate([5, 6], 2))
        session.sleep()
        generator.sleep()
    assert unlisted and max(unlisted) <= 0 == device.used_bytes()


def test_calls_with_seams_that_fit_one_at_a_time_all_end_with_their_own_random_numbers(emulator, opened, monkeypatch):
    emulator()
    text = """(float[1] x, int64 n) => (y) {
        r = RandomUniformLike<seed=1.0>(x)
        z = Loop(n, "") <body = b (i, c) => (c, float[] out) { out = Expand(r, size) }>
        y = Slice(z, zeros, ones)
    }"""
    graph, feed = model(text, size=[1 << 14], zeros=[0, 0], ones=[1, 1]), {"x": np.float32([0]), "n": 12}
    alone, *sessions = (opened(graph, allocator="plain") for _ in range(3))
    expected = [alone.run(feed)["y"].item() for _ in range(2)]
    limit = alone.metrics().peak_device_bytes + (1 << 16)
    alone.close()
    cudaep.set_memory_limit(limit)
    both, joined, join = threading.Barrier(2), [], Backend.join

    def join_together(*arguments):
        joined.append(arguments[0])
        if len(joined) <= 2:
            both.wait(60)
        join(*arguments)

    def answers(session):
        return [session.run(feed)["y"].item() for _ in expected]

    monkeypatch.setattr(Backend, "join", join_together)
    assert in_threads(*(functools.partial(answers, session) for session in sessions)) == [expected] * 2
    assert len(joined) > 4 and cudaep.memory_usage().peak_device_bytes <= limit
