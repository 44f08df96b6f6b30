"""LSTM, GRU and RNN, beyond ONNX's own small cases."""

import numpy as np
import pytest

import cudaep
from tests.models import compute, draw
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


@pytest.mark.parametrize(("hidden", "dtype", "tolerance"), [(540, "f4", 2e-5), (136, "f2", 4e-3)])
def test_a_task_may_take_many_sequences_and_a_long_depth(hidden, dtype, tolerance):
    given = {name: value.astype(dtype) for name, value in weights(4, 1, hidden).items()}
    x, body = draw(2, 35, 6).astype(dtype), f"y = LSTM<hidden_size={hidden}>(x, w, r, b)"
    alone = compute(body, {"x": x[:, -1:]}, **given)
    np.testing.assert_allclose(compute(body, {"x": x}, **given)[:, :, -1:], alone, atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "batch"), [(256, 1), (600, 70), (128, 300)])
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
