"""From the model that a command names to a path, and from its arguments to options."""

import argparse
import os
import posixpath
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from cudaep.errors import Error, ModelError
from cudaep.graph.paths import USUAL_NAMES, absolute
from cudaep.options import Options

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)(?<!\.onnx)(?:/(.+\.onnx))?/?", re.ASCII)
_OPTIONS = "device", "memory_limit", "host_memory_limit", "allow_tf32", "host_fallback", "capture", "weight_compression"
_FOR_TEXT = "*config.json", "tokenizer.json", "*.jinja"
_MERGED_NAMES = "decoder_model_merged.onnx", "onnx/decoder_model_merged.onnx"


def options_of(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name, None)) is not None}
    Options.of(options)
    return options


def locate(arguments: argparse.Namespace, for_text: bool = False) -> str:
    """A name means the hub only if it is no path, and could not be a mistyped one in a folder that exists."""
    options_of(arguments)  # a bad size is refused before a download
    name: str = arguments.model
    found = _ON_THE_HUB.fullmatch(name)
    if os.path.lexists(absolute(name)) or not found or os.path.isdir(name.partition("/")[0]):
        return absolute(name)
    with _hub_errors(name):
        return _download(found[1], found[2], arguments.revision, for_text)


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # those of the hub's client and of its HTTP library share no narrower base
        reason = str(error).strip().partition("\n")[0].partition(" (Request ID")[0].rstrip(".")
        raise ModelError(f"{name} is no path, and the Hugging Face hub did not give it: {reason}.") from error


def _download(repository: str, file: str | None, revision: str | None, for_text: bool) -> str:
    import huggingface_hub as hub
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined, unused-ignore]

    def fetch(name: str) -> str:
        path = hub.hf_hub_download(repository, name, revision=revision)
        for location in _data_locations(path):
            hub.hf_hub_download(repository, posixpath.join(posixpath.dirname(name), location), revision=revision)
        return path

    if not sys.stderr.isatty():
        disable_progress_bars()
    file = file or _choose(repository, revision, USUAL_NAMES + _MERGED_NAMES * for_text)
    if for_text:
        beside = posixpath.join(posixpath.dirname(file), "tokenizer.json")  # where the genai builder leaves it
        hub.snapshot_download(repository, revision=revision, allow_patterns=[*_FOR_TEXT, beside])
        with suppress(hub.errors.EntryNotFoundError):  # a decoder may stand alone
            if "decoder_model_merged" in file:
                fetch(file.replace("decoder_model_merged", "encoder_model"))
            elif "decoder_with_past_model" in file:
                for part in "encoder_model", "decoder_model":
                    fetch(file.replace("decoder_with_past_model", part))
    return fetch(file)


def _choose(repository: str, revision: str | None, usual: tuple[str, ...]) -> str:
    """As for a folder."""
    import huggingface_hub as hub

    for name in usual:
        if isinstance(hub.try_to_load_from_cache(repository, name, revision=revision), str):
            return name
    files = [name for name in hub.list_repo_files(repository, revision=revision) if name.endswith(".onnx")]
    if chosen := [name for name in usual if name in files] or files[: len(files) == 1]:
        return chosen[0]
    if not files:
        raise ModelError(f"{repository} holds no .onnx file. Export it to ONNX, or name a repository that has one.")
    raise ModelError(f"{repository} holds several models. Add one to its name: {', '.join(files[:12])}.")


def _tensors_in(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield attribute.t
        yield from _tensors_in(attribute.g)


def _data_locations(path: str) -> set[str]:
    """Those that are safe to ask for. Opening the model refuses the others by name."""
    from cudaep.graph.files import File
    from cudaep.graph.read import parse_model

    with closing(File(path)) as file:
        tensors = _tensors_in(parse_model(file, file.size, path).graph)
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return {posixpath.normpath(each) for each in locations if not each.startswith("/") and ".." not in each.split("/")}
