"""What the engines on the GPU share: PyTorch's tensors, and a description of the card."""

import platform
import re
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import pynvml
import torch

from benchmarks import feeds
from benchmarks.decoding import Tensors
from benchmarks.measure import Runner
from benchmarks.rows import Row

LIBRARIES = re.compile(r"cuda-bindings|numpy|nvidia-(cublas|cuda-nvrtc|cudnn).*|nvmath-python|triton")

torch.zeros(1, device="cuda")  # the CUDA context is charged to no session


def device_runner(
    row: Row,
    path: Path,
    bind: Callable[[Tensors, Tensors], Callable[[Any], Any]],
    metrics: Callable[[], dict[str, Any]] = dict,
) -> Runner:
    """A runner whose tensors stay at fixed addresses on the GPU. `bind(inputs, outputs)` makes its call."""
    inputs, outputs = (
        {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}
        for arrays in (feeds.random_feed(row, path), feeds.blank_output(row, path))
    )
    (output,) = outputs.values()

    def place(feed: feeds.Feed) -> Tensors:
        for name, array in feed.items():
            inputs[name].copy_(torch.from_numpy(array))
        output.fill_(torch.nan)  # shows an element that the engine does not write
        torch.cuda.synchronize()
        return inputs

    return Runner(bind(inputs, outputs), place, lambda _: output.cpu().numpy(), metrics)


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
