"""The graphs that a generator runs: a decoder's step, and whatever fills its cross-attention cache."""

import os
import re
from contextlib import ExitStack
from dataclasses import dataclass, replace

from cudaep import dtypes
from cudaep.errors import ModelError, OptionError
from cudaep.graph.inline import inlined
from cudaep.graph.model import Model
from cudaep.graph.paths import USUAL_NAMES, absolute
from cudaep.graph.read import GraphLike, OpenModel, open_model
from cudaep.options import Options

# As Optimum names the files. The variant is a suffix such as "_fp16".
_PART = re.compile(r"(encoder_model|decoder_model_merged|decoder_model|decoder_with_past_model)(.*\.onnx)")
_EXPORT = "Export it by Optimum, with a task that ends in -with-past."


@dataclass(frozen=True)
class Parts:
    step: Model
    stepwise: bool  # it was traced with one new token, and may not mask several
    encoder: Model | None = None
    first_step: Model | None = None  # only its cross-attention keys and values are ever computed
    switch: int | None = None  # a sequence of more tokens is long, and has other keys


def _branch(merged: Model, name: str) -> Model | None:
    """One half of a merged decoder, which is a single If on a flag among its inputs."""
    flags = {info.name for info in merged.inputs if info.dtype == dtypes.BOOL}
    for index, node in enumerate(merged.nodes):
        if (node.domain, node.op) == ("", "If") and node.inputs[0] in flags and name in node.attributes:
            inner = inlined(node.attributes[name], (), node.outputs, node.scope)
            nodes = (*merged.nodes[:index], *inner, *merged.nodes[index + 1 :])
            read = {name for each in nodes for name in each.reads}
            return replace(merged, inputs=tuple(info for info in merged.inputs if info.name in read), nodes=nodes)
    return None


def _is_with_past(graph: object) -> bool:
    return isinstance(graph, str | os.PathLike) and os.path.basename(graph).startswith("decoder_with_past_model")


def _is_folder_of_parts(graph: object) -> bool:
    """Older exports of a decoder have no model.onnx."""
    path = absolute(graph) if isinstance(graph, str | os.PathLike) else ""
    return os.path.isdir(path) and not any(os.path.lexists(os.path.join(path, name)) for name in USUAL_NAMES)


def _siblings(graph: object) -> dict[str, str]:
    """The exported files of the variant that a path or a folder means, by part. Nothing for any other model."""
    if not isinstance(graph, str | os.PathLike):
        return {}
    path = absolute(graph)
    if os.path.isdir(path):
        places, variant = [path, os.path.join(path, "onnx")], ".onnx"
    elif named := _PART.fullmatch(os.path.basename(path)):
        places, variant = [os.path.dirname(path)], named[2]
    else:
        return {}
    for place in filter(os.path.isdir, places):
        names = filter(None, map(_PART.fullmatch, os.listdir(place)))
        if found := {name[1]: os.path.join(place, name[0]) for name in names if name[2] == variant}:
            return found
    return {}


def open_parts(
    graph: GraphLike, encoder: "GraphLike | None", options: Options, undo: ExitStack
) -> tuple[OpenModel, Parts]:
    """Also gives the file of the decoder's step. `undo` closes all files."""

    def opened(part: GraphLike) -> OpenModel:
        source = open_model(part, options.data_folder, options.initializers)
        undo.callback(source.close)
        return source

    files = _siblings(graph)
    encoder = files.get("encoder_model") if encoder is None else encoder
    if encoder is not None and options.initializers:
        raise OptionError("initializers cannot be given for an encoder-decoder, whose graphs each have their own.")
    cached = files.get("decoder_model_merged") or files.get("decoder_with_past_model")
    if encoder is not None and files and not _is_with_past(graph):
        if cached is None:
            raise ModelError(f"{graph!s} belongs to an encoder-decoder that has no decoder with a cache. {_EXPORT}")
        graph = cached
    elif cached and _is_folder_of_parts(graph):
        graph = cached
    source = opened(graph)
    step = _branch(source.model, "then_branch")
    if encoder is None:
        return source, Parts(step or source.model, step is not None or _is_with_past(graph))
    first_step = _branch(source.model, "else_branch")
    if first_step is None:
        if (other := files.get("decoder_model") or files.get("decoder_model_merged")) is None:
            raise ModelError(
                "an encoder needs a merged decoder, or else decoder_model.onnx beside decoder_with_past_model.onnx. "
                + _EXPORT
            )
        whole = opened(other).model
        first_step = _branch(whole, "else_branch") or whole
    return source, Parts(step or source.model, True, opened(encoder).model, first_step)
