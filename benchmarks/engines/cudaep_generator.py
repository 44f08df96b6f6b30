"""`cudaep.Generator`: its rate, against the bare step's too, and the memory of its cache."""

import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch

import cudaep
from benchmarks.decoding import DEVICE, Case, Step, Tensors, bound, graph_of
from benchmarks.engines import gpu
from benchmarks.engines.cudaep_gpu import command, counters_in
from benchmarks.measure import Measure, Measurement, Prepare, counted
from benchmarks.rows import Row

TIMED_TOKENS = 128
REPEATS = 3
REHEARSED_TOKENS = 512
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "seed": 0}
GROWTH_CHECKPOINTS = (16, 1000, 4000)
OWN_TOKENS = 8  # of each sequence after a shared prefix: so many in its prompt, and so many generated

facts = gpu.facts
_session = cache(cudaep.Session)
_generator = cache(cudaep.Generator)


def _prompt(length: int, seed: int = 0) -> list[int]:
    return list(np.random.default_rng(seed).integers(1000, 20_000, length).tolist())


def _checked(
    path: Path, figures: dict[str, Any], sequences: Sequence[tuple[list[int], list[int]]], top_k: int = 1
) -> Measurement:
    """Each token's logit, beside the least that it may be, by one `Session.run` of its prompt and output."""
    chosen, allowed = [], []
    for prompt, tokens in sequences:
        inputs, outputs = Case(path, 1, 0, len(prompt + tokens) - 1).tensors()
        inputs["input_ids"] = torch.tensor([prompt + tokens[:-1]], device=DEVICE)
        torch.cuda.synchronize()
        _session(path).run(inputs, out=outputs)
        logits = outputs["logits"][0, -len(tokens) :]
        chosen.append(logits[range(len(tokens)), tokens])
        allowed.append(torch.maximum(chosen[-1], logits.topk(top_k).values[:, -1]))
    ours, expected = (torch.cat(parts).float().cpu().numpy() for parts in (chosen, allowed))
    return Measurement(figures, [ours], [expected])


def _bare_step_ms(row: Row, path: Path) -> float:
    """Steps without sampling, queued one behind the other, so that the GPU never waits."""
    session, stream = _session(path), torch.cuda.current_stream()

    def bind(inputs: Tensors, outputs: Tensors) -> Step:
        return lambda _: session.run(inputs, out=outputs, stream=stream)

    step, (call,), _ = bound(Case.of(row, path), bind)
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        for _ in range(TIMED_TOKENS):
            step(call)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / TIMED_TOKENS * 1e3)
    return statistics.median(times)


