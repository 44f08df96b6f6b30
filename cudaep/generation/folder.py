"""What the files beside a model say about generating with it."""

import json
import os
from pathlib import Path
from typing import Any

from cudaep.errors import ModelError
from cudaep.graph.paths import absolute

_CONTEXT_NAMES = ("max_position_embeddings", "n_positions")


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
                return (place / name).read_text(encoding="utf-8")
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, UnicodeError) as error:
                raise ModelError(f"{place / name} cannot be read: {error}. Download it again.") from error
        return None

    def config(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            config = json.loads(self.text(name) or "{}")
        except json.JSONDecodeError as error:
            raise ModelError(f"the model's {name} is not JSON: {error}. Download it again.") from error
        if not isinstance(config, dict):
            raise ModelError(f"the model's {name} does not hold a JSON object. Download it again.")
        return config

    def _first(self, *names: str) -> Any:
        genai = self.config("genai_config.json").get("model")
        configs = self.config("generation_config.json"), genai, self.config("config.json")
        found = (config.get(name) for config in configs if isinstance(config, dict) for name in names)
        return next((value for value in found if value is not None), None)

    def stop_tokens(self) -> frozenset[int]:
        found = self._first("eos_token_id")
        return frozenset(token for token in (found if isinstance(found, list) else [found]) if isinstance(token, int))

    def context_length(self) -> int | None:
        found = self._first("context_length", *_CONTEXT_NAMES)
        return found if isinstance(found, int) and found > 0 else None
