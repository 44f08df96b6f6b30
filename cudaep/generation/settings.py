"""What a call asks for, checked."""

import numbers
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from cudaep.errors import InputError, not_accepted
from cudaep.options import refuse_unknown


@dataclass(frozen=True)
class Settings:
    """docs/generation.md says what each means."""

    max_new_tokens: int
    seed: int
    stop_tokens: frozenset[int]
    stop: tuple[str, ...] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    logprobs: bool = False
    as_text: bool | None = None
    decoder_prompt: Any = None  # checked as a prompt is


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and -1e300 < cast(float, value) < 1e300


_NUMBERS = {
    "max_new_tokens": (int, "a whole number, 0 or more", lambda n: _is_whole(n) and n >= 0),
    "seed": (int, "a whole number", _is_whole),
    "temperature": (float, "0 for greedy, or a positive number", lambda x: _is_real(x) and x >= 0),
    "top_k": (int, "a whole number, or 0 for all tokens", lambda n: _is_whole(n) and n >= 0),
    "top_p": (float, "a number above 0, and at most 1", lambda x: _is_real(x) and 0 < x <= 1),
    "repetition_penalty": (float, "a positive number, where 1 is none", lambda x: _is_real(x) and 1e-30 < x < 1e30),
    "logprobs": (bool, "True or False", lambda flag: isinstance(flag, bool | np.bool_)),
    "as_text": (bool, "True or False", lambda flag: isinstance(flag, bool | np.bool_)),
}


def _several(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def check_settings(
    max_new_tokens: object, given: dict[str, Any], vocabulary: int, stop_tokens: frozenset[int]
) -> Settings:
    """`stop_tokens` are the model's own. A setting that is None has its default."""
    refuse_unknown("setting", given, Settings)
    values = {"seed": secrets.randbits(63), "stop_tokens": stop_tokens, "max_new_tokens": max_new_tokens}
    values |= {name: value for name, value in given.items() if value is not None}
    checked: dict[str, Any] = {}
    for name, value in values.items():
        if name == "stop":
            checked[name] = tuple(_several(value))
            if not all(isinstance(text, str) and text for text in checked[name]):
                raise not_accepted(name, value, "a string or a list of strings, none of them empty")
        elif name == "decoder_prompt":
            checked[name] = list(value) if isinstance(value, Iterator) else value  # a batch reads it several times
        elif name == "stop_tokens":
            tokens = _several(value)
            if value is not stop_tokens and not all(_is_whole(token) and 0 <= token < vocabulary for token in tokens):
                raise not_accepted(name, value, f"a list of token ids, from 0 to {vocabulary - 1}")
            checked[name] = frozenset(map(int, tokens))
        else:
            kind, wanted, accepts = _NUMBERS[name]
            if not accepts(value):  # type: ignore[no-untyped-call]
                raise not_accepted(name, value, wanted)
            checked[name] = kind(value)
    return Settings(**checked)


def check_prompt(prompt: Any, label: str, vocabulary: int, context: int) -> list[int]:
    """Takes a list or an array of ids, also as a batch of one."""
    try:
        ids = np.asarray(prompt.tolist() if hasattr(prompt, "tolist") else list(prompt))
    except (TypeError, ValueError):
        ids = np.asarray(None)
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim == 1 and not ids.size:
        raise InputError(f"{label} is empty. Give at least one token, such as the model's first token of a text.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or isinstance(prompt, bytes | bytearray):
        raise InputError(
            f"{label} must be text or one list of token ids, such as a tokenizer's input_ids. For several prompts, "
            "use generate_batch, and for messages, chat."
        )
    if (outside := np.flatnonzero((ids < 0) | (ids >= vocabulary))).size:
        raise InputError(
            f"{label} has the token id {ids[outside[0]]} at position {outside[0]}, outside the model's vocabulary of "
            f"0 to {vocabulary - 1}. Check that the tokenizer is this model's."
        )
    if len(ids) > context:
        raise InputError(f"{label} has {len(ids):,} tokens, past the model's context of {context:,}. Shorten it.")
    tokens: list[int] = ids.tolist()
    return tokens
