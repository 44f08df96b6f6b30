"""Counting n-grams of integers."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from cudaep import dtypes
from cudaep.errors import InputError, ModelError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast, reduce, require
from cudaep.ir.fold import known
from cudaep.ir.values import Value
from cudaep.ops.registry import operator
from cudaep.ops.scatters import scatter
from cudaep.plan.sizes import hints


def _occurrences(rows: Value, grams: dtypes.Array, step: int) -> Value:
    """[rows, grams]: how often each row holds each gram, with its items `step` apart."""
    count, length = grams.shape
    shape = rows.shape[0], count, rows.shape[1] - (length - 1) * step, length
    windows = views.view(rows, shape, [(0, 1), None, (1, 1), (1, step)])
    found = reduce(fn.MINIMUM, apply(fn.EQUAL, windows, known(grams[:, None, :])), [3])
    return views.squeeze(reduce(fn.ADD, cast(found, dtypes.FLOAT32), [2]), [2, 3])


@operator("TfIdfVectorizer")
def count_grams(
    x: Value,
    *,
    mode: Literal["TF", "IDF", "TFIDF"],
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    weights: Sequence[float] = (),
) -> Value:
    require(x, dtypes.SIGNED)
    if x.rank not in (1, 2):
        raise InputError(f"the shape {hints(x.shape)} is neither one sequence nor a batch of them")
    pools = np.split(np.array(pool_int64s, np.int64), ngram_counts)[1:]
    sizes = [pool.size / length for length, pool in enumerate(pools, 1)]
    if any(size % 1 for size in sizes) or sum(sizes) != len(ngram_indexes) or min(ngram_indexes, default=-1) < 0:
        raise ModelError("its pool, ngram_counts and ngram_indexes do not fit each other")
    width = max(ngram_indexes) + 1
    if weights and len(weights) < width:
        raise ModelError(f"it has {len(weights)} weights for {width} outputs")
    rows = cast(x if x.rank == 2 else views.unsqueeze(x, [0]), dtypes.INT64)
    counts = []
    for length, pool in enumerate(pools, 1):
        counts.append(views.full((rows.shape[0], pool.size // length), 0, dtypes.FLOAT32))
        for step in range(1, max_skip_count + 2 if length > 1 else 2):
            if not min_gram_length <= length <= max_gram_length or (length - 1) * step >= rows.shape[1]:
                break
            counts[-1] = apply(fn.ADD, counts[-1], _occurrences(rows, pool.reshape(-1, length), step))
    zeros, places = views.full((width, rows.shape[0]), 0, dtypes.FLOAT32), known(np.array(ngram_indexes)[:, None])
    result = views.swap_last(scatter(zeros, places, views.swap_last(views.concat(counts, 1)), [0], reduction="add"))
    result = apply(fn.MINIMUM, result, 1) if mode == "IDF" else result
    if weights and mode != "TF":
        result = apply(fn.MULTIPLY, result, known(np.array(weights[:width]), dtypes.FLOAT32))
    return views.reshape(result, (*x.shape[:-1], width))
