"""What the files beside a model say about generating with it."""

import json
import os
from pathlib import Path
from typing import Any

from cudaep.errors import ModelError
from cudaep.graph.paths import absolute

_CONTEXT_NAMES = ("context_length", "max_target_positions", "max_position_embeddings", "n_positions")


class Folder:
    """Models in an `onnx` subfolder, as on the Hugging Face Hub, have these files one level up."""

    def __init__(self, graph: object, data_folder: str | os.PathLike[str] | None) -> None:
        given = graph if isinstance(graph, str | os.PathLike) else data_folder
        self.places: list[Path] = []
        if given is not None:
            path = Path(absolute(given))
            first = path if path.is_dir() else path.parent
            self.places = [first, first.parent] if first.name == "onnx" else [first, first / "onnx"]

    def text(self, name: str) -> str | None:
        for place in self.places:
            try:
                return (place / name).read_text(encoding="utf-8-sig")
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, UnicodeError) as error:
                raise ModelError(f"{place / name} cannot be read: {error}. Download it again.") from error
        return None

    def config(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if (text := self.text(name)) is None:
            return {}
        try:
            config = json.loads(text)
        except json.JSONDecodeError as error:
            raise ModelError(f"the model's {name} is not JSON: {error}. Download it again.") from error
        if not isinstance(config, dict):
            raise ModelError(f"the model's {name} does not hold a JSON object. Download it again.")
        return config

    def _numbers(self, *keys: str) -> list[int]:
        """The value, or the list of them, in the first file that has one of these keys."""
        for name in "generation_config.json", "genai_config.json", "config.json":
            config = self.config(name).get("model") if name == "genai_config.json" else self.config(name)
            for key in keys:
                if isinstance(config, dict) and (found := config.get(key)) is not None:
                    numbers = found if isinstance(found, list) else [found]
                    if not all(type(n) is int or (type(n) is float and n.is_integer()) for n in numbers):
                        raise ModelError(f"the model's {name} has {key}: {found!r}. Correct it to a whole number.")
                    return list(map(int, numbers))
        return []

    def stop_tokens(self) -> frozenset[int]:
        return frozenset(self._numbers("eos_token_id"))

    def decoder_opening(self) -> list[list[int]]:
        """The candidates for each of the tokens that an encoder-decoder's output starts with.

        Whisper's are its start, one of its languages, the task of transcribing, and no timestamps.
        """
        start, config = self._numbers("decoder_start_token_id")[:1], self.config("generation_config.json")
        if not start:
            return []
        languages, tasks = (config.get(key) for key in ("lang_to_id", "task_to_id"))
        opening = [start, self._numbers("forced_bos_token_id")]
        if isinstance(languages, dict) and isinstance(tasks, dict) and "transcribe" in tasks:
            opening += [list(languages.values()), [tasks["transcribe"]]]
        return [candidates for candidates in (*opening, self._numbers("no_timestamps_token_id")) if candidates]

    def context_length(self) -> int | None:
        return next((length for length in self._numbers(*_CONTEXT_NAMES) if length > 0), None)
