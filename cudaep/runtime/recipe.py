"""What it takes to open a session or a generator again, in another process or on another machine."""

import os
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from cudaep.errors import ModelError
from cudaep.graph.paths import absolute

if TYPE_CHECKING:
    from cudaep.graph.read import OpenModel

_OF_ONE_LOAD = ("cancel", "progress")
_COMMON_NAMES = ("model", "onnx", "..")


def model_name(graph: object) -> str:
    """What a person would call it: "bert" for bert.onnx and for bert/onnx/model.onnx, or its name on the hub."""
    if not isinstance(graph, str | os.PathLike):
        return "model"
    parts = PurePath(absolute(graph).removesuffix(".onnx")).parts[1:]
    for index in reversed(range(len(parts))):
        if parts[index] not in _COMMON_NAMES:
            if index >= 2 and parts[index - 1] == "snapshots" and parts[index - 2].startswith("models--"):
                return parts[index - 2].removeprefix("models--").replace("--", "/")
            return parts[index].encode(errors="replace").decode()  # a file's name need not be Unicode
    return "model"


def _open(kind: Callable[..., Any], graph: object, options: dict[str, Any], name: str) -> Any:
    handle = kind(graph, **options)
    handle.name = name
    return handle


class Recipe:
    """A device that was not named stays so, and the process that unpickles it takes its own default."""

    def __init__(self, graph: object, source: "OpenModel", options: Mapping[str, Any]) -> None:
        self.name = model_name(graph)
        self._source = source
        self.options = {name: value for name, value in options.items() if name not in _OF_ONE_LOAD}
        self._replaced = list(self.options.pop("initializers", None) or ())  # the model has copies of the arrays
        if self.options.get("data_folder") is not None:
            self.options["data_folder"] = absolute(options["data_folder"])
        if isinstance(graph, str | os.PathLike):
            self._graph: object = absolute(graph)
        elif isinstance(graph, bytes):
            self._graph = graph
        else:  # its owner may change it, so what was read from it stands in
            self._graph, self._replaced = source.model, []

    def reduced(self, kind: type, name: str) -> tuple[object, ...]:
        """For `__reduce__`."""
        if self._graph is self._source.model and self._source.files:
            raise ModelError(
                "a model that was given as an object, and has external data, cannot be pickled. Open it by its path."
            )
        for file in self._source.files:  # or the copy would be another model
            file.refuse_if_replaced()
            file.verify()
        constants = self._source.model.constants
        arrays = {each: constants[each].read() for each in self._replaced if each in constants}
        return _open, (kind, self._graph, self.options | {"initializers": arrays or None}, name)
