"""Calls that read or write the caller's device arrays."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from cudaep.device.dlpack import Borrowed
from cudaep.device.interface import Device, Event
from cudaep.dtypes import Array
from cudaep.memory.results import result_pool
from cudaep.runtime.arguments import Arguments, way_of
from cudaep.runtime.arrays import DEFAULT_STREAM, DeviceArray, note_finished_with, note_pending_write
from cudaep.runtime.feeds import Feed, check_sharing, check_target
from cudaep.runtime.launcher import Launcher
from cudaep.runtime.linked import Shaped
from cudaep.runtime.plans import CACHED_SHAPES, Plans
from cudaep.runtime.recent import Recent
from cudaep.runtime.route import Route, Way


@dataclass(frozen=True, slots=True)
class _Checked:
    """What holds for all calls with one key."""

    shaped: Shaped
    ways: tuple[int, ...]
    fresh: list[int]  # the outputs that need new arrays, and whose ways follow from where those lie


class DeviceCalls:
    """Arrays are numbered as in `Shaped.arrays`, and `roles` names them in errors."""

    def __init__(self, roles: list[str], device: Device, plans: Plans, launcher: Launcher) -> None:
        self._roles, self._device, self._plans, self._launcher = roles, device, plans, launcher
        self._results = result_pool(device)
        self._handle = launcher.stream.handle
        self._checked: Recent[Hashable, _Checked] = Recent(CACHED_SHAPES)
        self._loose: list[dict[int, list[int]]] = []  # each way in which plans leave axes out of keys, latest first

    def run(
        self, arguments: Arguments, wanted: dict[str, int], wants_all: bool, caller: int | None, warming: bool
    ) -> dict[str, Any]:
        launcher, arrays, given = self._launcher, arguments.arrays, arguments.given
        before, done = arguments.streams, None
        if caller:
            before.add(caller)
            done = self._device.event()
        if shared := arguments.shared_targets():
            check_sharing(self._roles, shared, arrays)
        selection = None if wants_all else tuple(wanted.values())
        checked = self._recall(arguments, selection)
        if checked is None or (route := self._route(checked, arguments, done)) is None:
            route = self._route(self._check(arguments, wanted, selection), arguments, done)
            assert route is not None, "a route serves the shapes that it was made for"
        # Only now, since another thread may have queued a read of a fresh array's block just before it let go.
        launcher.ordering.follow(before)
        for index, register in route.staged:
            route.registers[register] = arrays[index].address
        for index in route.strided_in:
            launcher.copier.restride(arrays[index], route.near[index], inward=True)
        launcher.launch(route, arrays, warming)
        for index in route.strided_out:
            launcher.copier.restride(arrays[index], route.near[index], inward=False)
        outputs = {name: given[index] for name, index in wanted.items()}  # while the GPU works
        if caller and done:
            launcher.ordering.hand_over(caller, done, (arguments, route))
            for index in arguments.told:
                if index >= route.linked.inputs:
                    note_pending_write(given[index], done)
        else:
            arguments.let_go()  # now, since it would otherwise delay the return
            launcher.wait()
            for index in arguments.told:
                note_finished_with(given[index], self._handle)
        return outputs

    def clear(self) -> None:
        self._checked.entries.clear()

    def _recall(self, arguments: Arguments, selection: Hashable) -> _Checked | None:
        for loose in self._loose:
            if checked := self._checked.get((arguments.key(loose), selection)):
                if loose is not self._loose[0]:
                    self._put_first(loose)
                return checked
        return None

    def _put_first(self, loose: dict[int, list[int]]) -> None:
        self._loose = [loose, *(other for other in self._loose if other != loose)]

    def _route(self, checked: _Checked, arguments: Arguments, done: Event | None) -> Route | None:
        """It puts the fresh arrays among the arguments. None if the loose axes have left what the route can serve."""
        shaped, ways = checked.shaped, checked.ways
        if checked.fresh and not done:
            arguments.streams.add(DEFAULT_STREAM)  # where earlier results, whose memory comes round again, were read
        for index in checked.fresh:
            shape, dtype, nbytes = shaped.arrays[index]
            block = self._results.take(nbytes, arguments.streams | {self._handle})
            if done:
                block.readers.add(self._handle)
            arguments.arrays[index] = block
            arguments.given[index] = DeviceArray(self._device, block, shape, dtype, done)
            if way := way_of(block.address, nbytes):
                ways = (*ways[:index], way, *ways[index + 1 :])
        route = self._launcher.route(shaped, ways)
        return route if not shaped.linked.loose or route.stretch(arguments.arrays) else None

    def _check(self, arguments: Arguments, wanted: dict[str, int], selection: Hashable) -> _Checked:
        def to_host(feed: Feed) -> Array:
            if not isinstance(feed, Borrowed):
                return feed
            self._launcher.ordering.follow(arguments.streams)
            return self._launcher.copier.to_host(feed)

        arrays, feeds, ways, twins = arguments.arrays, arguments.feeds, arguments.ways(), arguments.twins()
        inputs = len(feeds)
        shaped = self._plans.find(feeds, to_host, {index: twin - inputs for index, twin in twins.items()})
        for index in range(inputs, len(ways)):
            if ways[index] != Way.UNWANTED:
                check_target(self._roles[index], arrays[index], *shaped.arrays[index][:2])
        for index, twin in twins.items():
            if twin - inputs not in shaped.linked.plan.updated:
                ways[index], ways[twin] = way_of(arrays[index].address, arrays[index].nbytes), Way.STAGED
        fresh = [index for index in wanted.values() if ways[index] == Way.UNWANTED]
        for index in fresh:
            ways[index] = Way.STAGED
        checked = _Checked(shaped, tuple(ways), fresh)
        if not self._plans.host_inputs:  # a key knows nothing of their values
            self._put_first(shaped.linked.loose)
            self._checked.put((arguments.key(shaped.linked.loose), selection), checked)
        return checked
