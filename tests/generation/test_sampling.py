"""The sampling kernels, alone, against NumPy."""

import math
from contextlib import ExitStack

import numpy as np
import pytest

from cudaep import dtypes
from cudaep.device import open_device
from cudaep.kernels import sample
from cudaep.kernels.nvrtc import compile_kernels
from cudaep.plan.steps import FAULT, Given

LOGITS = Given("logits")


def choose(device, logits, draws=1, temperature=0.0, top_k=0, top_p=1.0, penalty=1.0, seen=(), seed=0, length=5):
    """The results of `draws` rows that hold the same logits, and differ in their seeds."""
    device, vocabulary = open_device(device), len(logits)
    records = np.zeros(draws, sample.SEQUENCE)
    sharpness = temperature and math.log2(math.e) / temperature
    records[:] = (0, length, 1 << 40, 0, sharpness, top_p, penalty, top_k, True, 0)
    records["seed"] = seed + np.arange(draws)
    marks = np.packbits(np.isin(np.arange(vocabulary), seen), bitorder="little")
    results = np.zeros((draws, sample.RING), sample.RESULT)
    arrays = {
        LOGITS: np.tile(logits, (draws, 1)),
        sample.SEQUENCES: records,
        sample.SEEN: np.tile(marks, (draws, 1)),
        sample.SUMMARIES: np.full(draws * sample.summary_bytes(vocabulary), 255, np.uint8),
        sample.RESULTS: results,
        FAULT: np.zeros(1, np.int64),
    }
    with ExitStack() as undo:
        stream, addresses, operands = device.stream(), {}, []
        undo.callback(stream.close)
        for given, array in arrays.items():
            addresses[given] = device.allocate(array.nbytes)
            undo.callback(device.free, addresses[given])
            stream.upload(addresses[given], array.ctypes.data, array.nbytes)
        steps = sample.sample(logits.dtype, vocabulary, draws, LOGITS)
        program = device.program(steps, lambda operand: operands.append(operand) or len(operands) - 1)
        program.launch(stream, np.array([addresses.get(operand, operand) for operand in operands], np.int64))
        stream.download(results.ctypes.data, addresses[sample.RESULTS], results.nbytes)
        stream.wait()
    return results[:, 0]


def probabilities(logits, temperature, top_k=0, top_p=1.0, penalty=1.0, seen=()):
    scores = logits.astype(np.float64)
    scores[list(seen)] *= np.where(scores[list(seen)] > 0, 1 / penalty, penalty)
    order = np.argsort(-scores, kind="stable")[: top_k or None]
    weights = np.exp((scores[order] - scores.max()) / temperature)
    weights *= np.cumsum(weights) - weights < top_p * weights.sum()
    result = np.zeros(len(scores))
    result[order] = weights / weights.sum()
    return result


def normal(vocabulary, dtype=np.float32, scale=1.0):
    return (scale * np.random.default_rng(vocabulary).standard_normal(vocabulary)).astype(dtype)


@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [(1, np.float32), (257, np.float32), (1000, dtypes.BFLOAT16), (151936, np.float16), (262152, np.float16)],
)
def test_greedy_takes_the_lowest_id_of_a_tie(device, vocabulary, dtype):
    logits = normal(vocabulary, dtype)
    logits[[vocabulary // 2, vocabulary // 2 + vocabulary // 500, -1]] = 9
    results = choose(device, logits, draws=2)
    assert results["token"].tolist() == [vocabulary // 2] * 2
    expected = math.log(probabilities(logits, 1)[vocabulary // 2])
    np.testing.assert_allclose(results["logprob"], expected, atol=1e-5)


def test_zeros_of_either_sign_are_a_tie(device):
    logits = np.full(257, -1, np.float32)
    logits[[3, 200]] = -0.0, 0.0
    assert choose(device, logits)["token"] == 3


@pytest.mark.parametrize(
    "cuts",
    [
        {},
        {"top_k": 3},
        {"top_k": 3, "top_p": 0.8, "penalty": 1.1, "seen": range(0, 1000, 3)},
        {"top_k": 12},
        {"top_p": 0.5},
        {"top_p": 0.05},
        {"top_k": 20, "top_p": 0.7},
        {"top_k": 6, "penalty": 1.5, "seen": range(0, 1000, 2)},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(device, cuts):
    logits, draws = normal(1000, dtypes.BFLOAT16, 2.5), 1000
    expected = probabilities(logits, 0.8, **cuts) * draws
    counts = np.bincount(choose(device, logits, draws, 0.8, **cuts)["token"], minlength=len(logits))
    assert not counts[expected == 0].any()
    common = expected >= 5
    observed, wanted = (np.append(each[common], each[~common].sum()) for each in (counts, expected))
    misfit = ((observed - wanted) ** 2 / np.maximum(wanted, 1)).sum()
    assert misfit < len(wanted) + 4 * math.sqrt(2 * len(wanted))


@pytest.mark.parametrize(
    ("vocabulary", "cuts"),
    [(1000, {"top_k": 1}), (1000, {"top_k": 7}), (1000, {"top_p": 0.0075}), (9000, {"top_k": 5, "top_p": 0.7})],
    ids=str,
)
def test_cuts_fall_exactly_among_equal_logits(device, vocabulary, cuts):
    logits = np.zeros(vocabulary, dtypes.BFLOAT16)
    logits[2] = -np.inf
    kept = np.flatnonzero(probabilities(logits, 1, **cuts))
    assert set(choose(device, logits, 80, 1.0, **cuts)["token"]) == set(kept)


@pytest.mark.parametrize(
    "cuts", [{"top_k": 4}, *({"top_k": k, "top_p": 3.5 / k} for k in (50, 400, 700)), {"top_p": 2e-5}], ids=str
)
def test_cuts_of_a_large_vocabulary(device, cuts):
    logits = normal(151936, np.float16)
    kept = np.flatnonzero(probabilities(logits, 50, **cuts))
    drawn = set(choose(device, logits, 6, 50.0, **cuts)["token"])
    assert len(drawn) > 1 and drawn <= set(kept) and len(kept) <= 4


def test_the_penalty_shrinks_positive_and_deepens_negative_logits(device):
    logits = np.full(257, -9, np.float32)
    logits[[5, 256]] = 3, 4
    result = choose(device, logits, penalty=2, seen=[256])
    assert result["token"] == 5
    np.testing.assert_allclose(result["logprob"], math.log(probabilities(logits, 1)[5]), atol=1e-5)
    logits[[5, 256]] = -3, -2
    assert choose(device, logits, penalty=2, seen=[256])["token"] == 5


def test_a_draw_depends_on_its_seed_and_position_alone(device):
    logits = normal(257)
    tokens = choose(device, logits, 12, 1.0, top_p=0.9)["token"].tolist()
    assert choose(device, logits, 7, 1.0, top_p=0.9, seed=5)["token"].tolist() == tokens[5:]
    assert choose(device, logits, 12, 1.0, top_p=0.9, length=6)["token"].tolist() != tokens


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(("where", "value"), [(256, np.nan), (0, -np.nan), (7, np.inf), (slice(None), -np.inf)])
def test_logits_that_give_no_distribution_give_no_token(device, temperature, where, value):
    logits = normal(257)
    logits[where] = value
    assert choose(device, logits, temperature=temperature, top_k=3)["token"] == -1


@pytest.mark.parametrize("arch", [75, 90])
def test_the_kernels_compile_for_real_gpus(arch):
    cubins, _ = compile_kernels([step.kernel for step in sample.sample(dtypes.FLOAT16, 151936, 1, LOGITS)], arch)
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)
