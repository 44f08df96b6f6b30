"""What a session says of its model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cudaep.graph.model import Source, TensorInfo
from cudaep.graph.read import parse_model
from cudaep.onnxruntime.values import type_name


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _type_of(info: TensorInfo) -> str:
    if info.holds is None:
        return type_name(info.dtype)
    return f"{'seq' if info.kind == 'sequence' else info.kind}({_type_of(info.holds)})"


def node_args(infos: Iterable[TensorInfo], fixed: Mapping[str, int]) -> list[NodeArg]:
    """`fixed` has sizes for named dimensions."""
    return [
        NodeArg(info.name, _type_of(info), [fixed.get(n, n) if isinstance(n, str) else n for n in info.shape or ()])
        for info in infos
    ]


def metadata_of(source: Source, size: int) -> ModelMetadata:
    model = parse_model(source, size, "the model")
    version = model.model_version if model.HasField("model_version") else 2**63 - 1  # as ONNX Runtime marks none
    custom = {entry.key: entry.value for entry in model.metadata_props}
    return ModelMetadata(
        model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string, version, custom
    )
