"""`Generator`: a language model, loaded and ready to write."""

import numbers
import os
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Ordered
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from cudaep.cancellation import cancellable
from cudaep.errors import Error, InputError, OptionError, not_accepted
from cudaep.generation.completion import Completion
from cudaep.graph.paths import absolute
from cudaep.options import Options
from cudaep.runtime import process
from cudaep.runtime.handle import Handle
from cudaep.runtime.meanwhile import starting
from cudaep.runtime.recipe import Recipe

if TYPE_CHECKING:
    from cudaep.generation.engine import Engine
    from cudaep.generation.loop import Sequence
    from cudaep.generation.metrics import GeneratorMetrics
    from cudaep.graph.read import GraphLike

_UNSTATED_CONTEXT = 32768
_LONGEST_CONTEXT = 1 << 24


def _context_length(asked: object, *limits: int | None) -> int:
    most = min(filter(None, limits), default=None)
    if asked is None:
        return most or _UNSTATED_CONTEXT
    if not isinstance(asked, numbers.Integral) or not 1 < int(asked) <= (most or _LONGEST_CONTEXT):
        raise not_accepted("context_length", asked, f"a whole number from 2 to {most or _LONGEST_CONTEXT:,}")
    return int(asked)


class Generator(Handle["Engine"]):
    """Any thread may call it; calls take turns. docs/generation.md lists the settings."""

    vocabulary: int
    context_length: int
    _engine: "Engine"

    def __init__(
        self, graph: "GraphLike", context_length: int | None = None, encoder: "GraphLike | None" = None, **options: Any
    ) -> None:
        checked = Options.of(options)
        if checked.host_fallback:
            raise OptionError("a Generator keeps its steps on the GPU, so it has no host_fallback. Use a Session.")
        process.claim()
        with ExitStack() as undo:
            with cancellable(checked.cancel):
                with starting(checked.device):
                    from cudaep.generation.decoder import find_decoder
                    from cudaep.generation.engine import Engine
                    from cudaep.generation.folder import Folder
                    from cudaep.generation.parts import open_parts
                    from cudaep.generation.prompts import Prompts
                    from cudaep.generation.rewrites import prepared

                    source, parts = open_parts(graph, encoder, checked, undo)
                parts = prepared(parts)
                decoder = find_decoder(parts)
                folder = Folder(graph, checked.data_folder)
                self.context_length = _context_length(context_length, decoder.positions, folder.context_length())
                engine = Engine(source, parts, decoder, self.context_length, checked)
                undo.callback(engine.close)
                self._prompts = Prompts(folder, engine.encoder, engine.vocabulary, self.context_length)
            encoder = absolute(encoder) if isinstance(encoder, str | os.PathLike) else encoder
            recipe = Recipe(graph, source, options | {"context_length": context_length, "encoder": encoder})
            super().__init__("generator", engine, undo.pop_all(), recipe)
        self.vocabulary = engine.vocabulary

    def _advance(self, batch: list["Sequence"]) -> None:
        with self._turn():
            self._awake().loop.advance(batch)

    def generate(self, token_ids: Any, max_new_tokens: int = 64, **settings: Any) -> Completion:
        """An iterator of the next token ids, or of pieces of text if it is given text. Greedy by default.

        An encoder-decoder is given its source: token ids, text, or an array of features.
        """
        self._open()
        reader = self._prompts.reader(token_ids, self._prompts.settings(max_new_tokens, settings))
        return Completion(reader, self._advance)

    def chat(self, messages: Ordered[Mapping[str, Any]], max_new_tokens: int = 64, **settings: Any) -> Completion:
        """An iterator of pieces of the assistant's reply. What the last turn computed is not computed again."""
        self._open()
        return Completion(self._prompts.chat(messages, self._prompts.settings(max_new_tokens, settings)), self._advance)

    def generate_batch(self, prompts: Iterable[Any], max_new_tokens: int = 64, **settings: Any) -> list[Any]:
        """For each prompt its token ids, or its text. Prompts with a common beginning compute and hold it once."""
        slots = self._open().slots
        checked = self._prompts.settings(max_new_tokens, settings)
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise InputError("prompts must be a list of texts, or of lists of token ids. For one prompt, use generate.")
        readers = [self._prompts.reader(each, checked, index, f"prompt {index}") for index, each in enumerate(prompts)]
        try:
            with self._turn():
                for first in range(0, len(readers), slots):
                    wave = readers[first : first + slots]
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

    def metrics(self) -> "GeneratorMetrics":
        with self._turn():
            return self._engine.metrics()

    def explain(self) -> str:
        """The cache, the steps of the latest plan, and why anything is not captured."""
        with self._turn():
            return self._open().explain()
