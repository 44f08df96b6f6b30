"""`cudaep generate`."""

import argparse
import sys
import time

from cudaep.cli.models import locate, options_of
from cudaep.cli.output import OK, as_json, note
from cudaep.errors import InputError
from cudaep.generation.generator import Generator

_SETTINGS = "temperature", "top_k", "top_p", "repetition_penalty", "seed", "stop"


def _prompt(given: str | None) -> str:
    if given is not None:
        return given
    if sys.stdin.isatty():
        note("Type the prompt, and end it with Ctrl-D.")
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeError as error:
        raise InputError(f"the prompt on standard input is not UTF-8: {error}.") from error


def command(arguments: argparse.Namespace) -> int:
    settings = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    path, prompt = locate(arguments, for_text=True), _prompt(arguments.prompt)
    with Generator(path, **options_of(arguments)) as generator:
        if arguments.chat or arguments.system is not None:
            turns = ("system", arguments.system), ("user", prompt)
            messages = [{"role": role, "content": content} for role, content in turns if content is not None]
            completion = generator.chat(messages, arguments.max_new_tokens, **settings)
        else:
            completion = generator.generate(prompt, arguments.max_new_tokens, **settings)
        pieces: list[str] = []
        steady = 0.0, 0  # the time and the tokens at the second piece, before which the decoding step is planned
        for piece in completion:
            if len(pieces) == 1:
                steady = time.perf_counter(), len(completion.tokens)
            pieces.append(piece)
            if not arguments.json:
                print(piece, end="", flush=True)
        tokens = completion.tokens
        rate = (len(tokens) - steady[1]) / (time.perf_counter() - steady[0]) if pieces[2:] else None
        metrics = generator.metrics()
    if arguments.json:
        result = {"text": "".join(pieces), "tokens": tokens, "finish_reason": completion.finish_reason}
        print(as_json(result | {"tokens_per_second": rate, "metrics": metrics.as_dict()}))
    else:
        print(flush=True)
        cut = ", cut off at the most that were allowed" * (completion.finish_reason == "length")
        note(f"{len(tokens)} tokens{f', {rate:,.1f} a second' if rate else ''}{cut}.")
    return OK