def _rate(row: Row, path: Path, generator: cudaep.Generator, repeats: int = REPEATS) -> Measurement:
    """From the first token to the last, at contexts whose mean is the row's."""
    settings = SAMPLING if row.kind == "sampled" else {}
    prompt = _prompt(row.shape[1] - TIMED_TOKENS // 2)
    times = []
    for _ in range(repeats):
        output = generator.generate(prompt, TIMED_TOKENS + 1, stop_tokens=(), **settings)
        arrivals = [time.perf_counter() for _ in output]
        times.append((arrivals[-1] - arrivals[0]) / TIMED_TOKENS * 1e3)
    figures = {"ms": statistics.median(times)}
    return _checked(path, figures, [(prompt, list(output.tokens))], int(settings.get("top_k", 1)))


def _beside_bare_step(row: Row, path: Path, generator: cudaep.Generator) -> Measurement:
    return _rate(row, path, generator).noting(bare_step={"ms": _bare_step_ms(row, path)})


def _batch_rate(row: Row, path: Path, generator: cudaep.Generator) -> Measurement:
    """`generate_batch` returns all at once, so the time of the prompts alone is taken off."""
    prompts = [_prompt(row.shape[1] - TIMED_TOKENS // 2, seed) for seed in range(row.shape[0])]
    times = []
    for tokens in 1, 1, TIMED_TOKENS + 1:
        generator.forget()
        start = time.perf_counter()
        outputs = generator.generate_batch(prompts, tokens, stop_tokens=())
        times.append(time.perf_counter() - start)
    ms = (times[-1] - min(times[:-1])) / TIMED_TOKENS * 1e3
    return _checked(path, {"ms": ms}, [(prompts[index], outputs[index]) for index in (0, -1)])


def _by_command(row: Row, path: Path) -> Measure:
    """`cudaep generate`, with a tokenizer whose words are the ids."""
    words = {str(token): token for token in range(graph_of(path).output[0].type.tensor_type.shape.dim[2].dim_value)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(path.with_name("tokenizer.json")))
    prompt = _prompt(row.shape[1] - TIMED_TOKENS // 2)

    def measure() -> Measurement:
        printed = command("generate", path, "-p", " ".join(map(str, prompt)), "-n", TIMED_TOKENS + 1)
        figures = {"ms": 1e3 / printed["tokens_per_second"], "metrics": counters_in(printed)}
        return _checked(path, figures, [(prompt, printed["tokens"])])

    return measure


def _cache_point(path: Path, generator: cudaep.Generator, tokens: int) -> dict[str, int]:
    metrics, used = generator.metrics(), tokens * Case(path, 1, 0, 1).cache_bytes()
    counters = {"captures": metrics.captures, "invalidations": metrics.invalidations}
    return {"tokens": tokens, "used_bytes": used, "committed_bytes": metrics.kv_bytes, **counters}


def _growth(row: Row, path: Path, generator: cudaep.Generator) -> Measurement:
    prompt, total = _prompt(1), row.shape[1]
    start = time.perf_counter()
    output = generator.generate(prompt, total - 1, stop_tokens=())
    points = [
        _cache_point(path, generator, length)
        for length, _ in zip(itertools.count(2), output)
        if length in (*GROWTH_CHECKPOINTS, total)
    ]
    figures = {"ms": (time.perf_counter() - start) / total * 1e3, "cache": points}
    return _checked(path, figures, [(prompt, list(output.tokens))])


def _prefix(row: Row, path: Path, generator: cudaep.Generator) -> Measurement:
    batch, shared = row.shape
    prompts = [_prompt(shared) + _prompt(OWN_TOKENS, seed) for seed in range(1, batch + 1)]
    start = time.perf_counter()
    outputs = generator.generate_batch(prompts, OWN_TOKENS, stop_tokens=())
    ms = (time.perf_counter() - start) * 1e3
    figures = {"ms": ms, "cache": [_cache_point(path, generator, shared + batch * 2 * OWN_TOKENS)]}
    return _checked(path, figures, list(zip(prompts, outputs, strict=True)))


def _prepare(row: Row, path: Path) -> Measure:
    plain = _batch_rate if row.shape[0] > 1 else partial(_rate, repeats=1)
    measure = {"growth": _growth, "prefix": _prefix, "decode": plain}.get(row.kind, _beside_bare_step)
    measure(replace(row, shape=(row.shape[0], min(row.shape[1], REHEARSED_TOKENS))), path, _generator(path))
    # The cache is followed in a new generator, whose memory and counters start from nothing.
    generator = cudaep.Generator(path) if measure in (_growth, _prefix) else _generator(path)

    def with_counters() -> Measurement:
        before = generator.metrics().as_dict()
        return measure(row, path, generator).noting(metrics=counted(before, generator.metrics().as_dict()))

    return with_counters


def ways(row: Row, path: Path) -> dict[str, Prepare]:
    if row.kind != "decode":
        return {"cudaep": partial(_prepare, row, path)}
    by_command = {"cudaep-command": partial(_by_command, row, path)} if row.shape[0] == 1 else {}
    return {"cudaep-generator": partial(_prepare, row, path), **by_command}
