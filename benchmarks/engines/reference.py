"""The right answers: ONNX Runtime's CPU provider, on the model with fp16 widened to float32."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, numpy_helper

from benchmarks import feeds
from benchmarks.measure import Measure, Measurement, Prepare
from benchmarks.models import MODELS
from benchmarks.results import relative_error
from benchmarks.rows import Row

THREADS = 4  # the other engines prepare at the same time


def widened(path: Path) -> onnx.ModelProto:
    """The model with its fp16 weights, constants, casts, inputs and outputs in float32, but for those in subgraphs."""
    model = onnx.load(path)
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in *graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t")):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    for value in *graph.input, *graph.output, *graph.value_info:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return model


@lru_cache(1)
def _session(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = THREADS
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # the graph as it is written
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return ort.InferenceSession(widened(path).SerializeToString(), options, providers=["CPUExecutionProvider"])


def answers(path: Path, feed: feeds.Feed) -> list[feeds.Array]:
    wide = {name: array.astype(np.float32) if array.dtype == np.float16 else array for name, array in feed.items()}
    return list(_session(path).run(None, wide))


def _checked(row: Row, path: Path) -> list[feeds.Array]:
    """Only the ends of a batch are computed, unless it is quantized as a whole."""
    batches = feeds.checked_feeds(row, path)
    if row.precision != "int8":
        batches = [{name: feeds.ends(array) for name, array in feed.items()} for feed in batches]
    return [feeds.ends(output) for feed in batches for output in answers(path, feed)]


def ways(row: Row, path: Path) -> dict[str, Prepare]:
    def prepare() -> Measure:
        found = Measurement({}, _checked(row, path))
        if MODELS[row.model].quantized:
            # One code that rounds the other way moves all that follows it, so no two engines agree closely.
            plain = _checked(row, path.with_name("float.onnx"))
            found = found.noting(limits=list(map(relative_error, plain, found.outputs)))
        return lambda: found

    return {"reference": prepare}


def facts() -> dict[str, str]:
    return {"onnxruntime": ort.__version__}
