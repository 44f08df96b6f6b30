"""One model on one device: the state behind a generator. It is used by one thread at a time."""

import dataclasses
import functools
from contextlib import ExitStack

from cudaep.device import open_device
from cudaep.errors import CaptureError, UnsupportedError
from cudaep.generation import stepper
from cudaep.generation.cache import Cache
from cudaep.generation.decoder import Decoder
from cudaep.generation.encoder import Encoder
from cudaep.generation.loop import IN_FLIGHT, Loop
from cudaep.generation.metrics import GeneratorMetrics
from cudaep.generation.parts import Parts
from cudaep.generation.planning import StepPlanner
from cudaep.generation.sources import Sources, most_bytes
from cudaep.graph.read import OpenModel
from cudaep.memory.governor import Role, Tier, governor_for
from cudaep.memory.pages import PagedBuffers
from cudaep.observe.explain import explain_plan
from cudaep.observe.residency import explain_weights, measured
from cudaep.options import Options
from cudaep.residency.holder import Holder
from cudaep.residency.loader import Loader
from cudaep.runtime.linked import Linked
from cudaep.runtime.planner import Planner
from cudaep.runtime.stored_plans import StoredPlans
from cudaep.units import spelled

_GROWING = "the cache has a new shape on every step, unless only GroupQueryAttention's kernels depend on its length"


class Engine:
    def __init__(self, source: OpenModel, parts: Parts, decoder: Decoder, context: int, options: Options) -> None:
        model = parts.step
        self.slots = 1 if decoder.single else stepper.SLOTS  # sequences at a time
        self._decoder, self._context, self._options = decoder, context, options
        self._device = device = open_device(options.device)
        if device.granule is None:
            raise UnsupportedError(
                f"the KV cache needs virtual memory management, which {device.name} lacks. Run the model with Session."
            )
        self._metrics = metrics = GeneratorMetrics()
        self._account = account = governor_for(device).account(options.limit_bytes(device.memory_info()[1]))
        self._loader = Loader(device, account, options)
        with self._loader.opening(model.constants.values()), ExitStack() as undo:
            packer = self._loader.packing(model)
            planner = Planner(model, device.traits, options.allow_tf32, packer)
            stored = StoredPlans(source, planner, packer, self._loader.read_on)
            self._layout = layout = StepPlanner(planner, decoder, context, device.traits, device.granule, stored)
            if options.capture == "required" and not layout.ragged:
                raise CaptureError(f"Not all steps can be captured, since {_GROWING}. Pass capture='preferred'.")
            self.vocabulary = min(layout.logits, decoder.embedded_tokens or layout.logits)
            stream = device.stream()
            undo.callback(stream.close)
            events = [device.event() for _ in range(IN_FLIGHT)]
            for event in events:
                undo.callback(event.close)
            self._holder = Holder(device, account, stream, self._loader, options)
            undo.callback(self._holder.close)
            pages = PagedBuffers(device, account, Role.KV, stream, stepper.SLOTS, layout.span)
            undo.callback(pages.close)
            link = functools.partial(Linked, 0, device, self._holder, metrics)
            self._stepper = stepper.Stepper(
                device, account, stream, self._holder, options, metrics, layout, link, pages.address
            )
            undo.callback(self._stepper.close)
            self.encoder: Encoder | None = None
            self._sources: Sources | None = None
            if parts.encoder and parts.first_step:
                self.encoder = Encoder(parts.encoder, parts.first_step, decoder, device.traits, options.allow_tf32)
                memories = PagedBuffers(device, account, Role.KV, stream, stepper.SLOTS, most_bytes(decoder))
                undo.callback(memories.close)
                self._sources = Sources(self.encoder, decoder, planner, self._stepper, memories)
                self._sources.try_out()
            self._cache = Cache(pages, stepper.SLOTS, layout.token_bytes, reuses=self.encoder is None)
            self.loop = Loop(
                stream, events, self._stepper, self._cache, self._sources, planner.faults, metrics,
                layout.ragged, context, parts.switch, layout.logits,
            )  # fmt: skip
            undo.callback(self.loop.forget)
            self.close = undo.pop_all().close

    def metrics(self) -> GeneratorMetrics:
        return dataclasses.replace(
            measured(self._metrics, self._device, self._account, self._holder),
            kv_bytes=self._account.held(Tier.DEVICE, Role.KV),
            kv_used_bytes=self._cache.used_bytes() + (self._sources.used_bytes() if self._sources else 0),
        )

    def explain(self) -> str:
        metrics, plans = self.metrics(), self._stepper.plans
        if self._options.capture == "off":
            graphs = "none, since capture='off'"
        elif not self._layout.ragged:
            graphs = (
                f"{metrics.captures} captured, one for each length that keeps coming back, since {_GROWING}. "
                "A batch's sequences take turns"
            )
        else:
            graphs = f"{metrics.captures} captured, one for each size of batch, and {metrics.replays} replays"
        memories = len(self._decoder.memories)
        chunk = "one token" if self._layout.stepwise else f"{stepper.CHUNK:,} tokens"
        return "\n".join([
            f"Device: {self._device.name} ({self._device.description}).",
            *explain_weights("generator", metrics, self._holder),
            f"Cache: {len(self._decoder.pasts)} tensors, {spelled(self._layout.token_bytes)} a token, for up to "
            f"{self._context:,} tokens. {spelled(metrics.kv_bytes)} mapped, {spelled(metrics.kv_used_bytes)} used.",
            *[f"Sources: encoded once each, into {memories} tensors that the steps read in place."] * bool(memories),
            f"Prompts: launched step by step, {chunk} at a time, with logits for the last token only.",
            f"Graphs for decoding: {graphs}.",
            *(f"Not captured: {reason}" for reason in sorted(self._stepper.capturer.fallback_reasons)),
            f"Plans: {len(plans)} kept of {metrics.plans} made.",
            *explain_plan(plans[-1]),
        ])  # fmt: skip
