"""From messages to tokens, by the chat template in a model's folder."""

import datetime
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from cudaep.errors import InputError, ModelError
from cudaep.generation.folder import Folder
from cudaep.generation.text import Tokenizer


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}")


def _as_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    """The template comes with the model, so it runs in Jinja's sandbox, with what `transformers` gives it."""

    def __init__(self, folder: Folder, tokenizer: Tokenizer) -> None:
        import jinja2.sandbox  # every generator imports this module, and few chat

        self._tokenizer = tokenizer
        config = folder.config("tokenizer_config.json")
        source = folder.text("chat_template.jinja") or config.get("chat_template")
        if isinstance(source, list):
            named = {each.get("name"): each.get("template") for each in source if isinstance(each, dict)}
            source = named.get("default")
        if not isinstance(source, str):
            raise InputError(
                "chat needs a chat_template.jinja in the model's folder, or a chat_template in its "
                "tokenizer_config.json. Spell the prompt out, and pass it to generate."
            )
        self._failure = jinja2.TemplateError
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _as_json
        environment.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.datetime.now().strftime(pattern),
            **{
                name: token.get("content") if isinstance(token, dict) else token
                for name, token in config.items()
                if name.endswith("_token") and isinstance(token, str | dict)
            },
        }
        try:
            # These tags mark the assistant's words for training, and print nothing.
            self._template = environment.from_string(
                re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
            )
        except self._failure as error:
            raise ModelError(f"the model's chat template is not valid Jinja: {error}. Download it again.") from error

    def encode(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Only the template can write special tokens. Where a message spells one, that stays text."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise InputError("messages must be a list such as [{'role': 'user', 'content': 'Hello'}], and not empty.")
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or "role" not in message or not {"content", "tool_calls"} & {*message}:
                raise InputError(f"message {index} must be a dict with a 'role' and a 'content'.")
        tokenizer, nonce = self._tokenizer, secrets.token_hex(16)
        spelt: list[str] = []

        def stand_in(found: re.Match[str]) -> str:
            spelt.append(found[0])
            return f"{nonce}{len(spelt) - 1}_"

        def hidden(part: Any) -> Any:
            if isinstance(part, str):
                return tokenizer.special.sub(stand_in, part)
            if isinstance(part, Mapping):
                return {hidden(name): hidden(value) for name, value in part.items()}
            return [hidden(each) for each in part] if isinstance(part, Sequence) else part

        try:
            text = self._template.render(
                messages=hidden(messages), add_generation_prompt=True, tools=None, documents=None
            )
        except (self._failure, TypeError) as error:
            _refuse(str(error))
        if not spelt:
            return tokenizer.encode(text, framed=False)
        tokens = []
        for index, part in enumerate(tokenizer.special.split(text)):
            if index % 2:
                tokens.append(tokenizer.special_id(part))
            elif part:
                restored = re.sub(rf"{nonce}(\d+)_", lambda found: spelt[int(found[1])], part)
                tokens += tokenizer.encode(restored, framed=False, literal=True)
        return tokens
