"""One model on one device: the state behind a session. It is used by one thread at a time."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from cudaep.device import open_device
from cudaep.device.dlpack import Borrowed
from cudaep.dtypes import Array
from cudaep.errors import CaptureError, InputError
from cudaep.graph.model import Model
from cudaep.memory.arena import open_arena
from cudaep.memory.governor import Role, Tier, governor_for
from cudaep.memory.pinned import pinned_pool
from cudaep.memory.results import result_pool
from cudaep.observe.explain import explain
from cudaep.observe.metrics import Metrics
from cudaep.options import Options
from cudaep.plan.plan import Plan
from cudaep.residency.holder import Holder
from cudaep.runtime.arrays import DEFAULT_STREAM, DeviceArray
from cudaep.runtime.copier import Copier
from cudaep.runtime.feeds import Feed, FeedReader, unknown_name
from cudaep.runtime.linked import Linked, Shaped
from cudaep.runtime.ordering import Ordering, stream_handle
from cudaep.runtime.planner import Planner
from cudaep.runtime.plans import Plans
from cudaep.runtime.recent import Recent
from cudaep.runtime.route import MAILBOX_BYTES, Route, Way, arena_offsets, overlap, way_of

CACHED_ROUTES = 128


class Engine:
    def __init__(self, model: Model, options: Options) -> None:
        self._model, self._options = model, options
        self._device = device = open_device(options.device)
        self._inputs = len(model.inputs)
        self._outputs = {info.name: index for index, info in enumerate(model.outputs, self._inputs)}
        self._host_ways = self._ways([Way.HOST] * self._inputs, self._outputs, Way.HOST)
        self._metrics = Metrics()
        self._fallback_reasons: set[str] = set()
        self._routes: Recent[tuple[Shaped, tuple[int, ...]], Route] = Recent(CACHED_ROUTES)
        self._planner = Planner(model, device.traits, options.allow_tf32)
        self._account = governor_for(device).account(options.limit_bytes(device.memory_info()[1]))
        self._pinned, self._results = pinned_pool(device), result_pool(device)
        with ExitStack() as undo:
            self._stream = stream = device.stream()
            undo.callback(stream.close)
            self._ordering, self._copier = Ordering(device, stream), Copier(device, stream, self._metrics)
            self._reader = FeedReader(model, device, stream.handle)
            self._holder = Holder(device, self._account, options.allocator)
            undo.callback(self._holder.close, stream)
            self._arena = open_arena(device, self._account, Role.ACTIVATIONS, options.allocator)
            undo.callback(self._arena.close, stream)
            self._mailbox = self._copier.pinned(MAILBOX_BYTES)
            undo.callback(self._mailbox.release)
            self._fault = self._mailbox.array[:8].data.cast("q")
            self._fault[0] = 0
            self._plans = Plans(model, self._planner, self._reader, self._link, self._to_host)
            undo.callback(self._plans.clear)
            undo.callback(self._routes.entries.clear)
            undo.callback(self._ordering.wait)
            self.close = undo.pop_all().close

    def _link(self, plan: Plan) -> Linked:
        linked = Linked(plan, self._inputs, self._device, self._holder, self._metrics)
        self._metrics.plans += 1
        return linked

    def _to_host(self, feed: Feed) -> Array:
        return feed if isinstance(feed, np.ndarray) else self._copier.to_host(feed)

    def _ways(self, inputs: list[int], wanted: Mapping[str, int], way: int) -> tuple[int, ...]:
        indices = range(self._inputs, self._inputs + len(self._model.outputs))
        return (*inputs, *(way if index in wanted.values() else Way.UNWANTED for index in indices))

    def _select(self, names: Sequence[str]) -> dict[str, int]:
        names = [names] if isinstance(names, str) else names
        for name in names:
            if name not in self._outputs:
                raise InputError(unknown_name("output", name, self._outputs))
        return {name: self._outputs[name] for name in names}

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None,
        out: Mapping[str, Any] | None,
        stream: object,
        warming: bool = False,
    ) -> dict[str, Any]:
        if self._fault[0]:
            self.wait()
        feeds = self._reader.read(inputs)
        wanted = self._outputs if outputs is None else self._select(outputs)
        try:
            if out or stream is not None or Borrowed in map(type, feeds):
                return self._run_on_device(feeds, wanted, out or {}, stream, warming)
            return self._run_on_host(feeds, wanted, warming)
        except BaseException:
            self._ordering.wait()  # whatever was queued may use arrays that are about to go
            raise

    def _run_on_host(self, feeds: list[Feed], wanted: dict[str, int], warming: bool) -> dict[str, Any]:
        shaped = self._plans.find(feeds)
        ways = self._host_ways if wanted is self._outputs else self._ways([Way.HOST] * self._inputs, wanted, Way.HOST)
        route = self._route(shaped, ways)
        results: dict[int, Array] = {}
        unlent = []
        for index in route.loans:
            shape, dtype, nbytes = shaped.arrays[index]
            port = route.linked.ports[index]
            if loan := self._pinned.lend(shape, dtype):
                results[index] = loan[0]
                route.registers[port.far] = self._metrics.count_pinned(loan[1]).device_address
            else:
                unlent.append(index)
            route.registers[port.nbytes] = nbytes if loan else 0
        try:
            self._launch(route, feeds, warming)
        finally:
            self.wait()
        for index in unlent:
            results[index] = self._copier.download(np.empty(*shaped.arrays[index][:2]), route.near[index])
        for index, letter in route.mail_out:
            results[index] = letter.copy()
        return {name: results[index] for name, index in wanted.items()}

    def _run_on_device(
        self, feeds: list[Feed], wanted: dict[str, int], out: Mapping[str, Any], stream: object, warming: bool
    ) -> dict[str, Any]:
        if not isinstance(out, Mapping):
            raise InputError(f"out must be a dict of device arrays by output name, and not a {type(out).__name__}.")
        targets = {
            index: self._reader.on_device(f"out[{name!r}]", out[name])
            for name, index in self._select(list(out)).items()
        }
        arrays = {index: feed for index, feed in enumerate(feeds) if isinstance(feed, Borrowed)} | targets
        caller = None if stream is None else stream_handle(stream)
        if not arrays:
            return self._run_on_host(feeds, wanted, warming)
        fresh = [index for index in wanted.values() if index not in targets]
        before = {
            array.producer_stream or DEFAULT_STREAM for array in arrays.values() if array.producer_stream is not None
        }
        if caller or fresh:
            before.add(caller or DEFAULT_STREAM)  # where earlier results, whose memory comes round again, were read
        self._ordering.follow(before)
        shaped = self._plans.find(feeds)
        ways: list[int] = [*[Way.HOST] * self._inputs, *[Way.UNWANTED] * len(self._model.outputs)]
        addresses = {}
        for index, array in arrays.items():
            addresses[index] = array.address
            ways[index] = Way.STRIDED if array.strides else way_of(array.address, array.nbytes)
        for index, target in targets.items():
            if self._check_target(index, target, shaped, arrays) and ways[index] > 0:
                ways[index] = Way.STAGED
        done = self._device.event() if caller else None
        results: dict[int, DeviceArray] = {}
        for index in fresh:
            shape, dtype, nbytes = shaped.arrays[index]
            block = self._results.take(nbytes, before | {self._stream.handle})
            if caller:
                block.readers.add(self._stream.handle)
            addresses[index], ways[index] = block.address, way_of(block.address, nbytes)
            results[index] = DeviceArray(self._device, block, shape, dtype, done)
        route = self._route(shaped, tuple(ways))
        for index, register in route.staged:
            route.registers[register] = addresses[index]
        for index in route.strided_in:
            self._copier.restride(arrays[index], route.near[index], inward=True)
        self._launch(route, feeds, warming)
        for index in route.strided_out:
            self._copier.restride(arrays[index], route.near[index], inward=False)
        if caller and done:
            self._ordering.hand_over(caller, done, (arrays, results, route))
        else:
            self.wait()
        return {name: out[name] if index in targets else results[index] for name, index in wanted.items()}

    def _check_target(self, index: int, target: Borrowed, shaped: Shaped, arrays: dict[int, Borrowed]) -> bool:
        """Whether it shares memory with an input, which must then be read in full before it is written."""
        role = f"out[{self._model.outputs[index - self._inputs].name!r}]"
        shape, dtype, _ = shaped.arrays[index]
        if target.shape != shape or target.dtype != dtype:
            raise InputError(f"{role} is {target.dtype} {list(target.shape)}, but the output is {dtype} {list(shape)}.")
        if target.read_only or (
            target.strides and any(n > 1 and not s for n, s in zip(shape, target.strides, strict=True))
        ):
            raise InputError(f"{role} is read-only or broadcast, and cannot be written.")
        shared = [i for i, other in arrays.items() if i != index and overlap(target, other)]
        if any(i >= self._inputs and not (target.strides and arrays[i].strides) for i in shared):
            raise InputError(f"{role} shares memory with another array of out.")
        return bool(shared)

    def _route(self, shaped: Shaped, ways: tuple[int, ...]) -> Route:
        route = self._routes.get((shaped, ways))
        if route is not None:
            return route
        before = self._arena.address
        try:
            self._arena.grow(arena_offsets(shaped, ways)[-1], self._stream)
        finally:
            if self._arena.address != before:
                self._metrics.invalidations += sum(old.graph is not None for old in self._routes.entries.values())
                self._routes.entries.clear()
        return self._routes.put((shaped, ways), Route(shaped, ways, self._inputs, self._arena.address, self._mailbox))

    def _launch(self, route: Route, feeds: list[Any], warming: bool) -> None:
        """A route's first call launches its steps, and its second captures them."""
        if route.mail_in and self._ordering.in_flight:
            self.wait()  # an earlier call may not have read its mail yet
        for index, letter in route.mail_in:
            letter[...] = feeds[index]
        for index in route.uploads:
            self._copier.upload(route.near[index], np.asarray(feeds[index], self._model.inputs[index].dtype))
        self._metrics.htod_bytes += route.htod_bytes
        if route.graph is None and route.launches:
            self._capture(route)
        if route.graph is not None:
            route.graph.launch(self._stream, route.registers)
            self._metrics.replays += 1
            return
        route.linked.program.launch(self._stream, route.registers)
        route.launches += 1
        self._metrics.launches += 1
        self._metrics.fallbacks += route.uncapturable
        if warming:
            self._capture(route)

    def _capture(self, route: Route) -> None:
        if self._options.capture == "off" or route.uncapturable:
            return
        try:
            route.graph = route.linked.program.capture(route.registers)
            self._metrics.captures += 1
        except CaptureError as error:
            if self._options.capture == "required":
                raise
            route.uncapturable = True
            self._fallback_reasons.add(str(error))

    def wait(self) -> None:
        self._ordering.wait()
        if report := self._fault[0]:
            self._fault[0] = 0
            raise self._planner.faults.error(report)

    def metrics(self) -> Metrics:
        return dataclasses.replace(
            self._metrics,
            resident_bytes=self._holder.resident_bytes,
            htod_bytes=self._metrics.htod_bytes + self._holder.htod_bytes,
            device_bytes=self._account.held(Tier.DEVICE),
            peak_device_bytes=self._account.peak,
        )

    def explain(self) -> str:
        return explain(
            self._device,
            self._options,
            [linked.plan for linked in self._plans.linked],
            self.metrics(),
            [self._model.inputs[index].name for index in self._plans.host_inputs],
            sorted(self._fallback_reasons),
        )
