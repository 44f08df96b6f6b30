"""The default placement policy.

A run reads its weights in a fixed order, so there is nothing to predict: every byte that is not kept crosses the link
once a run. Weights are given up in one order whatever the budget, so that a change of budget moves only the last few.
Where a forecast finds that slow, as for small models, the streamed weights are chosen for the budget at hand.
"""

from collections import Counter

from cudaep.kernels.clock import RUN_BYTES
from cudaep.plan.weights import Weight
from cudaep.residency.forecast import LINK_RATE, Forecast
from cudaep.residency.pacing import paced
from cudaep.residency.placement import Demand, Place, Placement, through_ring
from cudaep.residency.uses import aligned, usable

SMALL_BYTES = 256 << 10  # starting a smaller copy takes about as long as the copy
BRIEF_STEPS = 16  # a product's variants lie closer together than this
GOOD_ENOUGH = 1.1  # times the least that a run could take
MOST_PACED_BYTES = 1 << 30  # a change of budget may then load all weights again, which must stay cheap
CLEARLY = 0.99  # faster
_GOLDEN = 0.6180339887498949  # any run of its multiples spreads evenly over [0, 1)

_REASONS = {
    Place.KEEP: "it fits",
    Place.STREAM: "it does not fit, and the streamed weights are spread over the run",
    Place.MAP: "steps only look up rows of it",
    Place.DISK: "it fits neither memory_limit nor host_memory_limit",
}


def _order(demand: Demand) -> tuple[list[Weight], list[Weight]]:
    """The weights that are cheap to give up, cheapest first; then those that are small or needed for long."""
    tables: list[Weight] = []
    ranks: dict[Weight, tuple[int, float]] = {}
    costly: list[Weight] = []
    alike: Counter[int] = Counter()
    host = demand.host_bytes
    for weight, uses in demand.uses.items():
        if weight.nbytes < SMALL_BYTES or any(use.steps[-1] - use.steps[0] > BRIEF_STEPS for use in uses):
            costly.append(weight)
        elif demand.is_table(weight) and aligned(weight.nbytes) <= host:
            tables.append(weight)
            host -= aligned(weight.nbytes)
        else:
            # The ring grows with the largest streamed weight, and is taken from what could be kept.
            ranks[weight] = weight.nbytes, -(alike[weight.nbytes] * _GOLDEN % 1)
            alike[weight.nbytes] += 1
    for group in tables, costly:
        group.sort(key=lambda weight: -weight.nbytes)
    return tables + sorted(ranks, key=ranks.__getitem__), costly


def _placement(places: dict[Weight, Place], ring_bytes: int) -> Placement:
    return Placement(places, ring_bytes, {weight: _REASONS[place] for weight, place in places.items()})


def _filled(demand: Demand, places: dict[Weight, Place], room: int, ring: int) -> dict[Weight, Place]:
    """The last weight to go seldom frees just what was lacking, so smaller ones stay in the rest."""
    for weight, place in places.items():
        if place in (Place.STREAM, Place.DISK) and aligned(weight.nbytes) <= room:
            fuller = places | {weight: Place.KEEP}
            # Without it, two large weights may follow each other.
            if max(demand.least_ring(fuller), demand.ample_ring(fuller)) <= ring:
                places, room = fuller, room - aligned(weight.nbytes)
    return places


def keep_all(demand: Demand) -> Placement:
    cheap, costly = _order(demand)
    return _placement(dict.fromkeys(reversed(cheap + costly), Place.KEEP), 0)


def by_bytes(demand: Demand) -> Placement:
    """In the one order, unless another choice of streamed weights is clearly faster."""
    placement = _in_order(demand)
    if demand.growing or not placement.weights(Place.STREAM) or placement.weights(Place.DISK):
        return placement
    run = max(reversed(demand.runs), key=lambda run: sum(use.nbytes for use in run))
    if sum(use.nbytes for use in run) > MOST_PACED_BYTES:
        return placement
    whole = {use.weight for use in run if not use.looked_up and use.nbytes == aligned(use.weight.nbytes)}
    reads = Counter(use.weight for use in run if not use.looked_up)
    if not all(weight in reads for weight in placement.weights(Place.STREAM)):
        return placement
    forecast = Forecast(run, demand.scratch_bytes)
    places = {**placement.places, **dict.fromkeys(placement.weights(Place.STREAM), Place.KEEP)}
    lacking = Placement(places).device_bytes + RUN_BYTES - usable(demand.device_bytes)
    time = forecast.paged(through_ring(run, placement.places), placement.ring_bytes)
    if time <= GOOD_ENOUGH * max(forecast.resident, lacking / LINK_RATE):
        return placement
    cheap = whole.intersection(_order(demand)[0])
    uses = [use for use in run if not use.looked_up and use.weight in cheap and reads[use.weight] == 1]
    best = min(paced(forecast, uses, lacking), key=lambda each: each.microseconds, default=None)
    if best is None or best.microseconds > CLEARLY * time:
        return placement
    places |= {use.weight: Place.STREAM for use in best.streamed}
    other = _placement(places, best.ring_bytes)
    fits = other.host_bytes <= demand.host_bytes and demand.least_ring(places) <= best.ring_bytes
    return other if fits else placement


def _in_order(demand: Demand) -> Placement:
    """Keeps as many bytes as fit beside a ring in which one weight is copied while another is read."""
    resident = keep_all(demand)
    kept = resident.device_bytes
    if kept <= demand.device_bytes:
        return resident
    cheap, costly = _order(demand)
    places, host = dict(resident.places), demand.host_bytes
    widest = 0
    for count, weight in enumerate(cheap + costly, 1):
        size = aligned(weight.nbytes)
        kept -= size
        if size > host:
            places[weight] = Place.DISK
        else:
            places[weight] = Place.MAP if demand.is_table(weight) else Place.STREAM
            host -= size
        if places[weight] is not Place.MAP:
            widest = max(widest, *(use.nbytes for use in demand.uses[weight]))
        room = usable(demand.device_bytes - kept - RUN_BYTES * bool(widest))
        if room < widest or room < (least := demand.least_ring(places)):
            continue
        # A ring too small to overlap the copies with the steps is still better than giving up the costly weights.
        ring = max(least, demand.ample_ring(places))
        if room >= ring or count >= len(cheap):
            ring = min(ring, room)
            return _placement(_filled(demand, places, room - ring, ring), ring)
    return min(resident, _placement(places, demand.least_ring(places)), key=lambda each: each.device_bytes)
