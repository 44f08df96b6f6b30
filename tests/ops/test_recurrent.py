"""LSTM, GRU and RNN, beyond ONNX's own small cases."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cudaep
from cudaep.dtypes import BFLOAT16
from cudaep.ops import recurrent
from tests.models import compute, declare, draw, model
from tests.ops.peer import agree

SHAPES = {"x": ["T", "B", 6], "n": ["B"], "h": ["D", "B", "H"], "c": ["D", "B", "H"]}


def weights(gates, directions, hidden):
    w, r = draw(directions, gates * hidden, 6) / 2, draw(directions, gates * hidden, hidden) / hidden**0.5
    return {"w": w, "r": r, "b": draw(directions, 2 * gates * hidden)}


def feed(steps, batch, directions, hidden, cell):
    lengths = np.random.default_rng(steps).integers(0, steps + 1, batch, np.int32)
    lengths[0] = steps
    states = {name: draw(directions, batch, hidden, seed=i) for i, name in enumerate("hc" if cell else "h")}
    return {"x": draw(steps, batch, 6), "n": lengths, **states}


@pytest.mark.parametrize(
    ("kind", "direction", "hidden", "attributes"),
    [
        ("LSTM", "bidirectional", 37, ""),
        ("LSTM", "reverse", 5, ', clip=0.7, input_forget=1, activations=["HardSigmoid", "Softsign", "Tanh"],'
         " activation_alpha=[0.3], activation_beta=[0.4]"),
        ("GRU", "bidirectional", 20, ""),
        ("GRU", "forward", 9, ", linear_before_reset=1"),
        ("RNN", "reverse", 33, ""),
    ],
)  # fmt: skip
def test_one_plan_serves_all_lengths_and_batches(kind, direction, hidden, attributes):
    directions, cell = 1 + (direction == "bidirectional"), kind == "LSTM"
    outputs = "y, yh, yc" if cell else "y, yh"
    inputs = "x, w, r, b, n, h" + ", c, p" * cell
    body = f'{outputs} = {kind}<hidden_size={hidden}, direction="{direction}"{attributes}>({inputs})'
    given = weights({"LSTM": 4, "GRU": 3, "RNN": 1}[kind], directions, hidden)
    given |= {"p": draw(directions, 3 * hidden)} if cell else {}
    shapes = SHAPES | dict.fromkeys("hc", (directions, "B", hidden))
    feeds = [
        feed(steps, batch, directions, hidden, cell) for steps, batch in [(5, 2), (1, 1), (2, 5), (3, 37), (3, 37)]
    ]
    metrics = agree(body, *feeds, outputs=outputs, shapes=shapes, tolerance=2e-5, **given)
    assert metrics["plans"] == 1 and metrics["captures"] == 1


def plain_lstm(x, w, r, b, h):
    """In float64."""
    x, (w,), (r,), (b,), (h,) = (array.astype("f8") for array in (x, w, r, b, h))
    c, ys = 0, []
    for step in x:
        *gates, new = np.split(step @ w.T + h @ r.T + b.reshape(2, -1).sum(0), 4, 1)
        i, o, f = (np.tanh(gate / 2) / 2 + 0.5 for gate in gates)
        c = f * c + i * np.tanh(new)
        ys.append(h := o * np.tanh(c))
    return np.array(ys)[:, None]


def lstm(inputs, given, **options):
    declared = ", ".join(declare(name, array) for name, array in inputs.items())
    proto = model(f"({declared}) => (y) {{ y = LSTM(x, w, r, b, , h) }}", 22, **given)
    with cudaep.Session(proto, **options) as session:
        return session.run(inputs)["y"].astype("f8")


@pytest.mark.parametrize(
    ("hidden", "dtype", "tf32", "tolerance"),
    [(540, "f4", False, 2e-6), (70, "f4", True, 2e-3), (137, "f2", False, 4e-3), (38, "f2", False, 4e-3),
     (20, BFLOAT16, False, 3e-2), (20, "f8", False, 1e-13)],
)  # fmt: skip
def test_each_type_keeps_its_precision(hidden, dtype, tf32, tolerance):
    given = {name: value.astype(dtype) for name, value in weights(4, 1, hidden).items()}
    inputs = {"x": draw(2, 35, 6).astype(dtype), "h": draw(1, 35, hidden).clip(-1, 1).astype(dtype)}
    assert_allclose(lstm(inputs, given, allow_tf32=tf32), plain_lstm(**inputs, **given), atol=tolerance)


def test_weights_that_no_registers_hold_are_read_in_passes(monkeypatch):
    monkeypatch.setattr(recurrent, "HELD_BYTES", 128)
    inputs, given = {"x": draw(2, 9, 6), "h": draw(1, 9, 259) / 2}, weights(4, 1, 259)
    assert_allclose(lstm(inputs, given), plain_lstm(**inputs, **given), atol=2e-6)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_float32_keeps_its_range(scale):
    """Also where neighbours differ by more than float16 spans."""
    scales, given = np.float32(scale * 1e4 ** (np.arange(12) % 3)), weights(4, 1, 12)
    inputs, given["r"] = {"x": draw(1, 3, 6), "h": draw(1, 3, 12) * scales}, given["r"] / scales
    assert_allclose(lstm(inputs, given), plain_lstm(**inputs, **given), atol=2e-6)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@np.errstate(invalid="ignore")
def test_any_nan_or_infinity_stays_in_its_sequence(dtype):
    """A NaN with all bits set is also how a step that is yet to come is marked."""
    given = {name: value.astype(dtype) for name, value in weights(4, 1, 20).items()}
    x, h = draw(3, 4, 6).astype(dtype), draw(1, 4, 20).astype(dtype)
    x.view("u1")[1, 0] = h.view("u1")[0, 1] = 0xFF
    h[0, 2, 5] = np.inf
    assert_allclose(lstm({"x": x, "h": h}, given), plain_lstm(x, h=h, **given), atol=4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "batch"), [(256, 1), (600, 70), (128, 300), (1100, 9)])
def test_many_blocks_keep_in_step(hidden, batch):
    body = f'y = LSTM<hidden_size={hidden}, direction="bidirectional">(x, w, r, b)'
    agree(body, *[{"x": draw(100, batch, 6)}] * 3, tolerance=1e-4, **weights(4, 2, hidden))


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_beyond_the_sequence_is_an_error(length):
    feeds = {"x": draw(3, 1, 6), "n": np.int32([length])}
    with pytest.raises(cudaep.InputError, match=f"RNN.*index {length}"):
        compute("y = RNN<hidden_size=4>(x, w, r, b, n)", feeds, **weights(1, 1, 4))


@pytest.mark.parametrize(("names", "cause"), [('"Sigmoid", "Swish"', "Swish.*softplus"), ('"Tanh"', "2 are needed")])
def test_activations_are_checked(names, cause):
    with pytest.raises(cudaep.ModelError, match=cause):
        compute(f"y = GRU<activations=[{names}]>(x, w, r, b)", {"x": draw(3, 1, 6)}, **weights(3, 1, 4))


@pytest.mark.gpu
def test_sessions_that_each_need_the_whole_device_do_not_block_each_other():
    given, inputs = weights(4, 1, 1024), {"x": draw(200, 8, 6), "h": draw(1, 8, 1024)}
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(lambda _: lstm(inputs, given), range(12))
    assert all(np.array_equal(first, other) for other in others)
