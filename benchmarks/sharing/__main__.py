"""Serve six decoders under one limit that holds fewer, check every answer, and write the results as JSON."""

import argparse
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

import cudaep
from benchmarks import models
from benchmarks.engines import gpu
from benchmarks.engines.limits import link_rate
from benchmarks.feeds import Array
from benchmarks.loading.processes import prompt_call
from benchmarks.loading.sessions import ENGINES, PROMPT
from benchmarks.progress import save, say, today
from benchmarks.results import Record
from benchmarks.sharing.report import tables
from benchmarks.sharing.variants import variants

MODEL, MODELS, LIMIT = "llama-1b-fp16", 6, 8 << 30
THREADS, REQUESTS, NEW_TOKENS = 4, 48, 16
ROUNDS, ORT_SAMPLES = 2, 3
TIE = 0.02  # of the logits' deviation. Each engine's error in this model is about 0.003 of it

Answer: TypeAlias = tuple[tuple[int, float], ...]  # drawn weights repeat tokens, but not their logprobs


class Request(NamedTuple):
    model: int
    prompt: list[int]

    def answer(self, generator: cudaep.Generator) -> Answer:
        return generated(generator, self.prompt, NEW_TOKENS)


def generated(generator: cudaep.Generator, prompt: list[int], count: int = 1) -> Answer:
    return tuple(generator.generate(prompt, count, logprobs=True))


def drawn_requests() -> list[Request]:
    """No two prompts begin alike, so none finds a prefix in the cache."""
    rng = np.random.default_rng(0)
    return [
        Request(int(rng.integers(MODELS)), [30_000 + index, *rng.integers(1000, 20_000, rng.integers(8, 64)).tolist()])
        for index in range(REQUESTS)
    ]


def unlimited(generators: list[cudaep.Generator], requests: list[Request]) -> tuple[list[Answer], list[Answer]]:
    """The right answers, with all models resident and in one thread: each one's first token, and each request's."""
    firsts = [generated(generator, PROMPT) for generator in generators]
    return firsts, [request.answer(generators[request.model]) for request in requests]


def evicted(generators: list[cudaep.Generator], firsts: list[Answer]) -> Record:
    """In turn, so that each finds all of its weights gone, and has to evict others. The first round saves them."""
    times, wrong = [], 0
    for _ in range(1 + ROUNDS):
        for generator, expected in zip(generators, firsts, strict=True):
            generator.forget()
            before, start = generator.metrics(), time.perf_counter()
            wrong += generated(generator, PROMPT) != expected
            times.append((time.perf_counter() - start, before.resident_bytes))
            generator.wake()  # the embedding arrives last, and would delay the next model
    timed = times[len(generators) :]
    return {
        "ms": statistics.median(seconds for seconds, _ in timed) * 1e3,
        "weight_bytes": before.absent_bytes,
        "wrong": wrong,
        "whole": not any(resident for _, resident in timed),
    }


def traffic(generators: list[cudaep.Generator], requests: list[Request], answers: list[Answer]) -> Record:
    turns = [threading.Lock() for _ in generators]  # a generator streams one completion at a time

    def serve(request: Request) -> tuple[Answer, float]:
        start = time.perf_counter()
        with turns[request.model]:
            return request.answer(generators[request.model]), time.perf_counter() - start

    def counted(name: str) -> int:
        return sum(getattr(generator.metrics(), name) for generator in generators)

    before, start = {name: counted(name) for name in ("refills", "captures", "fallbacks")}, time.perf_counter()
    with ThreadPoolExecutor(THREADS) as threads:
        found, times = zip(*threads.map(serve, requests), strict=True)
    return {
        "seconds": time.perf_counter() - start,
        "requests": len(requests),
        "wrong": sum(each != answer for each, answer in zip(found, answers, strict=True)),
        "median_ms": statistics.median(times) * 1e3,
        "slowest_ms": max(times) * 1e3,
        **{name: counted(name) - count for name, count in before.items()},
    }


def likeliest(logits: Array) -> list[int]:
    """Drawn weights give nearly level logits, whose order the engines' rounding decides."""
    wide = logits.astype(np.float32)
    return np.flatnonzero(wide >= wide.max() - TIE * wide.std()).tolist()


def recreated(paths: list[Path]) -> tuple[float, list[list[int]]]:
    """ONNX Runtime closes one model, opens the next from the page cache, and gives its likeliest first tokens."""
    from benchmarks.engines.ort_cuda import open_session

    (_, its_result), call = ENGINES["ort"], prompt_call(paths[0])
    session, times, tokens = None, [], []
    for path in paths[: 1 + ORT_SAMPLES]:
        start = time.perf_counter()
        del session
        session = open_session(path, {"arena_extend_strategy": "kSameAsRequested"}, {})
        logits = its_result(session, call)[0, -1]
        times.append(time.perf_counter() - start)
        tokens.append(likeliest(logits))
    return statistics.median(times[1:]) * 1e3, tokens


def measure(paths: list[Path]) -> tuple[Record, list[int]]:
    """And each model's first token."""
    requests = drawn_requests()
    with ExitStack() as stack:
        generators = [stack.enter_context(cudaep.Generator(path, progress=False)) for path in paths]
        say("the models are open")
        firsts, answers = unlimited(generators, requests)
        say("they have answered without a limit")
        cudaep.set_memory_limit(LIMIT)
        results: Record = {"evicted": evicted(generators, firsts)}
        say(f"evicted: {results['evicted']}")
        results["traffic"] = traffic(generators, requests, answers)
        say(f"traffic: {results['traffic']}")
        results |= {"limit": LIMIT, "peak_device_bytes": cudaep.memory_usage().peak_device_bytes}
    checks = {
        "the models are not distinct": len(set(firsts)) == len(paths),
        "an answer differs from that without a limit": not results["evicted"]["wrong"] + results["traffic"]["wrong"],
        "a model was not fully evicted": results["evicted"]["whole"],
        "the ledger passed the limit": results["peak_device_bytes"] <= LIMIT,
    }
    results["failures"] = [failure for failure, holds in checks.items() if not holds]
    return results, [first[0][0] for first in firsts]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharing", description=__doc__)
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="ready models, as FOLDER/NAME/model.onnx")
    parser.add_argument("--without-ort", action="store_true", help="leave the peer out")
    parser.add_argument("--output", type=Path, metavar="FILE", default=Path(__file__).with_name("results.json"))
    args = parser.parse_args()

    results: Record = {"date": today(), "machine": gpu.facts(), "link_bytes_per_second": link_rate()}
    with tempfile.TemporaryDirectory() as folder:
        paths = variants(models.provide(MODEL, args.models), Path(folder), MODELS)
        say("the models are written")
        measured, tokens = measure(paths)
        save(results := results | measured, args.output)
        if not args.without_ort:
            results["ort_ms"], its_tokens = recreated(paths)
            for ours, its in zip(tokens, its_tokens, strict=False):
                results["failures"] += [f"ONNX Runtime gives one of {its}, and not {ours}"] * (ours not in its)
            save(results, args.output)
    print(*tables(results).values(), sep="\n")
    return bool(results["failures"])


if __name__ == "__main__":
    sys.exit(main())
