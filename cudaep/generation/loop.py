"""The token loop. The device feeds itself, and the host stays a few steps ahead of the tokens that it has read."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cudaep.device.interface import Event, Stream
from cudaep.dtypes import Array
from cudaep.errors import InputError, OutOfMemoryError
from cudaep.generation import stepper
from cudaep.generation.cache import Cache
from cudaep.generation.metrics import GeneratorMetrics
from cudaep.generation.settings import Settings
from cudaep.generation.sources import Sources
from cudaep.kernels.sample import RING, SEQUENCE
from cudaep.plan.faults import Faults

IN_FLIGHT = 3  # while the caller holds a token, the steps for the next two are queued


class Sequence:
    """A prompt, and what has been made of it. Whoever reads it may finish it between steps.

    `source` is what an encoder reads. `choices` has, by position in the prompt, candidates of which the likeliest
    is to stand there.
    """

    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        index: int,
        source: Array | None = None,
        choices: dict[int, list[int]] | None = None,
    ) -> None:
        self.tokens, self.settings, self.source, self.choices = prompt, settings, source, choices or {}
        self.logprobs: list[float] = []
        self.prompt_length = len(prompt)
        self.full_length = len(prompt) + settings.max_new_tokens
        self.seed = (settings.seed + index) % 2**64
        self.finish_reason: Literal["stop", "length"] | None = None if settings.max_new_tokens else "length"

    def add(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self.settings.stop_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.full_length:
            self.finish_reason = "length"


@dataclass
class _Slot:
    """Step n of a run feeds a sequence of `start + n` tokens. Step 0 is the prompt's."""

    sequence: Sequence
    start: int
    steps: int  # those that give it a token
    most_length: int  # a batch's later steps rewrite this last row, which lies past what is ever kept

    def wants(self, step: int) -> bool:
        return step < self.steps and self.sequence.finish_reason is None


def _within_float32(number: float) -> float:
    return min(max(number, 1e-30), 1e30)


