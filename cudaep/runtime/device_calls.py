"""Calls that read or write the caller's device arrays."""

from collections.abc import Mapping
from typing import Any

from cudaep.device.dlpack import Borrowed
from cudaep.device.interface import Device
from cudaep.dtypes import Array
from cudaep.errors import InputError
from cudaep.graph.model import Model
from cudaep.memory.results import result_pool
from cudaep.runtime.arrays import DEFAULT_STREAM, DeviceArray, note_finished_with, note_pending_write
from cudaep.runtime.feeds import Feed
from cudaep.runtime.launcher import Launcher
from cudaep.runtime.linked import Shaped
from cudaep.runtime.plans import Plans
from cudaep.runtime.route import Way, overlap, way_of


class DeviceCalls:
    """Arrays are numbered as in `Shaped.arrays`."""

    def __init__(self, model: Model, device: Device, plans: Plans, launcher: Launcher) -> None:
        self._model, self._device, self._plans, self._launcher = model, device, plans, launcher
        self._results = result_pool(device)
        self._handle = launcher.stream.handle
        self._idle_ways: list[int] = [*[Way.HOST] * len(model.inputs), *[Way.UNWANTED] * len(model.outputs)]

    def run(
        self,
        feeds: list[Feed],
        targets: dict[int, Borrowed],
        given: Mapping[int, Any],
        wanted: dict[str, int],
        caller: int | None,
        warming: bool,
    ) -> dict[str, Any]:
        """`given` holds what the feeds and the targets were borrowed from."""
        launcher = self._launcher
        arrays = {index: feed for index, feed in enumerate(feeds) if type(feed) is Borrowed} | targets
        fresh = [index for index in wanted.values() if index not in targets]
        before = {a.producer_stream or DEFAULT_STREAM for a in arrays.values() if a.producer_stream is not None}
        if caller or fresh:
            before.add(caller or DEFAULT_STREAM)  # where earlier results, whose memory comes round again, were read

        def to_host(feed: Feed) -> Array:
            if not isinstance(feed, Borrowed):
                return feed
            launcher.ordering.follow(before)
            return launcher.copier.to_host(feed)

        shaped = self._plans.find(feeds, to_host)
        ways, addresses = self._idle_ways.copy(), {}
        for index, array in arrays.items():
            addresses[index] = array.address
            ways[index] = Way.STRIDED if array.strides else way_of(array.address, array.nbytes)
        for index in targets:
            if self._check_target(index, shaped, arrays) and ways[index] > 0:
                ways[index] = Way.STAGED
        done = self._device.event() if caller else None
        results: dict[int, DeviceArray] = {}
        for index in fresh:
            shape, dtype, nbytes = shaped.arrays[index]
            block = self._results.take(nbytes, before | {self._handle})
            if caller:
                block.readers.add(self._handle)
            addresses[index], ways[index] = block.address, way_of(block.address, nbytes)
            results[index] = DeviceArray(self._device, block, shape, dtype, done)
        route = launcher.route(shaped, tuple(ways))
        # Only now, since another thread may have queued a read of one of those blocks just before it let go.
        launcher.ordering.follow(before)
        for index, register in route.staged:
            route.registers[register] = addresses[index]
        for index in route.strided_in:
            launcher.copier.restride(arrays[index], route.near[index], inward=True)
        launcher.launch(route, feeds, warming)
        for index in route.strided_out:
            launcher.copier.restride(arrays[index], route.near[index], inward=False)
        if caller and done:
            launcher.ordering.hand_over(caller, done, (arrays, results, route))
            for index in targets:
                note_pending_write(given[index], done)
        else:
            launcher.wait()
            for source in given.values():
                note_finished_with(source, self._handle)
        return {name: given[index] if index in targets else results[index] for name, index in wanted.items()}

    def _check_target(self, index: int, shaped: Shaped, arrays: dict[int, Borrowed]) -> bool:
        """Whether it shares memory with another array, as an input that must be read before it is written."""
        target, inputs = arrays[index], len(self._model.inputs)
        role = f"out[{self._model.outputs[index - inputs].name!r}]"
        shape, dtype, _ = shaped.arrays[index]
        if target.shape != shape or target.dtype != dtype:
            raise InputError(f"{role} is {target.dtype} {list(target.shape)}, but the output is {dtype} {list(shape)}.")
        if target.read_only or (
            target.strides and any(n > 1 and not s for n, s in zip(shape, target.strides, strict=True))
        ):
            raise InputError(f"{role} is read-only or broadcast, and cannot be written.")
        shared = {i: other for i, other in arrays.items() if i != index and overlap(target, other)}
        for i, other in shared.items():
            interleaved = target.strides and other.strides and target.address != other.address
            if i >= inputs and not interleaved:
                raise InputError(f"{role} shares memory with another array of out.")
        return bool(shared)
