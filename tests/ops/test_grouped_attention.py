"""GroupQueryAttention against ONNX Runtime, through the decode kernel, the flash kernel and plain products."""

import numpy as np
import pytest

import cudaep
from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.contrib import assert_close, node_model, ours, theirs, typed
from tests.models import draw

OP = "GroupQueryAttention"
SLOTS = "q k v past_k past_v last total cos sin positions bias sink k_scale v_scale q_gains k_gains counts"
CONSTANTS = ("cos", "sin", "sink", "q_gains", "k_gains")
HEADS = {"num_heads": 6, "kv_num_heads": 2}
# New tokens, lengths after the step, and head size.
PATHS = {"decode": (1, [37, 5], 32), "few": (3, [40], 32), "flash": (19, [70], 32), "plain": (2, [9], 32)}
PATHS["warpgroups"] = (19, [70], 64)


def step(tokens, lengths, size, capacity=None, pairs=None, heads=6, key_heads=2):
    """The past is as long as it must be, unless it has a `capacity`."""
    batch, total = len(lengths), max(*lengths, tokens)
    past = (batch, key_heads, total - tokens if capacity is None else capacity, size)
    angles = 3 * draw(total + 9, pairs or size // 2)
    return {
        "q": draw(batch, tokens, heads * size),
        "k": draw(batch, tokens, key_heads * size, seed=1),
        "v": draw(batch, tokens, key_heads * size, seed=2),
        "past_k": draw(*past, seed=3),
        "past_v": draw(*past, seed=4),
        "last": np.array(lengths, np.int32) - 1,
        "total": np.array(total, np.int32),
        **({"cos": np.cos(angles), "sin": np.sin(angles)} if pairs != 0 else {}),
    }


def check(given, dtype=FLOAT16, reference=None, **attributes):
    """Rows of padding are left out, and the past holds NaN where nothing may be read."""
    attributes = {**HEADS, "do_rotary": int("cos" in given), **attributes}
    given = typed(given, dtype)
    want = theirs(OP, SLOTS, reference or given, 3, **attributes)
    lengths = given["last"] + 1
    counts = given.get("counts", np.minimum(lengths, given["q"].shape[1]))
    for name in {"past_k", "past_v"} & given.keys():
        for past, old in zip(given[name], lengths - counts, strict=True):
            past[:, old:] = np.nan
    got = ours(OP, SLOTS, given, 3, CONSTANTS, **attributes)
    assert [x.shape for x in got] == [x.shape for x in want]
    assert np.isfinite(got[0].astype(float)).all()
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        assert_close(got[0][row, :count], want[0][row, :count])
        for part in (1, 2):
            assert_close(got[part][row, :, :length], want[part][row, :, :length])


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr("cudaep.fusion.plain_attention.supports", lambda *_: False)
    if request.param == "warpgroups":
        monkeypatch.setattr("cudaep.kernels.attention.SHORT_QUERIES", 0)
    return PATHS[request.param]


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
def test_a_growing_cache_and_a_shared_buffer(path, dtype):
    check(step(*path), dtype)
    check(step(*path, capacity=90), dtype)


def test_packed_inputs_and_interleaved_partial_rotary(path):
    given = step(*path, pairs=8)
    given["q"] = np.concatenate([given.pop(name) for name in "qkv"], 2)
    check(given, rotary_interleaved=1)
    check(given, scale=0.3)


def test_a_window_with_softcap_and_sinks(path):
    check(step(*path) | {"sink": 2 * draw(6)}, local_window_size=7, softcap=1.5)
    check(step(*path, pairs=0), local_window_size=1, smooth_softmax=1)


def test_bias_and_positions(path):
    tokens, lengths, _ = path
    positions = np.random.default_rng(0).integers(0, 12, (len(lengths), tokens))
    check(step(*path) | {"bias": draw(1, 6, tokens, max(lengths)), "positions": positions})


def test_without_causality(path):
    check(step(*path), causal=0)


def test_norms_come_before_the_rotation(path):
    given, size = typed(step(*path), FLOAT32), path[2]
    gains = {"q_gains": 1 + draw(size) / 4, "k_gains": 1 + draw(size, seed=1) / 4}

    def normalized(name, epsilon):
        x = given[name].reshape(-1, size)
        return (x / np.sqrt((x * x).mean(1, keepdims=True) + epsilon) * gains[f"{name}_gains"]).reshape(
            given[name].shape
        )

    reference = given | {"q": normalized("q", 0.5), "k": normalized("k", 0.25)}
    check(given | gains, FLOAT32, reference, qk_norm_epsilon=0.5, k_norm_epsilon=0.25)


def test_first_prompts_padded_on_the_right(path):
    tokens = path[0] + 2
    given = step(tokens, [tokens, 1, 2], 16)
    check(given)
    check({name: array for name, array in given.items() if "past" not in name})
    check(given | {"positions": np.full((3, tokens), 4)})


def test_padded_chunks_and_idle_sequences(path):
    tokens, _, size = path
    check(step(tokens, [30, 21, 8], size, capacity=64) | {"counts": np.array([tokens, 1, 0], np.int32)})


@pytest.mark.parametrize(
    ("dtype", "size", "heads", "key_heads"),
    [(FLOAT16, 64, 14, 2), (BFLOAT16, 128, 4, 1), (FLOAT16, 80, 11, 1), (FLOAT32, 256, 1, 1)],
    ids=str,
)
def test_long_sequences_are_split_among_blocks(dtype, size, heads, key_heads):
    given = step(1, [1400, 1, 515], size, 1410, heads=heads, key_heads=key_heads)
    check(given, dtype, num_heads=heads, kv_num_heads=key_heads)


@pytest.mark.parametrize(("large_from", "size"), [(0, 16), (10**6, 16), (0, 64), (0, 128), (10**6, 128)])
def test_long_prompts_skip_what_they_do_not_see(large_from, size, monkeypatch):
    monkeypatch.setattr("cudaep.kernels.attention.LARGE_FROM", large_from)
    given = step(150, [620], size, heads=2, key_heads=1)
    for window in (-1, 200):
        check(given, num_heads=2, kv_num_heads=1, local_window_size=window)


@pytest.mark.parametrize(("tokens", "size"), [(1, 32), (40, 64)])
def test_the_capacity_changes_no_bit(tokens, size):
    given = typed(step(tokens, [1400], size, 1500), FLOAT16)
    shorter = given | {name: given[name][:, :, : 1400 - tokens] for name in ("past_k", "past_v")}
    first, second = (ours(OP, SLOTS, each, 1, **HEADS, do_rotary=1)[0] for each in (given, shorter))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("mode", [1, 2])
def test_scores_as_an_output(mode):
    given, attributes = step(3, [11], 16) | {"bias": draw(1, 1, 3, 11)}, {**HEADS, "do_rotary": 1, "qk_output": mode}
    assert_close(ours(OP, SLOTS, given, 4, **attributes)[3], theirs(OP, SLOTS, given, 4, **attributes)[3])


def test_a_rotation_that_is_too_narrow_for_the_kernels():
    given = step(2, [9], 16, pairs=8)
    for name in ("cos", "sin"):
        given[name][:, 3:] = name == "cos"
    narrow = given | {name: given[name][:, :3] for name in ("cos", "sin")}
    check(narrow, FLOAT32, given, rotary_interleaved=1)


@pytest.mark.parametrize(
    ("name", "bad"), [("last", 90), ("last", 85), ("last", -2), ("positions", 85), ("positions", -1)]
)
def test_a_length_or_position_out_of_range_is_reported(path, name, bad):
    tokens, lengths, _ = path
    given = step(*path, capacity=90)
    if name == "positions":
        given[name] = np.zeros((len(lengths), tokens), np.int64)
    with cudaep.Session(node_model(OP, SLOTS, given, 3, **HEADS, do_rotary=1)) as session:
        before = session.run(given)["y0"]
        with pytest.raises(cudaep.InputError, match=r"node.*GroupQueryAttention.*out of range"):
            session.run(given | {name: np.full_like(given[name], bad)})
        np.testing.assert_array_equal(session.run(given)["y0"], before)


def test_what_is_not_implemented_is_refused_at_load():
    with pytest.raises(cudaep.UnsupportedError, match="k_quant_type"):
        cudaep.Session(node_model(OP, SLOTS, step(1, [3], 16), 3, **HEADS, k_quant_type="PER_TENSOR"))


@pytest.mark.parametrize(
    ("rows", "window", "padded"), [(8, 8, False), (11, 8, False), (11, 8, True), (80, 4, False), (70, 8, True)]
)
def test_a_windowed_cache_evicts(path, rows, window, padded):
    given = typed(step(*path, capacity=rows), FLOAT16)
    counts = np.full_like(given["last"], path[0] - padded)
    given |= {"counts": counts} if padded else {}
    attributes = {**HEADS, "do_rotary": 1, "sliding_window_cache": 1, "local_window_size": window}
    got, want = ours(OP, SLOTS, given, 3, CONSTANTS, **attributes), theirs(OP, SLOTS, given, 3, **attributes)
    assert [x.shape for x in got] == [x.shape for x in want]
    for row, (length, count) in enumerate(zip(path[1], counts, strict=True)):
        held = length if length <= rows else window + (length - window) % (rows - window + 1)
        assert_close(got[0][row, :count], want[0][row, :count])
        for part in (1, 2):
            assert_close(got[part][row, :, :held], want[part][row, :, :held])


def test_a_windowed_cache_is_an_ordinary_one_until_it_overflows():
    attributes = {**HEADS, "do_rotary": 1, "local_window_size": 8}

    def steps(length, **more):
        given = step(1, [length], 32, capacity=12)
        with cudaep.Session(node_model(OP, SLOTS, given, 3, **attributes, **more)) as session:
            return [each.label for each in cudaep.profile(session, given, 1).steps]

    assert steps(12, sliding_window_cache=1) == steps(12) != steps(13, sliding_window_cache=1)


def test_a_windowed_cache_must_hold_its_window():
    with pytest.raises(cudaep.Error, match="at least 8 rows, and not of 7"):
        ours(OP, SLOTS, step(1, [3], 16, capacity=7), 3, **HEADS, sliding_window_cache=1, local_window_size=8)


def test_a_sequence_without_keys_gives_zeros(path):
    given = step(*path, capacity=90)
    y, k, _ = ours(OP, SLOTS, given | {"last": np.full_like(given["last"], -1)}, 3, **HEADS, do_rotary=1)
    assert not y.any()
    np.testing.assert_array_equal(k, given["past_k"])


def test_no_new_tokens_leave_the_cache_as_it_was():
    given = step(0, [7], 16)
    y, k, _ = ours(OP, SLOTS, given, 3, **HEADS, do_rotary=1)
    assert y.shape == (1, 0, 96)
    np.testing.assert_array_equal(k, given["past_k"])
