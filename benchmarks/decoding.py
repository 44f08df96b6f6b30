"""How a decoder's rows are fed and timed: tensors on the GPU, and a cache that is updated in place."""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import torch

from benchmarks.feeds import Array
from benchmarks.measure import Measure, Measurement, counted, median_ms
from benchmarks.rows import Row

Tensors = dict[str, torch.Tensor]
Step = Callable[[Tensors], Any]  # runs and waits, with these inputs in place of the bound ones
Bind = Callable[[Tensors, Tensors], Step]  # takes all inputs and all outputs, and keeps them alive

DEVICE = "cuda"
TYPES = {1: torch.float32, 2: torch.uint8, 6: torch.int32, 7: torch.int64, 10: torch.float16, 16: torch.bfloat16}
WARM_UP_SECONDS = 0.15  # the engine before has only just freed its memory
GROWING_STEPS = 200
REHEARSED_STEPS = 8
CHECKED_ENDS = 4


@cache
def graph_of(path: Path) -> onnx.GraphProto:
    return onnx.load(path, load_external_data=False).graph


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def present_name(past: str) -> str:
    return past.replace("past_key_values", "present")


@dataclass(frozen=True)
class Case:
    """`new` tokens for each sequence, after `past` cached ones, in a cache that holds just both, or a window."""

    path: Path
    batch: int
    past: int
    new: int
    stepwise: bool = False  # one token a call

    @staticmethod
    def of(row: Row, path: Path) -> "Case":
        batch, length = row.shape
        if row.kind == "growing":
            return Case(path, batch, length, GROWING_STEPS, stepwise=True)
        return Case(path, batch, 0, length) if row.kind == "prompt" else Case(path, batch, length - 1, 1)

    def inputs(self) -> Tensors:
        """The same in every process. The caches are shifted views of one draw, so clone them to write."""
        graph, total = graph_of(self.path), self.past + self.new
        seeded = torch.Generator(DEVICE).manual_seed(0)
        shapes = {}
        for node in (node for node in graph.node if node.op_type == "GroupQueryAttention"):
            layer = attributes_of(node)
            rows = max(total, layer["local_window_size"] * layer.get("sliding_window_cache", 0))
            shape = self.batch, layer["kv_num_heads"], rows, round(layer["scale"] ** -2)
            shapes |= dict.fromkeys(node.input[3:5], shape)
        drawn = torch.randn(math.prod(max(shapes.values())) + len(shapes), generator=seeded, device=DEVICE)
        drawn = drawn.to(TYPES[graph.input[2].type.tensor_type.elem_type])
        return {
            "input_ids": torch.randint(1000, 20_000, (self.batch, self.new), generator=seeded, device=DEVICE),
            "attention_mask": torch.ones(self.batch, total, dtype=torch.int64, device=DEVICE),
            **{
                name: drawn[shift:][: math.prod(shape)].view(shape)
                for shift, (name, shape) in enumerate(shapes.items())
            },
        }

    def tensors(self) -> tuple[Tensors, Tensors]:
        """An engine's inputs and outputs. Each present is its past."""
        inputs = {name: tensor.clone() for name, tensor in self.inputs().items()}
        kind = graph_of(self.path).output[0].type.tensor_type
        shape = self.batch, 1 if self.stepwise else self.new, kind.shape.dim[2].dim_value
        logits = torch.full(shape, torch.nan, dtype=TYPES[kind.elem_type], device=DEVICE)
        caches = {present_name(name): tensor for name, tensor in inputs.items() if name.startswith("past")}
        return inputs, {"logits": logits, **caches}

    def cache_bytes(self) -> int:
        """Of the rows that are in use at the end."""
        caches = (tensor for name, tensor in self.inputs().items() if name.startswith("past"))
        return sum(tensor[:, :, : self.past + self.new].nbytes for tensor in caches)

    def calls(self, inputs: Tensors) -> list[Tensors]:
        """The inputs that change from call to call."""
        if not self.stepwise:
            return [{}]
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        return [
            {"input_ids": ids[:, step, None].clone(), "attention_mask": mask[:, : self.past + step + 1].clone()}
            for step in range(self.new)
        ]


def _ends(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    size = tensor.shape[axis]
    kept = sorted({*range(size)[:CHECKED_ENDS], *range(size)[-CHECKED_ENDS:]})
    return tensor.index_select(axis, torch.tensor(kept, device=tensor.device))


def checked(logits: torch.Tensor, appended: list[torch.Tensor]) -> list[Array]:
    """The logits and every layer's new cache rows, for the first and last few sequences and positions."""
    rows = torch.stack([_ends(_ends(tensor, 2), 0) for tensor in appended])
    return [tensor.float().cpu().numpy() for tensor in (_ends(_ends(logits, 1), 0), rows)]


def _handed_in(case: Case, outputs: Tensors) -> list[Array]:
    if not outputs["logits"].isfinite().all():
        raise ArithmeticError("the logits hold NaN or infinity")
    appended = []
    for name, before in case.inputs().items():
        if name.startswith("past"):
            after = outputs[present_name(name)]
            if not torch.equal(after[:, :, : case.past], before[:, :, : case.past]):
                raise ArithmeticError(f"the earlier rows of {name} have changed")
            appended.append(after[:, :, case.past : case.past + case.new])
    return checked(outputs["logits"], appended)


def bound(case: Case, bind: Bind) -> tuple[Step, list[Tensors], Tensors]:
    """The step, the argument of each of its calls, and the tensors that it writes."""
    inputs, outputs = case.tensors()
    calls = case.calls(inputs)
    torch.cuda.synchronize()
    return bind(inputs, outputs), calls, outputs


def _rehearse(case: Case, bind: Bind) -> None:
    """Compile and load kernels. A growing mask does so on lengths that are not timed afterwards."""
    if case.stepwise:
        case = Case(case.path, case.batch, case.past - REHEARSED_STEPS, REHEARSED_STEPS, stepwise=True)
    step, calls, _ = bound(case, bind)
    for call in calls:
        step(call)


def _time(case: Case, bind: Bind) -> tuple[float, list[Array]]:
    step, calls, outputs = bound(case, bind)
    if case.stepwise:
        gc.collect()  # a full collection in a process with PyTorch takes as long as eighty steps
        start = time.perf_counter()
        for call in calls:
            step(call)
        ms = (time.perf_counter() - start) / len(calls) * 1e3
    else:
        ms, _ = median_ms(step, calls[0], WARM_UP_SECONDS)
    return ms, _handed_in(case, outputs)


def timed(case: Case, bind: Bind, metrics: Callable[[], dict[str, int]] = dict) -> Measure:
    """One session serves all of a model's rows. So a row holds tensors only while it runs, and counts only its own."""
    _rehearse(case, bind)
    torch.cuda.empty_cache()

    def measure() -> Measurement:
        before = metrics()
        ms, outputs = _time(case, bind)
        torch.cuda.empty_cache()
        return Measurement({"ms": ms, "metrics": counted(before, metrics())}, outputs)

    return measure
