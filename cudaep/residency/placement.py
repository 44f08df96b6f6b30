"""What a placement policy is asked, and what it answers. None of it needs a device."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import TypeAlias

from cudaep.errors import OptionError
from cudaep.kernels.clock import RUN_BYTES
from cudaep.plan.weights import Weight
from cudaep.residency.ring import ample_ring, least_ring
from cudaep.residency.uses import Use, aligned


class Place(Enum):
    KEEP = "keep"  # in device memory
    STREAM = "stream"  # in pinned memory, and copied through the ring on every run
    MAP = "map"  # in pinned memory, where lookups read it
    DISK = "disk"  # in the model's files, and read into the ring on every run


PINNED = (Place.STREAM, Place.MAP)


def through_ring(uses: Iterable[Use], places: Mapping[Weight, Place]) -> list[Use]:
    """A lookup reads pinned memory in place, even where other steps have the same weight streamed."""
    return [
        use for use in uses if (place := places[use.weight]) is Place.DISK or (place in PINNED and not use.looked_up)
    ]


@dataclass(frozen=True)
class Placement:
    """`places` has every weight. Moves are cheapest if the kept ones that come last are the first to be given up."""

    places: Mapping[Weight, Place]
    ring_bytes: int = 0  # more than the least that works lets copies run ahead of the steps
    reasons: Mapping[Weight, str] = field(default_factory=dict)

    def weights(self, *places: Place) -> list[Weight]:
        return [weight for weight, place in self.places.items() if place in places]

    def nbytes(self, *places: Place) -> int:
        return sum(weight.nbytes for weight in self.weights(*places))

    @property
    def keeps_all(self) -> bool:
        return all(place is Place.KEEP for place in self.places.values())

    @property
    def device_bytes(self) -> int:
        ring = self.ring_bytes and self.ring_bytes + RUN_BYTES
        return ring + sum(aligned(weight.nbytes) for weight in self.weights(Place.KEEP))

    @property
    def host_bytes(self) -> int:
        return sum(aligned(weight.nbytes) for weight in self.weights(*PINNED))


@dataclass(frozen=True)
class Demand:
    """`runs` has each plan's uses in order. The budgets are for a placement's `device_bytes` and `host_bytes`."""

    runs: Sequence[Sequence[Use]]
    device_bytes: int
    host_bytes: int
    scratch_bytes: int = 0  # what runs hold beside the weights, which hints at how long their steps take
    growing: bool = False  # a cache will keep taking from the budget, so moves should be cheap

    @cached_property
    def uses(self) -> dict[Weight, list[Use]]:
        """Every weight, in order of first use."""
        found: dict[Weight, list[Use]] = {}
        for run in self.runs:
            for use in run:
                found.setdefault(use.weight, []).append(use)
        return found

    def is_table(self, weight: Weight) -> bool:
        """Whether it can be mapped."""
        return all(use.looked_up for use in self.uses[weight])

    def least_ring(self, places: Mapping[Weight, Place]) -> int:
        return max((least_ring(through_ring(run, places)) for run in self.runs), default=0)

    def ample_ring(self, places: Mapping[Weight, Place]) -> int:
        """With this, copies overlap the steps."""
        return max((ample_ring(through_ring(run, places)) for run in self.runs), default=0)


# Where nothing fits the device's budget, a policy answers with its smallest placement.
Policy: TypeAlias = Callable[[Demand], Placement]


def consult(policy: Policy, demand: Demand) -> Placement:
    """The policy's answer, checked, and with a ring that works."""
    answer = policy(demand)
    if not isinstance(answer, Placement) or not isinstance(answer.places, Mapping):
        raise OptionError(f"the placement policy must return a Placement, and gave {type(answer).__name__}.")
    places = {weight: place for weight, place in answer.places.items() if weight in demand.uses}
    for weight, uses in demand.uses.items():
        if not isinstance(places.get(weight), Place):
            raise OptionError(f"the placement policy gave no Place for {uses[0].name}. Place all of demand.uses.")
        if places[weight] is Place.MAP and not demand.is_table(weight):
            raise OptionError(
                f"the placement policy maps {uses[0].name}, which a step reads whole. Map only where demand.is_table."
            )
    least = demand.least_ring(places)
    placement = Placement(places, least and max(aligned(int(answer.ring_bytes)), least), answer.reasons)
    if placement.host_bytes > demand.host_bytes:
        raise OptionError(
            f"the placement policy pins {placement.host_bytes:,} bytes, where demand.host_bytes allows "
            f"{demand.host_bytes:,}. Leave more on disk, or raise host_memory_limit."
        )
    return placement
