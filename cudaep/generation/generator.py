"""`Generator`: a language model, loaded and ready to write."""

import functools
import threading
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Ordered
from contextlib import ExitStack
from typing import Any

from cudaep.cancellation import cancellable
from cudaep.device import open_device
from cudaep.errors import Error, InputError, OptionError
from cudaep.generation import stepper
from cudaep.generation.chat import ChatTemplate
from cudaep.generation.completion import Completion, Reader
from cudaep.generation.decoder import find_decoder, with_whole_caches
from cudaep.generation.engine import Engine
from cudaep.generation.folder import Folder
from cudaep.generation.loop import Sequence
from cudaep.generation.metrics import GeneratorMetrics
from cudaep.generation.settings import Settings, check_prompt, check_settings
from cudaep.generation.text import Tokenizer, Transcript
from cudaep.graph.read import GraphLike, open_model
from cudaep.options import Options
from cudaep.runtime import process
from cudaep.runtime.handle import Handle
from cudaep.runtime.meanwhile import meanwhile
from cudaep.runtime.recipe import Recipe

_UNSTATED_CONTEXT = 32768


def _context_length(asked: object, *limits: int | None) -> int:
    most = min(filter(None, limits), default=None)
    if asked is None:
        return most or _UNSTATED_CONTEXT
    if not isinstance(asked, int) or isinstance(asked, bool) or not 1 < asked <= (most or 2**24):
        raise OptionError(f"context_length={asked!r} is not accepted: use a whole number from 2 to {most or 2**24:,}.")
    return asked


class Generator(Handle[Engine]):
    """Any thread may call it; calls take turns. docs/generation.md lists the settings."""

    vocabulary: int
    context_length: int

    def __init__(self, graph: GraphLike, context_length: int | None = None, **options: Any) -> None:
        checked = Options.of(options)
        process.claim()
        with ExitStack() as undo:
            with cancellable(checked.cancel):
                with meanwhile(open_device, checked.device):
                    source = open_model(graph, checked.data_folder, checked.initializers)
                    undo.callback(source.close)
                model = with_whole_caches(source.model)
                decoder = find_decoder(model)
                self._folder = Folder(graph, checked.data_folder)
                self._stop_tokens = self._folder.stop_tokens()
                self.context_length = _context_length(context_length, decoder.positions, self._folder.context_length())
                engine = Engine(model, decoder, self.context_length, checked)
                undo.callback(engine.close)
            recipe = Recipe(graph, source, options | {"context_length": context_length})
            super().__init__("generator", engine, undo.pop_all(), threading.RLock(), recipe)
        self.vocabulary = engine.vocabulary

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._folder, self._tokenizer)

    def _settings(self, max_new_tokens: int, given: dict[str, Any]) -> Settings:
        return check_settings(max_new_tokens, given, self._open().vocabulary, self._stop_tokens)

    def _reader(
        self, prompt: Any, as_text: bool, settings: Settings, index: int = 0, label: str = "the prompt"
    ) -> Reader:
        ids = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        tokens = check_prompt(ids, label, self.vocabulary, self.context_length)
        transcript = Transcript(self._tokenizer, tokens, settings.stop) if as_text or settings.stop else None
        return Reader(Sequence(tokens, settings, index), transcript, as_text)

    def _advance(self, batch: list[Sequence]) -> None:
        with self._turn():
            self._open().loop.advance(batch)

    def generate(self, token_ids: Iterable[int] | str, max_new_tokens: int = 64, **settings: Any) -> Completion:
        """An iterator of the next token ids, or of pieces of text if it is given text. Greedy by default."""
        checked = self._settings(max_new_tokens, settings)
        return Completion(self._reader(token_ids, isinstance(token_ids, str), checked), self._advance)

    def chat(self, messages: Ordered[Mapping[str, Any]], max_new_tokens: int = 64, **settings: Any) -> Completion:
        """An iterator of pieces of the assistant's reply. What the last turn computed is not computed again."""
        checked = self._settings(max_new_tokens, settings)
        return Completion(self._reader(self._template.encode(messages), True, checked), self._advance)

    def generate_batch(
        self, prompts: Iterable[Iterable[int] | str], max_new_tokens: int = 64, **settings: Any
    ) -> list[Any]:
        """For each prompt its token ids, or its text. Prompts with a common beginning compute and hold it once."""
        checked = self._settings(max_new_tokens, settings)
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InputError("prompts must be a list of prompts. For one prompt, use generate.")
        readers = [
            self._reader(prompt, isinstance(prompt, str), checked, index, f"prompt {index}")
            for index, prompt in enumerate(prompts)
        ]
        try:
            with self._turn():
                for first in range(0, len(readers), stepper.SLOTS):
                    wave = readers[first : first + stepper.SLOTS]
                    batch = [reader.sequence for reader in wave]
                    while any(sequence.finish_reason is None for sequence in batch):
                        self._advance(batch)
                        for reader in wave:
                            reader.read()
        except Error as error:
            for reader in readers:
                reader.read()
            error.produced = [reader.whole() for reader in readers]
            raise
        return [reader.whole() for reader in readers]

    def forget(self) -> None:
        """Empty the cache and give back its memory, so that the next call computes its whole prompt."""
        with self._turn():
            self._open().loop.forget()

    def metrics(self) -> GeneratorMetrics:
        with self._turn():
            return self._engine.metrics()

    def explain(self) -> str:
        """The cache, the steps of the latest plan, and why anything is not captured."""
        with self._turn():
            return self._open().explain()
