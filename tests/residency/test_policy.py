"""Placement and the paging pass, with no device."""

import itertools

import numpy as np
import pytest

from cudaep.graph.model import Stored
from cudaep.plan.steps import Address, Kernel, Launch
from cudaep.plan.weights import Piece, Weight
from cudaep.residency import policy
from cudaep.residency.forecast import Forecast
from cudaep.residency.paging import page, visits_of
from cudaep.residency.placement import Demand, Place, Placement, consult, through_ring
from cudaep.residency.policy import by_bytes
from cudaep.residency.ring import lay_out, least_ring, visits_in
from cudaep.residency.uses import Use, uses_of
from tests.residency.paged import MIB

_places = itertools.count()


def weight(nbytes):
    return Weight(nbytes, (Piece(Stored(np.dtype("u1"), (nbytes,), None, next(_places)), (nbytes,), (1,)),))


def step(*addresses):
    return Launch(Kernel("reader", ""), 1, 32, addresses)


def llama():
    """The sizes of the 8B model, with its head in four parts."""
    steps, head = [step(Address(weight(1002 * MIB), looked_up=True))], weight(1002 * MIB)
    for _ in range(32):
        steps += [step(Address(weight(8192)), Address(weight(size * MIB))) for size in (48, 32, 224, 112)]
    part = head.nbytes // 4
    return steps + [step(Address(head, span=range(start, start + part))) for start in range(0, head.nbytes, part)]


USES = uses_of(llama())
WHOLE = sum(use.nbytes for use in USES if not use.looked_up)


def placed(device_bytes, host_bytes=1 << 40):
    return consult(by_bytes, Demand([USES], device_bytes, host_bytes, growing=True))


@pytest.mark.parametrize("budget", [300, 600, 1400, 4096, 8192, 12000, 13500])
def test_little_more_than_the_unavoidable_bytes_are_streamed(budget):
    placement = placed(budget * MIB)
    assert placement.device_bytes <= budget * MIB and placement.nbytes(Place.MAP) == 1002 * MIB
    assert placement.nbytes(Place.STREAM) <= 1.1 * (WHOLE - budget * MIB)


def test_a_smaller_budget_only_changes_the_last_kept_weights():
    kept = [placed(budget * MIB).weights(Place.KEEP) for budget in range(300, 16000, 500)]
    for fewer, more in itertools.pairwise(kept):
        changed = [own for own, other in zip(fewer, more, strict=False) if own != other]
        assert sum(own.nbytes for own in changed) < 1002 * MIB and set(changed) <= set(fewer[-12:])


def test_few_streamed_weights_are_spread_over_the_run():
    placement = placed(WHOLE - 200 * MIB)
    firsts = [use.steps[0] for use in USES if placement.places[use.weight] is Place.STREAM]
    gaps = np.diff([0, *firsts, USES[-1].steps[0]])
    assert len(firsts) == 9 and gaps.max() <= 24 and firsts[0] > 4


@pytest.mark.parametrize("budget", [1400, 4096, 8192, 12000, 13500])
def test_no_copy_waits_for_the_weight_just_before_it(budget):
    visits = visits_of(USES, placed(budget * MIB), 0)
    assert all(late.free_after < early.use.steps[0] for early, late in itertools.pairwise(visits))


def test_where_nothing_fits_the_answer_is_the_smallest_placement():
    assert placed(1).device_bytes < 251 * MIB


def test_a_table_that_cannot_be_pinned_is_kept_before_others():
    placement = placed(8192 * MIB, host_bytes=500 * MIB)
    assert placement.places[USES[0].weight] is Place.KEEP and placement.host_bytes <= 500 * MIB


