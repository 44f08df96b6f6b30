"""Opens a model in any of the forms that users have it."""

import hashlib
import os
import sys
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from cudaep.errors import ModelError
from cudaep.graph.convert import convert
from cudaep.graph.external import DataFiles
from cudaep.graph.files import File
from cudaep.graph.formats import not_onnx, refuse_lfs_pointer
from cudaep.graph.model import Model, Source
from cudaep.graph.paths import absolute, model_in
from cudaep.graph.tensors import TensorReader
from cudaep.graph.wire import WireError, without_weights

if TYPE_CHECKING:
    import onnx_ir

GraphLike: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | onnx_ir.Model"


@dataclass(frozen=True, eq=False)
class OpenModel:
    """A model, and the open files that its constants are ranges of."""

    model: Model
    files: Sequence[File]  # the .onnx file first, if there is one
    _folder: str | None  # set if the model was given as a folder
    only_files: bool = False  # nothing of the model came from memory

    def changed(self) -> bool:
        """Whether opening the same `graph` again might give another model."""
        for file in self.files:
            if file.changed():
                return True
        try:
            return self._folder is not None and model_in(self._folder) != self.files[0].path
        except ModelError:
            return True

    def close(self) -> None:
        for file in self.files:
            file.close()


@dataclass(frozen=True, eq=False)
class _ModelBytes:
    """Unlike a `MemorySource`, it compares by identity, so that naming a weight does not hash the whole model."""

    data: bytes = field(repr=False)

    def read_into(self, target: memoryview, position: int) -> None:
        if position + len(target) > len(self.data):
            raise ModelError("a tensor's data lies past the end of the model's bytes.")
        target[:] = memoryview(self.data)[position : position + len(target)]


def open_model(
    graph: GraphLike, data_folder: str | os.PathLike[str] | None = None, initializers: Mapping[str, Any] | None = None
) -> OpenModel:
    """External data is looked for in `data_folder`, or else beside the model's file."""
    if isinstance(graph, Model):  # from a pickled session
        return OpenModel(graph, (), None)
    folder = None if data_folder is None else absolute(data_folder)
    files: list[File] = []
    model_folder = None
    serialised: Source | None = None
    tensor_folders: dict[tuple[str, str], str] = {}
    with ExitStack() as undo:
        if isinstance(graph, str | os.PathLike):
            path = absolute(graph)
            if "\0" in path:
                raise ModelError("the model's path holds a null character. Pass a serialised model as bytes.")
            if os.path.isdir(path):
                model_folder, path = path, model_in(path)
            serialised = file = File(path)
            undo.callback(file.close)
            files.append(file)
            proto = parse_model(file, file.size, path)
            folder = folder or os.path.dirname(path)
        elif isinstance(graph, bytes | bytearray | memoryview):
            serialised = _ModelBytes(bytes(graph))
            proto = parse_model(serialised, len(serialised.data), "the model given as bytes")
        else:
            proto, own_folders = _as_proto(graph)
            tensor_folders = {} if folder else own_folders
        data = DataFiles(folder, tensor_folders)
        undo.callback(data.close)
        model = convert(proto, TensorReader(data, serialised), initializers or {})
        undo.pop_all()
    return OpenModel(model, (*files, *data.opened.values()), model_folder, bool(files) and not initializers)


def identity(graph: GraphLike) -> Hashable:
    """Equal for two graphs only if they open as the same model, as long as its files have not `changed()`."""
    if isinstance(graph, str) or isinstance(graph, os.PathLike):  # noqa: SIM101 (the second test is the slow one)
        return absolute(graph)
    if isinstance(graph, bytes):
        return graph
    if isinstance(graph, bytearray | memoryview):
        return ("bytes", hashlib.sha256(bytes(graph)).digest())
    proto, folders = _as_proto(graph)
    body = proto.graph
    digest = hashlib.sha256()
    # Part by part, since protobuf cannot serialise a message of more than 2 GiB.
    for parts in (
        *(proto.opset_import, proto.functions),
        *(body.input, body.output, body.node, body.initializer, body.sparse_initializer),
    ):
        for part in parts:
            data = part.SerializeToString()
            digest.update(b"%d:" % len(data))
            digest.update(data)
        digest.update(b";")
    return ("proto", digest.digest(), *folders.items())


def parse_model(source: Source, size: int, label: str) -> onnx.ModelProto:
    refuse_lfs_pointer(source, size, label)
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(without_weights(source, size))
    except (WireError, DecodeError, RecursionError) as error:
        if "depth" in str(error).lower():
            raise ModelError(
                f"{label} has subgraphs that nest deeper than protobuf reads, which is about 30."
            ) from None
        raise not_onnx(source, size, label) from None
    if not proto.HasField("graph"):
        raise not_onnx(source, size, label)
    return proto


def _as_proto(graph: object) -> tuple[onnx.ModelProto, dict[tuple[str, str], str]]:
    """The proto, and the folder of each external tensor that knows its own, by name and location."""
    if isinstance(graph, onnx.ModelProto):
        return graph, {}
    # onnx_ir takes seconds to import, and whoever holds one of its models has imported it.
    ir = sys.modules.get("onnx_ir")
    if ir is None or not isinstance(graph, ir.Model):
        raise ModelError(
            f"a model cannot be read from a {type(graph).__name__}. "
            "Pass a path, a model folder, bytes, an onnx.ModelProto or an onnx_ir.Model."
        )
    proto = ir.serde.serialize_model(graph)
    tensors = [value.const_value for value in graph.graph.initializers.values()]
    for body in (graph.graph, *graph.functions.values()):
        tensors += (attribute.value for node in body for attribute in node.attributes.values())
    return proto, {
        (tensor.name or "", os.fspath(tensor.location)): absolute(tensor.base_dir)
        for tensor in tensors
        if isinstance(tensor, ir.ExternalTensor)
    }
