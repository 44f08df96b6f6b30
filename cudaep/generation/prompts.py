"""From what a call was given to sequences that the loop can run."""

import functools
from collections.abc import Mapping
from collections.abc import Sequence as Ordered
from typing import Any

from cudaep.errors import InputError, OptionError
from cudaep.generation.chat import ChatTemplate
from cudaep.generation.completion import Reader
from cudaep.generation.encoder import Encoder
from cudaep.generation.folder import Folder
from cudaep.generation.loop import Sequence
from cudaep.generation.settings import Settings, check_prompt, check_settings
from cudaep.generation.text import Tokenizer, Transcript


class Prompts:
    def __init__(self, folder: Folder, encoder: Encoder | None, vocabulary: int, context: int) -> None:
        self._folder, self._encoder, self._vocabulary, self._context = folder, encoder, vocabulary, context
        self._stop_tokens = folder.stop_tokens()

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._folder, self._tokenizer)

    @functools.cached_property
    def _opening(self) -> list[list[int]]:
        """The candidates for each of the decoder's first tokens."""
        if not (opening := self._folder.decoder_opening()):
            raise InputError(
                "the model's folder names no decoder_start_token_id. Pass the decoder's first tokens as decoder_prompt."
            )
        return [
            check_prompt(each, "the folder's decoder prompt", self._vocabulary, self._vocabulary) for each in opening
        ]

    def settings(self, max_new_tokens: int, given: dict[str, Any]) -> Settings:
        settings = check_settings(max_new_tokens, given, self._vocabulary, self._stop_tokens)
        if settings.decoder_prompt is not None and self._encoder is None:
            raise OptionError("decoder_prompt is for encoder-decoders. This model continues its prompt: put it there.")
        return settings

    def chat(self, messages: Ordered[Mapping[str, Any]], settings: Settings) -> Reader:
        return self.reader(self._template.encode(messages), settings, as_text=True)

    def reader(
        self, prompt: Any, settings: Settings, index: int = 0, label: str = "the prompt", as_text: bool = False
    ) -> Reader:
        as_text = (as_text or isinstance(prompt, str)) if settings.as_text is None else settings.as_text
        if isinstance(prompt, str) and (self._encoder is None or self._encoder.takes_tokens):
            prompt = self._tokenizer.encode(prompt)
        if self._encoder is None:
            sequence = Sequence(check_prompt(prompt, label, self._vocabulary, self._context), settings, index)
        else:
            source, first, choices = self._encoder.checked(prompt, label), settings.decoder_prompt, {}
            if first is None:
                first = [candidates[0] for candidates in self._opening]
                choices = {at: candidates for at, candidates in enumerate(self._opening) if len(candidates) > 1}
            elif isinstance(first, str):
                first = self._tokenizer.encode(first, framed=False)
            tokens = check_prompt(first, "decoder_prompt", self._vocabulary, self._context)
            sequence = Sequence(tokens, settings, index, source, choices)
        transcript = Transcript(self._tokenizer, sequence.tokens, settings.stop) if as_text or settings.stop else None
        return Reader(sequence, transcript, as_text)
