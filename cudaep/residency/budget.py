"""How much device memory a session's weights may have, and the placement that its policy chooses for that."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from cudaep.device.interface import Device
from cudaep.errors import OutOfMemoryError
from cudaep.memory.governor import Role, Tier
from cudaep.memory.tenant import Tenant
from cudaep.options import Options
from cudaep.plan.weights import Weight
from cudaep.residency.placement import Demand, Place, Placement, Policy, consult
from cudaep.residency.policy import by_bytes, keep_all
from cudaep.residency.store import Store
from cudaep.residency.uses import Use
from cudaep.units import spelled

STEP_BYTES = 64 << 20  # a growing KV cache takes at least this from the weights, or a 64th of the limit
SLACK_UNITS = 8  # of the headroom, which a later plan's few constants may take

Runs: TypeAlias = dict[tuple[Use, ...], None]


class Choice(NamedTuple):
    placement: Placement
    runs: Runs
    footprint: int = 0
    room: int = 0  # what it was chosen for
    shares: bool = True  # heaps with other sessions


class Bounds(NamedTuple):
    """For weights and ring, once other sessions have given what they can."""

    wished: int  # which leaves the card its headroom
    most: int
    by_card: bool  # and not by a limit


class Budget:
    """It moves no weight. A `reserve` is the bytes that the session is about to need besides."""

    def __init__(self, device: Device, tenant: Tenant, store: Store, options: Options) -> None:
        self._device, self._tenant, self._account, self._store = device, tenant, tenant.account, store
        self._paging = options.paging
        self._policy: Policy = (options.placement or by_bytes) if options.paging else keep_all
        self._capacity = device.memory_info()[1]

    @property
    def step(self) -> int:
        return min(STEP_BYTES, (self._account.limit or self._capacity) // 64)

    @property
    def slack(self) -> int:
        return SLACK_UNITS * self._store.heaps.unit

    @property
    def margin(self) -> int:
        """What the weights leave alone, where the room keeps changing by a little."""
        return self.step if self._account.limit is None or self._account.held(Tier.DEVICE, Role.KV) else 0

    @property
    def beside_weights(self) -> int:
        """The loader's own memory does not count, since it is gone before anything else is leased."""
        held = self._account.held
        return held(Tier.DEVICE, Role.ACTIVATIONS) + held(Tier.DEVICE, Role.KV) + self._tenant.lacking

    def bounds(self, reserve: int = 0) -> Bounds:
        governor, landlord = self._account.governor, self._tenant.landlord
        taken, fixed = self.beside_weights + reserve, landlord.fixed_bytes(self._tenant)
        card = self._device.memory_info()[0] + governor.charged() - fixed - taken
        wished = card - landlord.headroom(self._capacity)
        limits = self._account.own_limit, governor.limit and governor.limit - fixed
        most = min([card, *(limit - taken for limit in limits if limit is not None)])
        return Bounds(min(wished, most), most, wished < most)

    def keeps_all(self, weights: Iterable[Weight], room: int) -> bool:
        return self._measured(Placement(dict.fromkeys(weights, Place.KEEP)), {}, room).footprint <= room

    def choose(self, runs: Runs, room: int, reserve: int = 0) -> Choice:
        """The policy counts plain bytes, so it is asked again where rounding heaps up takes more than `room`."""
        budget = usable = max(room - room % self._store.heaps.unit, 0)
        scratch, growing = self._account.held(Tier.DEVICE, Role.ACTIVATIONS) + reserve, bool(self._tenant.caches)
        while True:
            placement = consult(self._policy, Demand(list(runs), budget, self._store.host_limit, scratch, growing))
            choice = self._measured(placement, runs, room)
            if choice.footprint <= usable or placement.device_bytes > budget or not budget:
                return choice
            budget = max(placement.device_bytes - (choice.footprint - usable), 0)

    def within(self, runs: Runs, wished: int, most: int, reserve: int, role: Role | None = None) -> Choice:
        """For `wished` bytes. Past `most` it is refused, in the name of the `role` that wants the reserve, if any."""
        choice = self.choose(runs, wished, reserve)
        if choice.footprint > wished or not choice.placement.keeps_all:
            before = self.bounds()
            self._account.governor.empty_caches(Tier.DEVICE)
            after = self.bounds()
            if after.wished > before.wished:
                choice = self.choose(runs, wished + after.wished - before.wished, reserve)
            most += after.most - before.most
        if choice.footprint > most:
            what = f"{spelled(reserve)} more for {role.value}" if role else "a run with its weights"
            raise self._refusal(choice.footprint + self.beside_weights + reserve, what)
        return choice

    def _measured(self, placement: Placement, runs: Runs, room: int) -> Choice:
        """Heaps are shared, unless only heaps of its own would fit."""
        shared, own = (
            Choice(placement, runs, self._store.heaps.footprint(self._store.wanted(placement, shares)), room, shares)
            for shares in (True, False)
        )
        return shared if shared.footprint <= max(room, own.footprint) else own

    def _refusal(self, least: int, what: str) -> OutOfMemoryError:
        own, total = self._account.own_limit, self._account.governor.limit
        fixed = self._tenant.landlord.fixed_bytes(self._tenant)
        remedy = "use a smaller batch or model" if self._paging else "let the weights stream with paging=True"
        if own is not None and least > own:
            return OutOfMemoryError(
                f"{what} would pass the memory limit of {spelled(own)}. The smallest limit that works is "
                f"{least:,} bytes. Raise memory_limit, or {remedy}."
            )
        if total is not None and not (least + fixed <= total and self.bounds().by_card):
            return OutOfMemoryError(
                f"{what} would pass the process's memory limit of {spelled(total)}, of which other sessions cannot "
                f"give up {spelled(fixed)}. The smallest limit that works is {least + fixed:,} bytes. Raise it with "
                f"cudaep.set_memory_limit, close other sessions, or {remedy}."
            )
        return OutOfMemoryError(
            f"{self._device.name} has no room for {what}: running takes at least {spelled(least)} in all, and "
            f"{spelled(self._device.memory_info()[0])} are free. Close other sessions, drop results that are no "
            f"longer needed, or {remedy}."
        )
