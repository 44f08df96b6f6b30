"""torch.compile on the same architecture with weights of its own, replayed from a CUDA graph."""

import os
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks import architectures, feeds
from benchmarks.measure import Measure, Measurement, Prepare, median_ms
from benchmarks.rows import Row

THREADS = 4  # several of these processes compile at once


@torch.no_grad()
def _prepare(row: Row, path: Path) -> Measure:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(THREADS))
    torch.set_num_threads(THREADS)
    torch.backends.cudnn.benchmark = True
    model = architectures.build(row.model).cuda().to(memory_format=torch.channels_last)
    # Only the first input is given: BERT without a mask takes PyTorch's fastest attention.
    x = torch.from_numpy(next(iter(feeds.random_feed(row, path).values()))).cuda()
    compiled = torch.compile(lambda x: model(x)[0], dynamic=False, options={"freezing": True})
    for _ in range(3):
        compiled(x)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = compiled(x)
    # The graph holds only the addresses of the input and the weights.
    kept = compiled, x
    eager = model(x)[0].cpu().numpy()

    def replay(_: object) -> None:
        graph.replay()
        torch.cuda.synchronize()

    def measure() -> Measurement:
        output.fill_(torch.nan)
        ms, _ = median_ms(replay, kept)
        return Measurement({"ms": ms}, [output.cpu().numpy()], [eager])

    return measure


def ways(row: Row, path: Path) -> dict[str, Prepare]:
    return {"torch-compile": partial(_prepare, row, path)}


def facts() -> dict[str, str]:
    return {"transformers": transformers.__version__}
