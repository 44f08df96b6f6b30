"""The genai builder's decoder graphs in float32, node by node in PyTorch, with weights read from their file.

It knows only the forms that those graphs use. ONNX Runtime's answers are held against it too, so a
form that it misreads fails the row.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from benchmarks.decoding import TYPES, Tensors, attributes_of, graph_of


def _constant(tensor: onnx.TensorProto, folder: Path, device: torch.device) -> Tensor:
    if place := {entry.key: entry.value for entry in tensor.external_data}:
        data = np.memmap(folder / place["location"], np.uint8, "c", int(place["offset"]), int(place["length"]))
    else:
        data = np.frombuffer(bytearray(onnx.numpy_helper.to_array(tensor).tobytes()), np.uint8)
    value = torch.from_numpy(data).to(device).view(TYPES[tensor.data_type]).reshape(tuple(tensor.dims))
    return value.float() if value.is_floating_point() else value


def _norm(x: Tensor, gain: Tensor, *, epsilon: float, **_: Any) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * gain


def _layer_norm(x: Tensor, gain: Tensor, bias: Tensor, *, epsilon: float, **_: Any) -> Tensor:
    return _norm(x - x.mean(-1, keepdim=True), gain, epsilon=epsilon) + bias


def _with_skip(norm: Callable[..., Tensor]) -> Callable[..., tuple[Tensor | None, ...]]:
    return lambda x, skip, *weights, epsilon: (norm(x + skip, *weights, epsilon=epsilon), None, None, x + skip)


def _product_int4(x: Tensor, packed: Tensor, scales: Tensor, *, K: int, N: int, **_: Any) -> Tensor:
    weight = torch.stack([packed & 15, packed >> 4], -1).flatten(2).float()
    return x @ weight.sub_(8).mul_(scales.view(N, -1, 1)).view(N, K).T


def _attention(
    *inputs: Tensor, num_heads: int, kv_num_heads: int, scale: float, softcap: float = 0, **_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Sequences of one length within any window, with packed Q, K and V. The presents hold only the new rows."""
    packed, past_key, past_value, total, cos, sin = (inputs[index] for index in (0, 3, 4, 6, 7, 8))
    batch, new, size = *packed.shape[:2], past_key.shape[-1]
    past = int(total) - new
    cos, sin = cos[past : past + new], sin[past : past + new]

    def rotated(x: Tensor) -> Tensor:
        low, high, rest = x.tensor_split([cos.shape[1], 2 * cos.shape[1]], -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)

    query, key, value = packed.view(batch, new, -1, size).transpose(1, 2).split([num_heads, *[kv_num_heads] * 2], 1)
    query, key, value = rotated(query).reshape(batch, kv_num_heads, -1, size), rotated(key), value.clone()
    keys = torch.cat([past_key[:, :, :past].float(), key], 2)
    values = torch.cat([past_value[:, :, :past].float(), value], 2)
    future = torch.ones(new, past + new, dtype=torch.bool, device=packed.device).triu(past + 1)
    scores = query @ keys.mT * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores.masked_fill_(future.repeat(num_heads // kv_num_heads, 1), -torch.inf)
    return (scores.softmax(-1) @ values).view(batch, num_heads, new, size).transpose(1, 2).flatten(2), key, value


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "Cast": lambda x, to: x.float() if TYPES[to].is_floating_point else x.to(TYPES[to]),
    "Constant": lambda value: value,
    "Div": torch.div,
    "Gather": lambda table, indices, axis=0: table[indices],
    "Gelu": lambda x, approximate: torch.nn.functional.gelu(x, approximate=approximate.decode()),
    "GroupQueryAttention": _attention,
    "LayerNormalization": _layer_norm,
    "MatMul": torch.matmul,
    "MatMulNBits": _product_int4,
    "Mul": torch.mul,
    "ReduceSum": lambda x, axes, keepdims: x.sum(axes.tolist(), bool(keepdims)),
    "Shape": lambda x: torch.tensor(x.shape, device=x.device),
    "Sigmoid": torch.sigmoid,
    "SimplifiedLayerNormalization": _norm,
    "SkipLayerNormalization": _with_skip(_layer_norm),
    "SkipSimplifiedLayerNormalization": _with_skip(_norm),
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda x, perm: x.permute(perm),
}


def interpret(path: Path, feeds: Sequence[Tensors]) -> list[Tensors]:
    """The outputs for each feed. The feeds advance together, so that each weight is read once and then dropped."""
    graph, device = graph_of(path), feeds[0]["input_ids"].device
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    last_reader = {name: index for index, node in enumerate(graph.node) for name in node.input}
    scopes = [dict(feed) for feed in feeds]
    for index, node in enumerate(graph.node):
        weights = {
            name: _constant(initializers[name], path.parent, device) for name in initializers.keys() & node.input
        }
        attributes = {
            name: _constant(value, path.parent, device) if isinstance(value, onnx.TensorProto) else value
            for name, value in attributes_of(node).items()
        }
        for scope in scopes:
            known = scope | weights
            results = OPERATORS[node.op_type](*(known[name] if name else None for name in node.input), **attributes)
            scope.update(zip(node.output, results if isinstance(results, tuple) else [results], strict=False))
            for name in node.input:
                if last_reader[name] == index:
                    scope.pop(name, None)
    return [{value.name: scope[value.name] for value in graph.output} for scope in scopes]
