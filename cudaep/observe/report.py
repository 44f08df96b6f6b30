"""One HTML page on a session: where each weight lives, memory by role, and copies against compute."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING

import jinja2

from cudaep.errors import Error
from cudaep.memory.governor import Role, Tier
from cudaep.observe.opened import Observed
from cudaep.observe.profile import Profile
from cudaep.residency.holder import Holder
from cudaep.residency.placement import Place
from cudaep.units import duration, size

if TYPE_CHECKING:
    from cudaep.observe.trace import Span

DRAWN_SPANS = 5000
LISTED_STEPS = 12
_PLACES = {
    Place.KEEP: "kept on the device",
    Place.STREAM: "streamed from pinned memory",
    Place.MAP: "read in place on the host",
    Place.DISK: "read from disk",
}
_LANES = {"compute": "compute", "wait": "waiting", "copy": "copies", "disk": "disk"}


@dataclass(frozen=True)
class Box:
    """`left` and `width` are percentages of a row."""

    left: float
    width: float
    kind: str
    title: str


@dataclass(frozen=True)
class PlacedWeight:
    name: str
    nbytes: int
    place: Place
    reason: str


def _weights(holder: Holder) -> list[PlacedWeight]:
    """In order of use."""
    placement = holder.placement
    return [
        PlacedWeight(uses[0].name, weight.nbytes, placement.places[weight], placement.reasons.get(weight, ""))
        for weight, uses in holder.demand.uses.items()
        if weight in placement.places
    ]


def _weight_boxes(weights: Sequence[PlacedWeight]) -> Iterator[Box]:
    scale, start = 100 / (sum(weight.nbytes for weight in weights) or 1), 0
    for weight in weights:
        title = f"{weight.name}: {size(weight.nbytes)}, {_PLACES[weight.place]}"
        yield Box(start * scale, weight.nbytes * scale, weight.place.value, title)
        start += weight.nbytes


def _roles(holder: Holder) -> list[tuple[str, str, int]]:
    """Each with the kind of its bar."""
    held, ring = holder.account.held, holder.placement.ring_bytes
    roles = [
        ("kept weights", "keep", max(held(Tier.DEVICE, Role.WEIGHTS) - ring, 0)),
        ("ring for streaming", "stream", ring),
        *((role.value, "other", held(Tier.DEVICE, role)) for role in Role if role is not Role.WEIGHTS),
    ]
    return [role for role in roles if role[2]]


def _lanes(spans: Sequence["Span"], start: int, stop: int) -> Iterator[tuple[str, float, list[Box]]]:
    """Each with the share of the time that it is busy."""
    scale = 100 / max(stop - start, 1)
    for lane, name in _LANES.items():
        boxes = [
            Box(
                (span.start - start) * scale,
                (span.stop - span.start) * scale,
                lane,
                f"{span.name}: {duration((span.stop - span.start) / 1000)}"
                + f", {size(span.nbytes)}" * bool(span.nbytes),
            )
            for span in spans
            if span.lane == lane
        ]
        if boxes:
            yield name, sum(box.width for box in boxes) / 100, boxes


def page(observed: Observed, profile: Profile, spans: Sequence["Span"]) -> str:
    """`spans` are those to draw."""
    with observed._paused() as is_open:
        if not is_open:
            raise Error("a report needs a session or generator that is still open.")
        holder = observed._holder
        weights, roles = _weights(holder), _roles(holder)
    spans = [span for span in spans if span.lane in _LANES][-DRAWN_SPANS:]
    start, stop = min((span.start for span in spans), default=0), max((span.stop for span in spans), default=0)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(size=size, duration=duration)
    template = environment.from_string(resources.files("cudaep.observe").joinpath("report.html").read_text("utf-8"))
    return template.render(
        name=observed.name,
        device=holder.device,
        limit=holder.account.limit,
        metrics=observed.metrics(),
        explanation=observed.explain(),
        weights=weights,
        weight_boxes=list(_weight_boxes(weights)),
        places=[
            (place.value, words, nbytes)
            for place, words in _PLACES.items()
            if (nbytes := sum(weight.nbytes for weight in weights if weight.place is place))
        ],
        roles=roles,
        lanes=list(_lanes(spans, start, stop)),
        window=(stop - start) / 1000,
        profile=profile,
        steps=profile.grouped()[:LISTED_STEPS],
    )
