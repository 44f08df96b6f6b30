"""One model on one device: the state behind a session. It is used by one thread at a time."""

import functools
from collections.abc import Collection, Mapping, Sequence, Sized
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from cudaep.device import open_device
from cudaep.errors import InputError
from cudaep.graph.read import OpenModel
from cudaep.ir.needs import NeedsSeams
from cudaep.memory.governor import governor_for
from cudaep.observe.explain import explain
from cudaep.observe.metrics import Metrics
from cudaep.observe.residency import explain_weights, measured
from cudaep.options import Options
from cudaep.plan.plan import Plan
from cudaep.residency.loader import Loader
from cudaep.runtime.arguments import Collector
from cudaep.runtime.device_calls import DeviceCalls
from cudaep.runtime.feeds import Feed, FeedReader, unknown_name
from cudaep.runtime.launcher import Launcher
from cudaep.runtime.linked import Linked
from cudaep.runtime.ordering import stream_handle
from cudaep.runtime.planner import Planner
from cudaep.runtime.plans import Plans
from cudaep.runtime.route import Way
from cudaep.runtime.stored_plans import StoredPlans

if TYPE_CHECKING:
    from cudaep.runtime.seams.calls import SeamedCalls


class Engine:
    def __init__(self, source: OpenModel, options: Options) -> None:
        model = source.model
        self._model, self._options = model, options
        self._device = device = open_device(options.device)
        self._outputs = {info.name: index for index, info in enumerate(model.outputs, len(model.inputs))}
        self._host_ways = self._ways(self._outputs.values())
        self._metrics = metrics = Metrics()
        self._account = governor_for(device).account(options.limit_bytes(device.memory_info()[1]))
        self._loader = Loader(device, self._account, options)
        with self._loader.opening(model.stored), ExitStack() as undo:
            packer = self._loader.packing(model)
            self._planner = planner = Planner(model, device.traits, options.allow_tf32, packer, options.host_fallback)
            self._launcher = launcher = Launcher(device, self._account, self._loader, options, planner.faults, metrics)
            self._holder = launcher.holder
            undo.callback(launcher.close)
            self._reader = reader = FeedReader(model, device)
            self._collector = Collector(
                reader.roles, self._outputs, device.dlpack_device, launcher.stream.handle, reader.on_host
            )
            link = functools.partial(Linked, len(model.inputs), device, self._holder, metrics)
            stored = StoredPlans(source, planner, packer, self._loader.read_on)
            self._plans = Plans(model, planner, stored, reader, link)
            undo.callback(self._plans.clear)
            self._later = undo.enter_context(ExitStack())
            self._has_seams = False
            self.nominal_shapes: list[tuple[int, ...]] = []  # of inputs that the model is known to take, if any are
            try:
                if nominal := self._plans.begin():
                    self.nominal_shapes = [shape for shape, _, _ in nominal.arrays[: len(model.inputs)]]
                    launcher.expect(nominal)
            except NeedsSeams:
                self._has_seams = True
            if self._has_seams:
                self._seamed.rehearse()
            undo.callback(launcher.ordering.wait)
            names = [info.name for info in (*model.inputs, *model.outputs)]
            self._device_calls = DeviceCalls(names, self._collector, device, self._plans, launcher)
            undo.callback(self._device_calls.clear)
            self.wait, self.repeat = launcher.wait, self._device_calls.repeat
            self.close = undo.pop_all().close

    def _ways(self, wanted: Collection[int]) -> tuple[int, ...]:
        inputs = len(self._model.inputs)
        indices = range(inputs + len(self._model.outputs))
        return tuple(Way.HOST if index < inputs or index in wanted else Way.UNWANTED for index in indices)

    def _select(self, names: Collection[str]) -> dict[str, int]:
        if type(names) is dict:
            raise InputError("run takes the inputs first. For run(names, inputs), use cudaep.onnxruntime.")
        if not isinstance(names, Collection):
            raise InputError(f"outputs must be a list of output names, and not a {type(names).__name__}.")
        names = [names] if isinstance(names, str) else names
        for name in names:
            if not isinstance(name, str) or name not in self._outputs:
                raise InputError(unknown_name("output", name, self._outputs))
        return {name: self._outputs[name] for name in names}

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None,
        out: Mapping[str, Any] | None,
        stream: object,
        warming: bool,
    ) -> dict[str, Any]:
        if self._launcher.fault[0]:
            self.wait()
        wanted = self._outputs if outputs is None else self._select(outputs)
        caller = None if stream is None else stream_handle(stream)
        if out is not None and type(out) is not dict:
            if not isinstance(out, Mapping):
                raise InputError(f"out must be a dict of device arrays by output name, and not a {type(out).__name__}.")
            out = dict(out)
        if self._has_seams or (self._model.optional_inputs and self._overrides(inputs)):
            self._select(list(out or ()))
            return self._seamed.run(inputs, wanted, out, caller, warming)
        try:
            arguments = self._collector.collect(self._reader.read(inputs), out)
        except KeyError:
            self._select(list(out or ()))
            raise
        try:
            if arguments.on_device:
                return self._device_calls.run(arguments, wanted, wanted is self._outputs, caller, warming)
            return self._run_on_host(arguments.feeds, wanted, warming)
        except NeedsSeams:  # which the nominal shapes and values did not lead to
            self._has_seams = True
        except BaseException:
            # What was queued may use arrays that are about to go, and which the traceback holds until here.
            self._launcher.ordering.wait()
            raise
        return self.run(inputs, outputs, out, stream, warming)

    def _overrides(self, inputs: object) -> bool:
        return isinstance(inputs, Sized) and len(inputs) > len(self._model.inputs)

    @functools.cached_property
    def _seamed(self) -> "SeamedCalls":
        from cudaep.runtime.seams.calls import SeamedCalls

        def link(inputs: int, plan: Plan) -> Linked:
            return Linked(inputs, device, holder, metrics, plan)

        device, holder, metrics = self._device, self._holder, self._metrics
        calls = SeamedCalls(
            self._model, self._options, device, self._account, self._planner, self._launcher, link, metrics
        )
        self._later.callback(calls.close)
        return calls

    def _run_on_host(self, feeds: list[Feed], wanted: dict[str, int], warming: bool) -> dict[str, Any]:
        launcher = self._launcher
        shaped = self._plans.find(feeds, np.asarray, {})
        route = launcher.route(shaped, self._host_ways if wanted is self._outputs else self._ways(wanted.values()))
        arrays = launcher.fetch(shaped, route, feeds, warming)
        return {name: arrays[index] for name, index in wanted.items()}

    def metrics(self) -> Metrics:
        return measured(self._metrics, self._device, self._account, self._holder)

    def explain(self) -> str:
        metrics = self.metrics()
        pieces = self._seamed.pieces if self._has_seams else []
        return explain(
            self._device,
            self._options,
            [linked.plan for linked in self._plans.linked],
            metrics,
            [self._model.inputs[index].name for index in self._plans.host_inputs],
            sorted(self._launcher.capturer.fallback_reasons),
            explain_weights("session", metrics, self._holder),
            [(piece.linked.plan, piece.reasons) for piece in pieces],
        )