@pytest.mark.parametrize("seed", range(50))
def test_weights_that_are_live_together_never_overlap_in_the_ring(seed):
    rng = np.random.default_rng(seed)
    uses = [
        Use(weight(size), range(size), False, (int(first), int(first + rng.choice([0, 0, 1, 3, 20]))))
        for first, size in zip(np.sort(rng.integers(0, 40, 30)), rng.integers(1, 9000, 30).tolist(), strict=True)
    ]
    ring = least_ring(uses) + 256 * int(rng.choice([0, 1, 30, 200]))
    spans = [(at, at + len(use.span), use) for at, use in zip(lay_out(uses, ring), uses, strict=True)]
    assert all(start % 256 == 0 and stop <= ring for start, stop, _ in spans)
    for (start, stop, early), (low, high, late) in itertools.combinations(spans, 2):
        assert early.steps[-1] < late.steps[0] or stop <= low or high <= start


@pytest.mark.parametrize("seed", range(50))
def test_each_byte_is_copied_once_and_only_after_its_last_reader(seed):
    rng = np.random.default_rng(seed)
    sizes = (rng.integers(1, 40, 30) * 50_001).tolist()
    firsts = np.sort(rng.integers(0, 60, 30)).tolist()
    uses = [
        Use(weight(size), range(size), False, (first, first + int(rng.choice([0, 0, 0, 2]))))
        for first, size in zip(firsts, sizes, strict=True)
    ]
    visits = visits_in(uses, least_ring(uses) + 256 * int(rng.choice([0, 2000, 5000])))
    for index, (use, at, parts) in enumerate(visits):
        edges = [edge for part in sorted(parts) for edge in part[:2]]
        assert edges[0] == 0 and edges[-1] == len(use.span) and edges[1:-1:2] == edges[2:-1:2]
        for (start, stop, free_after), (early, low, _) in itertools.product(parts, visits[:index]):
            apart = at + stop <= low or low + len(early.span) <= at + start
            assert apart or early.steps[-1] <= free_after < use.steps[0]


def test_in_a_tight_ring_part_of_each_weight_is_copied_while_the_one_before_is_read():
    uses = [Use(weight(4 * MIB), range(4 * MIB), False, (at,)) for at in range(8)]
    for early, late in itertools.pairwise(visits_in(uses, 5 * MIB)):
        assert late.parts[0].free_after < early.use.steps[0] and late.parts[0].stop - late.parts[0].start == MIB


@pytest.mark.parametrize("budget", [12, 24, 36, 38])
def test_weights_that_crowd_the_end_of_a_run_are_paced(budget):
    sizes = [64] * 10 + [200] * 12 + [512, 1152, 512] * 6 + [2048, 4608, 2048] * 3 + [4000]  # a ResNet's, in KiB
    run = uses_of([step(Address(weight(size << 10))) for size in sizes])
    demand, forecast = Demand([run], budget * MIB, 1 << 40), Forecast(run, 0)
    placements = [consult(each, demand) for each in (by_bytes, policy._in_order)]
    paced, plain = (forecast.paged(through_ring(run, each.places), each.ring_bytes) for each in placements)
    assert placements[0].device_bytes <= budget * MIB and paced <= plain * (0.9 if budget > 30 else 1)


def test_only_steps_that_read_the_ring_stop_overlapping():
    kept, streamed, table = weight(512), weight(512), weight(512)
    steps = [
        step(Address(kept)),
        step(Address(streamed)),
        step(Address(table, looked_up=True)),
        step(Address(streamed)),
    ]
    placement = Placement({kept: Place.KEEP, streamed: Place.STREAM, table: Place.MAP}, 512)
    (segment,) = page(steps, visits_of(uses_of(steps), placement, 0), placement, lambda _: 0)
    readers = [each for each in segment.commands if isinstance(each, Launch) and each.kernel.name == "reader"]
    assert [each.overlaps for each in readers] == [True, False, True, False]


def test_a_resident_plan_keeps_its_very_steps():
    steps = llama()
    placement = consult(by_bytes, Demand([uses_of(steps)], 1 << 40, 0))
    assert page(steps, visits_of(uses_of(steps), placement, 0), placement, None)[0].commands == steps
