"""What the engines on the GPU share: PyTorch's tensors, and a description of the card."""

import platform
import re
from collections.abc import Callable
from importlib import metadata
from typing import Any

import pynvml
import torch

from benchmarks.decoding import TYPES, Step, Tensors
from benchmarks.feeds import Feed
from benchmarks.measure import Runner

ONNX_TYPES = {dtype: code for code, dtype in TYPES.items()} | {torch.bool: 9}
LIBRARIES = re.compile(r"cuda-bindings|numpy|nvidia-(cublas|cuda-nvrtc|cudnn).*|nvmath-python|triton")

torch.zeros(1, device="cuda")  # the CUDA context is charged to no session


def tensors(arrays: Feed) -> Tensors:
    return {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}


def device_runner(
    feed: Feed,
    like: Feed,
    bind: Callable[[Tensors, Tensors], Callable[[Any], Any]],
    metrics: Callable[[], dict[str, Any]] = dict,
) -> Runner:
    """A runner whose tensors stay at fixed addresses on the GPU. `bind(inputs, outputs)` makes its call.

    `like` has the outputs' shapes and types.
    """
    inputs, outputs = tensors(feed), tensors(like)

    def place(feed: Feed, poison: bool = True) -> Tensors:
        for name, array in feed.items():
            inputs[name].copy_(torch.from_numpy(array))
        if poison:  # shows an element that the engine does not write
            for output in outputs.values():
                output.fill_(torch.nan)
        torch.cuda.synchronize()
        return inputs

    return Runner(bind(inputs, outputs), place, lambda _: [each.cpu().numpy() for each in outputs.values()], metrics)


def with_copies(runner: Runner) -> Runner:
    """A `device_runner` with NumPy arrays in and out."""
    return Runner(lambda feed: runner.fetch(runner.run(runner.place(feed, poison=False))))


def _attach(bind: Callable[..., None], tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        bind(name, "cuda", 0, ONNX_TYPES[tensor.dtype], list(tensor.shape), tensor.data_ptr())


def bind(session: Any, inputs: Tensors, outputs: Tensors, options: Any = None) -> Step:
    """By an `IOBinding`, for a session of ONNX Runtime or of `cudaep.onnxruntime`."""
    binding = session.io_binding()
    _attach(binding.bind_input, inputs)
    _attach(binding.bind_output, outputs)

    def step(changed: Tensors) -> None:
        if changed and changed is not inputs:
            inputs.update(changed)  # the binding holds only their addresses
            _attach(binding.bind_input, changed)
        session.run_with_iobinding(binding, options)

    return step


def card_bytes() -> int:
    """Memory in use on the whole card, the driver's own included."""
    free, total = torch.cuda.mem_get_info()
    return int(total - free)


def facts() -> dict[str, str]:
    pynvml.nvmlInit()
    installed = {each.name for each in metadata.distributions() if LIBRARIES.fullmatch(str(each.name))}
    return {
        "card": torch.cuda.get_device_name(),
        "driver": pynvml.nvmlSystemGetDriverVersion(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{name: metadata.version(name) for name in installed},
    }
