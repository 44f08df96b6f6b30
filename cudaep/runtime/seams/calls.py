"""The two ends of a call across seams: taking the caller's arrays, and handing the results over."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from cudaep import dtypes
from cudaep.device.dlpack import Borrowed
from cudaep.device.interface import Device
from cudaep.errors import InputError, UnsupportedError
from cudaep.graph.model import Model, TensorInfo
from cudaep.memory.governor import Account
from cudaep.memory.results import result_pool
from cudaep.memory.tenant import StartOver
from cudaep.observe.metrics import Metrics
from cudaep.options import Options
from cudaep.plan.plan import Plan
from cudaep.residency.landing import LEAST_MODEL_BYTES
from cudaep.runtime.arguments import Arguments, Collector
from cudaep.runtime.arrays import DeviceArray
from cudaep.runtime.exportable import DEFAULT_STREAM
from cudaep.runtime.feeds import Feed, FeedReader, check_sharing, check_target, shared_name
from cudaep.runtime.launcher import Launcher
from cudaep.runtime.linked import Linked
from cudaep.runtime.planner import Planner, nominal_shape
from cudaep.runtime.recent import Recent
from cudaep.runtime.seams.backend import Backend, CannotRehearse, Rehearsal
from cudaep.runtime.seams.segments import Cutter, Piece, Sequel, arriving
from cudaep.runtime.seams.store import Store, Tensor
from cudaep.runtime.seams.walk import State, Walk

MOST_GUESSED_NODES = 1000  # planning more in vain takes longer than loading a small model late


class _Door:
    """For calls that feed these inputs."""

    def __init__(self, model: Model, device: Device, stream: int, cutter: Cutter) -> None:
        self.inputs = model.inputs
        self.tensors = tuple(info for info in model.inputs if info.dtype in dtypes.STORED)
        self.others = [info for info in model.inputs if info.dtype not in dtypes.STORED]
        self.names = FeedReader(model, device)
        self.reader = reader = FeedReader(replace(model, inputs=self.tensors), device)
        self.outputs = {info.name: index for index, info in enumerate(model.outputs, len(self.tensors))}
        self.collector = Collector(reader.roles, self.outputs, device.dlpack_device, stream, reader.on_host)
        self.fixed = {
            info.name: info.shape
            and [f"dim\0{n}" if shared_name(n) else n if isinstance(n, int) else None for n in info.shape]
            for info in self.tensors
        }
        entries = arriving([info.name for info in model.inputs])
        self.start: Sequel = cutter.sequel(model.nodes, entries, [info.name for info in model.outputs])


class SeamedCalls:
    """They return when the device has finished, since the host has had to wait for it anyway."""

    def __init__(
        self,
        model: Model,
        options: Options,
        device: Device,
        account: Account,
        planner: Planner,
        launcher: Launcher,
        link: Callable[[int, Plan], Linked],
        metrics: Metrics,
    ) -> None:
        for info in model.inputs:
            foreign = info.kind == "other" or (info.kind == "tensor" and info.dtype not in dtypes.STORED)
            if foreign and not options.host_fallback:
                raise UnsupportedError(
                    f"input {info.name!r} is {info.dtype or 'no tensor'}, where tensors of numbers and booleans, "
                    "and sequences and optionals of them, are supported. Pass host_fallback=True to read it on the CPU."
                )
        self._model, self._device, self._launcher, self._metrics = model, device, launcher, metrics
        self._cutter = Cutter(planner, link, seamless=options.capture == "required")
        large = sum(tensor.nbytes for tensor in model.stored) >= LEAST_MODEL_BYTES
        self._thorough = large or account.limit is not None or len(model.nodes) <= MOST_GUESSED_NODES
        self._doors: Recent[frozenset[str], _Door] = Recent(8)
        self.store = Store(device, account, launcher.stream)
        self._backend = Backend(launcher, self.store)
        self.pieces: list[Piece] = []  # of the latest call

    def close(self) -> None:
        self._doors.entries.clear()
        self.pieces = []
        self.store.close()

    def _door(self, overridden: frozenset[str]) -> _Door:
        if door := self._doors.get(overridden):
            return door
        model = self._model
        model = replace(model, inputs=(*model.inputs, *(i for i in model.optional_inputs if i.name in overridden)))
        return self._doors.put(overridden, _Door(model, self._device, self._launcher.stream.handle, self._cutter))

    def rehearse(self) -> None:
        """Refuses what cannot run, and loads the weights, as far as guessed shapes and values lead."""
        door = self._door(frozenset())

        def guess(info: TensorInfo) -> object:
            if info.holds is not None:
                return [guess(info.holds)] if info.kind == "sequence" else guess(info.holds)
            if info.dtype is None or info.dtype not in dtypes.STORED:
                raise CannotRehearse
            return Tensor(nominal_shape(info), info.dtype)

        try:
            state = {info.name: guess(info) for info in door.inputs}
            self._walk(door, Rehearsal(self._launcher, self.store, self._thorough), state, ())
        except (InputError, CannotRehearse):
            pass  # a guess may be at fault, and the first call will go further

    def _walk(self, door: _Door, backend: Backend, state: State, for_host: Any) -> list[Any]:
        walk = Walk(self._cutter, backend, self._metrics, {})
        arrivals = tuple([walk.arrival(name, held, door.fixed.get(name)) for name, held in state.items()])
        try:
            return walk.run(door.start, state, arrivals, for_host)
        finally:
            self.pieces = list(walk.pieces)

    def run(
        self,
        inputs: Mapping[str, Any],
        wanted: Mapping[str, int],
        out: dict[str, Any] | None,
        caller: int | None,
        warming: bool,
    ) -> dict[str, Any]:
        launcher, tenant = self._launcher, self._launcher.holder.tenant
        if launcher.ordering.in_flight:
            launcher.ordering.wait()
        began, draws = time.monotonic(), launcher.draws[0]
        try:
            while True:
                tenant.began = began
                with suppress(StartOver):
                    return self._attempt(inputs, wanted, out, caller, warming)
                launcher.draws[0], tenant.flagged = draws, True
                launcher.holder.wake()  # behind the call that it made way for
        finally:
            tenant.began = None

    def _attempt(
        self,
        inputs: Mapping[str, Any],
        wanted: Mapping[str, int],
        out: dict[str, Any] | None,
        caller: int | None,
        warming: bool,
    ) -> dict[str, Any]:
        model = self._model
        extra = isinstance(inputs, Mapping) and len(inputs) > len(model.inputs)
        door = self._door(
            frozenset(i.name for i in model.optional_inputs if i.name in inputs) if extra else frozenset()
        )
        given = door.names.read(inputs)
        arguments = door.collector.collect([inputs[info.name] for info in door.tensors] if door.others else given, out)
        door.reader.check(arguments.feeds)
        items = self._items(door, inputs) if door.others else arguments
        on_device = arguments.on_device or items.on_device
        if shared := arguments.shared_targets():
            check_sharing(door.reader.roles, shared, arguments.arrays)
        indices = {name: door.outputs[name] - len(door.tensors) for name in wanted}
        self._backend.warming = warming
        try:
            if on_device:
                self._launcher.ordering.follow(arguments.streams | items.streams | ({caller} if caller else set()))
            feeds = iter(items.feeds)
            state: State = {
                info.name: _mapped(info, info.name, inputs[info.name], lambda item, _: self._fed(item, next(feeds)))
                for info in door.others
            }
            for info, feed in zip(door.tensors, arguments.feeds, strict=True):
                state[info.name] = self._fed(info, feed)
            results = self._walk(door, self._backend, state, () if on_device else indices.values())
            if on_device:
                self._launcher.holder.tenant.began = None  # an array of `out` may lie over an input
                outputs = self._to_device(door, arguments, results, indices)
            else:
                outputs = {name: self._to_host(results[index]) for name, index in indices.items()}
            self._backend.wait()
        except BaseException as error:
            self._launcher.ordering.wait()  # what was queued may use arrays that are about to go
            self._launcher.fault[0] = 0
            self.store.take_all_back()
            if isinstance(error, InputError):
                raise door.reader.blame(arguments.feeds, error) from None
            raise
        for each in arguments, items:
            each.note_finished(self._launcher.stream.handle)
        return outputs

    def _items(self, door: _Door, inputs: Mapping[str, Any]) -> Arguments:
        """The tensors inside sequences and optionals."""
        found: list[tuple[TensorInfo, object]] = []
        for info in door.others:
            _mapped(info, info.name, inputs[info.name], lambda *item: found.append(item))
        device = self._device
        reader = FeedReader(Model(tuple(info for info, _ in found), (), {}, ()), device)
        collector = Collector(reader.roles, {}, device.dlpack_device, self._launcher.stream.handle, reader.on_host)
        items = collector.collect([given for _, given in found], None)
        reader.check(items.feeds)
        return items

    def _fed(self, info: TensorInfo, feed: Feed) -> Tensor:
        return self._taken(feed) if isinstance(feed, Borrowed) else Tensor.of(np.asarray(feed, info.dtype))

    def _taken(self, array: Borrowed, copy: bool = False) -> Tensor:
        tensor = Tensor(array.shape, array.dtype)
        if (array.strides or copy) and tensor.nbytes:
            self.store.place(tensor)
            self._launcher.copier.restride(array, tensor.address, inward=True)
        else:
            tensor.address, tensor.owner = array.address, array
        return tensor

    def _to_host(self, held: object) -> object:
        if isinstance(held, list):
            return list(map(self._to_host, held))
        if not isinstance(held, Tensor):
            return held
        array = self._backend.array(held)
        if held.owner is not None:
            return np.array(array, order="C")
        held.owner = array  # another output may be the same tensor
        return array

    def _to_device(
        self, door: _Door, arguments: Arguments, results: list[Any], indices: Mapping[str, int]
    ) -> dict[str, Any]:
        first = len(door.tensors)
        targets = {index: array for index, array in enumerate(arguments.arrays[first:]) if array is not None}
        for index, target in targets.items():
            role, result = door.reader.roles[first + index], results[index]
            if not isinstance(result, Tensor):
                raise InputError(f"{role} is an array, but the output is no tensor.")
            check_target(role, target, result.shape, result.dtype)
            if isinstance(result.owner, Borrowed):  # an input, which another array of `out` may lie over
                results[index] = self._taken(result.owner, copy=True)
        outputs = {
            name: arguments.given[first + index] if index in targets else self._fresh(results[index])
            for name, index in indices.items()
        }
        for index, target in targets.items():
            if target.nbytes:
                self._launcher.copier.restride(target, self._backend.address(results[index]), inward=False)
        return outputs

    def _fresh(self, held: object) -> object:
        if isinstance(held, list):
            return list(map(self._fresh, held))
        if not isinstance(held, Tensor):
            return held
        stream = self._launcher.stream
        block = result_pool(self._device).take(held.nbytes, {stream.handle, DEFAULT_STREAM})
        self._launcher.ordering.follow({DEFAULT_STREAM})  # where earlier results were read
        if held.nbytes:
            stream.copy(block.address, self._backend.address(held), held.nbytes)
        return DeviceArray(self._device, block, held.shape, held.dtype)


def _mapped(info: TensorInfo, name: str, given: object, each: Callable[[TensorInfo, object], object]) -> object:
    """`each` is given every tensor. A sequence is a list, and an optional that holds nothing is None."""
    if info.kind == "optional" and info.holds:
        return None if given is None else _mapped(info.holds, name, given, each)
    if info.kind == "sequence" and info.holds:
        if not isinstance(given, list | tuple):
            raise InputError(f"input {name!r} is a sequence. Pass a list of arrays, not a {type(given).__name__}.")
        return [_mapped(info.holds, f"{name}[{index}]", item, each) for index, item in enumerate(given)]
    return each(TensorInfo(name, info.dtype, None), given) if info.dtype in dtypes.STORED else given
