"""Timing a model that has several outputs, all of which are checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks.decoding import Tensors
from benchmarks.feeds import Array, Feed
from benchmarks.measure import Measurement, median_ms


@dataclass(frozen=True)
class Call:
    """`run` waits for the outputs, and only it is timed. `fetch` takes what it returned."""

    run: Callable[[Any], Any]
    fetch: Callable[[Any], list[Array]]

    def measured(self, figures: Callable[[], dict[str, Any]]) -> Measurement:
        ms, result = median_ms(self.run, None)
        return Measurement({"ms": ms, **figures()}, self.fetch(result))


def on_device(feed: Feed, like: Mapping[str, Array], bind: Callable[[Tensors, Tensors], Callable[[Any], Any]]) -> Call:
    """With tensors at fixed addresses on the GPU. `like` has the outputs' shapes and types."""
    blank = {name: np.full_like(array, np.nan) for name, array in like.items()}  # shows what is not written
    inputs, outputs = ({name: torch.from_numpy(array).cuda() for name, array in own.items()} for own in (feed, blank))
    torch.cuda.synchronize()
    run = bind(inputs, outputs)
    return Call(lambda _: (run(inputs), inputs), lambda _: [tensor.cpu().numpy() for tensor in outputs.values()])
