"""Between text and tokens, by the tokenizer in a model's folder."""

import functools
import re
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from cudaep.errors import InputError, ModelError, UnsupportedError
from cudaep.generation.folder import Folder

_CONTEXT_TOKENS = 8  # of the prompt, which decide how the first new token is spaced


def _library() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise UnsupportedError("text needs the tokenizers package. Run: pip install tokenizers") from error
    return tokenizers


class _BeforeVersion1:
    """A compiled tokenizer's interface over tokenizers 0.x, the only releases that transformers accepts beside it."""

    def __init__(self, library: Any, source: str) -> None:
        self._library, self._source = library, source
        self._usual = self._read(literal=False)
        self.added_tokens, self.decode = self._usual.get_added_tokens_decoder(), self._usual.decode

    def _read(self, literal: bool) -> Any:
        tokenizer = self._library.Tokenizer.from_str(self._source)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = literal
        return tokenizer

    @functools.cached_property
    def _literal(self) -> Any:
        return self._read(literal=True)

    def encode(self, text: str, add_special_tokens: bool, encode_special_tokens: bool, **_: None) -> Any:
        tokenizer = self._literal if encode_special_tokens else self._usual
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode_stream(self, ids: list[int], skip_special_tokens: bool) -> Any:
        stream = self._library.decoders.DecodeStream(ids, skip_special_tokens)
        return SimpleNamespace(step=functools.partial(stream.step, self._usual))


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        source = folder.text("tokenizer.json")
        if source is None:
            where = f"{folder.places[0]} has none" if folder.places else "this model was not opened from one"
            raise InputError(f"text needs a tokenizer.json in the model's folder, and {where}. Pass token ids.")
        library = _library()
        older = library.__version__.startswith("0.")
        try:
            self._compiled = _BeforeVersion1(library, source) if older else library.Tokenizer.from_str(source).compile()
        except Exception as error:  # 0.x raises no narrower kind
            raise ModelError(f"the model's tokenizer.json cannot be read: {error}. Download it again.") from error
        self._special_ids = {token.content: id for id, token in self._compiled.added_tokens.items() if token.special}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self.special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str, framed: bool = True, literal: bool = False) -> list[int]:
        """`framed` adds what the tokenizer puts around a text. With `literal`, special tokens are plain text."""
        try:
            found = self._compiled.encode(
                text, add_special_tokens=framed, encode_special_tokens=literal, padding=None, truncation=None
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"the text cannot be tokenized: {error}. Check that it is valid Unicode.") from error
        return list(found.ids)

    def special_id(self, token: str) -> int:
        return int(self._special_ids[token])

    def decode(self, tokens: list[int]) -> str:
        return str(self._compiled.decode(tokens))

    def stream(self, prompt: list[int]) -> Any:
        return self._compiled.decode_stream(prompt[-_CONTEXT_TOKENS:], skip_special_tokens=True)


class Transcript:
    """Text as tokens arrive. It holds back half a character, and whatever may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: Iterable[str]) -> None:
        self._tokenizer, self._stream, self._stops = tokenizer, tokenizer.stream(prompt), tuple(stops)
        self._undecoded: list[int] = []
        self._withheld = ""
        self.stopped = False

    def add(self, token: int) -> str:
        self._undecoded.append(token)
        if piece := self._stream.step(token):
            self._undecoded.clear()
        text = self._withheld + (piece or "")
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._withheld = True, ""
            return text[: min(found)]
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(doubtful, len(text))
        self._withheld = text[cut:]
        return text[:cut]

    def end(self) -> str:
        """What was held back. A character that was cut off becomes U+FFFD."""
        rest = self._withheld + self._tokenizer.decode(self._undecoded)
        self._withheld, self._undecoded = "", []
        return rest