class Loop:
    def __init__(
        self,
        stream: Stream,
        events: list[Event],
        steps: stepper.Stepper,
        cache: Cache,
        sources: Sources | None,
        faults: Faults,
        metrics: GeneratorMetrics,
        ragged: bool,
        context: int,
        switch: int | None,
        logits: int,
    ) -> None:
        self._stream, self._events, self._stepper, self._cache = stream, events, steps, cache
        self._sources, self._faults, self._metrics = sources, faults, metrics
        self._ragged, self._context, self._logits = ragged, context, logits
        self._switch = min(switch or context, context)  # a sequence of more tokens is long, and has other keys
        self._batch: list[Sequence] | None = None  # whose run is on the device
        self._slots: list[_Slot] = []
        self._queued = self._read = 0

    def advance(self, batch: list[Sequence]) -> None:
        """Add a token to each unfinished sequence, though long ones wait for the others.

        A batch that another has displaced goes on from its tokens, and so does one that has become long.
        """
        try:
            if all(len(sequence.tokens) > self._context for sequence in batch if sequence.finish_reason is None):
                raise InputError(
                    f"the sequence has filled the model's context of {self._context:,} tokens. "
                    "Shorten the prompt, or ask for fewer tokens."
                )
            if batch is self._batch and any(slot.wants(self._read) for slot in self._slots):
                self._run_ahead()
            else:
                self._start(batch)
            self._collect()
        except BaseException:
            self._batch = None
            raise

    def forget(self) -> None:
        self._batch = None
        self._cache.clear()
        if self._sources:
            self._sources.keep(0)

    def _start(self, batch: list[Sequence]) -> None:
        live = [each for each in batch if each.finish_reason is None and len(each.tokens) <= self._context]
        short = [each for each in live if len(each.tokens) <= self._switch]
        live, limit = (short, self._switch) if short else (live, self._context)
        if self._stepper.long != (not short):
            self._cache.clear()
            self._stepper.long = not short
        self._stepper.clear_fault()
        try:
            places = self._cache.arrange([sequence.tokens for sequence in live])
            if self._sources:
                self._sources.keep(len(live))
            slots = {}
            for index, (place, sequence) in enumerate(zip(places, live, strict=True)):
                start, end = len(sequence.tokens), min(sequence.full_length, limit + 1)
                slots[place] = _Slot(sequence, start, end - start, min(end, limit))
                self._cache.borrow(place, sequence.tokens, places[:index])
                if self._sources and sequence.source is not None:
                    self._sources.encode(place, sequence.source)
                self._prefill(place, slots[place])
        except BaseException:
            self.forget()
            raise
        self._stream.record(self._events[0])
        self._batch, self._slots = batch, [slots[place] for place in range(len(live))]
        self._queued, self._read = 1, 0

    def _record(self, slot: _Slot, length: int) -> Array:
        sequence, settings = slot.sequence, slot.sequence.settings
        sharpness = settings.temperature and _within_float32(math.log2(math.e) / settings.temperature)
        top_k = settings.top_k if settings.top_k < self._logits else 0
        controls = sharpness, _within_float32(settings.top_p), settings.repetition_penalty, top_k, settings.logprobs
        return np.array((sequence.tokens[length - 1], length, slot.most_length, sequence.seed, *controls, 0), SEQUENCE)

    def _prefill(self, place: int, slot: _Slot) -> None:
        tokens, held = slot.sequence.tokens, self._cache.held[place]
        self._metrics.prompt_tokens += len(tokens)
        self._metrics.reused_tokens += len(held)
        for start in range(len(held), len(tokens), self._stepper.chunk):
            if candidates := slot.sequence.choices.pop(start, None):
                tokens[start] = candidates[int(self._stepper.logits()[candidates].argmax())]
            chunk = tokens[start : start + self._stepper.chunk]
            stop = start + len(chunk)
            if stop == len(tokens) and slot.sequence.settings.repetition_penalty != 1:
                self._stepper.penalize(place, tokens)
            self._cache.make_room(place, start, stop)
            self._stepper.feed(
                place, self._record(slot, stop), chunk, 0 if self._ragged else start, stop == len(tokens)
            )
            held += chunk

    def _run_ahead(self) -> None:
        while self._queued < self._read + IN_FLIGHT and any(slot.wants(self._queued) for slot in self._slots):
            try:
                lengths = self._prepare(self._queued)
            except OutOfMemoryError as error:
                if self._queued > self._read:
                    return  # the tokens on their way come first, and one of them may be a stop
                longest = max(len(slot.sequence.tokens) for slot in self._slots)
                raise OutOfMemoryError(f"generation cannot go on past {longest:,} tokens: {error}") from error
            if self._ragged:
                self._stepper.replay(len(self._slots))
            else:
                for place, length in lengths.items():
                    self._stepper.extend(place, length - 1)
            self._stream.record(self._events[self._queued % IN_FLIGHT])
            self._queued += 1

    def _prepare(self, step: int) -> dict[int, int]:
        """The length of each slot that takes part in a step, with its page mapped. It can be tried again."""
        lengths = {}
        for place, slot in enumerate(self._slots):
            if self._ragged or slot.wants(step):
                if slot.sequence.finish_reason and slot.start + step < slot.most_length:
                    slot.most_length = slot.start + step
                    self._stepper.stop_growing(place, slot.most_length)
                length = lengths[place] = min(slot.start + step, slot.most_length)
                self._cache.make_room(place, length - 1, length)
        return lengths

    def _collect(self) -> None:
        step = self._read
        self._events[step % IN_FLIGHT].wait()
        self._read += 1
        results = self._stepper.results[: len(self._slots), step % RING].tolist()
        for slot, held, (token, logprob, fault) in zip(self._slots, self._cache.held, results, strict=False):
            if not slot.wants(step):
                continue
            tokens = slot.sequence.tokens
            if fault or token < 0:
                self._cache.clear()
                raise self._faults.error(fault) if fault else _not_finite(len(tokens))
            if step:
                held.append(tokens[-1])
            slot.sequence.add(token, logprob)
            self._metrics.generated_tokens += 1


def _not_finite(length: int) -> InputError:
    return InputError(
        f"the model's logits after {length:,} tokens hold NaN or +inf, or nothing but -inf, so no token can be chosen. "
        "A float16 model may have overflowed: export it in bfloat16 or float32."
    )
