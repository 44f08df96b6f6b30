import numpy as np
import pytest

import cudaep
from cudaep.dtypes import SUPPORTED
from cudaep.memory import pinned
from cudaep.runtime import copier
from cudaep.runtime.route import IN_PLACE_BYTES, MAILBOX_BYTES, SMALL_OUTPUT_BYTES
from tests.models import declare, draw
from tests.runtime.cases import DOUBLE, DOUBLE_2D, LAYOUTS, PAIR, View, host, on_device, ramp

PLACES = pytest.mark.parametrize("place", [np.asarray, on_device])
LARGE = IN_PLACE_BYTES // 4 + 3


@PLACES
@pytest.mark.parametrize("dtype", sorted(SUPPORTED, key=str), ids=str)
def test_every_dtype(session, place, dtype):
    x = np.arange(15).reshape(3, 5).astype(dtype)
    y = host(session(f"({declare('x', x)}) => (y) {{ y = Transpose(x) }}").run({"x": place(x)})["y"])
    assert y.dtype == dtype
    assert np.array_equal(y, x.T)


@pytest.mark.parametrize("place", [np.asarray, on_device, np.float32, float])
def test_scalars(session, place):
    s = session("(float x) => (y) { y = Neg(x) }")
    for value in range(3):
        y = host(s.run({"x": place(np.float32(value))})["y"])
        assert type(y) is np.ndarray
        assert (y.shape, y.item()) == ((), -value)


@PLACES
def test_empty_arrays_between_full_ones(session, place):
    s = session(DOUBLE_2D)
    for shape in [(0, 3), (2, 3), (0, 3), (0, 3), (2, 0), (0, 0), (2, 3)]:
        x = draw(*shape)
        assert np.array_equal(host(s.run({"x": place(x)})["y"]), 2 * x)


def test_lists_and_foreign_byte_orders(session):
    s = session(DOUBLE)
    assert s.run({"x": [1, 2.5]})["y"].tolist() == [2, 5]
    for count in (2, MAILBOX_BYTES // 4):
        swapped = ramp(count).astype(">f4")
        assert np.array_equal(s.run({"x": swapped})["y"], 2 * ramp(count))
    assert on_device(swapped).numpy()[-1] == count - 1


def test_host_arrays_by_dlpack_give_numpy(session):
    class Foreign:
        array = ramp(6).reshape(2, 3).T
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert np.array_equal(session(DOUBLE_2D).run({"x": Foreign()})["y"], 2 * Foreign.array)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [6, MAILBOX_BYTES // 32])
def test_strided_read_only_host_inputs(session, layout, rows):
    x = LAYOUTS[layout](draw(rows, 10))
    x.flags.writeable = False
    assert np.array_equal(session(DOUBLE_2D).run({"x": x})["y"], 2 * x)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_device_inputs(session, layout):
    s = session(DOUBLE_2D)
    for seed in range(3):
        values = draw(30, 10, seed=seed)
        y = s.run({"x": View(values, LAYOUTS[layout], read_only=True)})["y"]
        assert np.array_equal(y.numpy(), 2 * LAYOUTS[layout](values))


@pytest.mark.parametrize("layout", sorted(LAYOUTS.keys() - {"broadcast"}))
def test_strided_out_writes_its_own_elements_alone(session, layout):
    s, view = session(DOUBLE_2D), LAYOUTS[layout]
    for seed in range(3):
        expected = draw(30, 10, seed=seed)
        out, x = View(expected, view), draw(*view(expected).shape, seed=9)
        assert s.run({"x": x}, out={"y": out})["y"] is out
        view(expected)[...] = 2 * x
        assert np.array_equal(out.base.numpy(), expected)


def test_interleaved_outs(session):
    values = ramp(6)
    even = View(values, lambda a: a[::2])
    session(PAIR).run({"x": ramp(3, 1)}, out={"y": even, "z": View(values, lambda a: a[1::2], even.base)})
    assert even.base.numpy().tolist() == [2, -1, 4, -2, 6, -3]


def test_large_unaligned_device_arrays(session):
    values = ramp(LARGE + 1)
    x, out = View(values, lambda a: a[1:]), View(values, lambda a: a[1:])
    session(DOUBLE).run({"x": x}, out={"y": out})
    assert np.array_equal(out.base.numpy(), 2 * values)


@PLACES
@pytest.mark.parametrize("count", [5, SMALL_OUTPUT_BYTES // 4 + 1, LARGE])
def test_fresh_inputs_are_followed_and_kept_outputs_stay(session, place, count):
    s = session(PAIR)
    kept = [s.run({"x": place(ramp(count, call))}) for call in range(3)]
    s.close()
    for call, outputs in enumerate(kept):
        assert np.array_equal(host(outputs["y"]), 2 * ramp(count, call))
        assert np.array_equal(host(outputs["z"]), -ramp(count, call))


def test_outputs_past_the_lending_budget(emulator, session, monkeypatch):
    count = SMALL_OUTPUT_BYTES // 2
    monkeypatch.setattr(pinned, "LENDING_BUDGET", 5 * 4 * count)
    s = session(PAIR)
    for _ in range(2):  # the budget comes back, and runs out again in the middle of a call
        kept = [s.run({"x": ramp(count, call)}) for call in range(5)]
        assert [array.flags.owndata for outputs in kept for array in outputs.values()] == [False] * 5 + [True] * 5
        for call in range(5):
            assert np.array_equal(kept[call]["y"], 2 * ramp(count, call))
            assert np.array_equal(kept[call]["z"], -ramp(count, call))
        del kept


def test_a_view_keeps_its_lent_output(session):
    s, count = session(DOUBLE), SMALL_OUTPUT_BYTES
    tail = s.run({"x": ramp(count)})["y"][-1:]
    for _ in range(2):
        s.run({"x": ramp(count, 5)})["y"][:] = 0
    assert tail.item() == 2 * (count - 1)


def test_arrays_larger_than_one_round_of_copies(monkeypatch):
    monkeypatch.setattr(copier, "ROUND_BYTES", 2 * copier.CHUNK_BYTES)
    values = ramp(LARGE)
    assert np.array_equal(on_device(values).numpy(), values)


@pytest.mark.parametrize("count", [3, LARGE])
def test_state_bound_in_place_advances_once_a_call(session, count):
    s = session("(float[N] state) => (next) { next = Add(state, one) }", {"one": np.float32(1)})
    state = on_device(np.zeros(count, np.float32))
    s.warm_up({"state": state})
    for _ in range(3):
        s.run({"state": state}, out={"next": state})
    assert (state.numpy() == 3).all()


def test_a_large_out_that_is_the_input_is_written_after_it_is_read(session):
    values = draw(1024, IN_PLACE_BYTES // 4096)
    x = on_device(values)
    session("(float[N, M] x) => (y) { y = Transpose(x) }").run({"x": x}, out={"y": x})
    assert np.array_equal(x.numpy(), values.T)


@PLACES
def test_many_inputs_and_outputs(session, place):
    ports = range(19)
    s = session(
        f"({', '.join(f'float[N{i}] x{i}' for i in ports)}) => ({', '.join(f'y{i}' for i in ports)}) "
        f"{{ {' '.join(f'y{i} = Identity(x{i})' for i in ports)} }}"
    )
    for call in range(3):
        inputs = [ramp(i * 2311, call + i) for i in ports]  # the host's pass the mailbox
        outputs = s.run({f"x{i}": place(inputs[i]) for i in ports})
        assert all(np.array_equal(host(outputs[f"y{i}"]), inputs[i]) for i in ports)


@PLACES
@pytest.mark.parametrize("count", [3, LARGE])
def test_outputs_that_are_inputs_constants_or_repeats(session, place, count):
    s = session("(float[N] x) => (x, c, y, y, z) { y = Neg(x)  z = Identity(y) }", {"c": ramp(2)})
    for call in range(2):
        x = place(ramp(count, call))
        outputs = s.run({"x": x})
        assert list(outputs) == ["x", "c", "y", "z"]
        assert outputs["x"] is not x
        for array, expected in zip(outputs.values(), [host(x), ramp(2), -host(x), -host(x)], strict=True):
            assert np.array_equal(host(array), expected)
            host(array)[...] = 9  # which reaches no other output, and no later call


def test_a_model_without_inputs(session):
    s = session("() => (y) { y = Neg(c) }", {"c": ramp(2, 1)})
    assert [s.run({})["y"].tolist() for _ in range(3)] == [[-1, -2]] * 3


@PLACES
def test_chosen_outputs_come_in_the_order_asked(session, place):
    s = session(PAIR)
    for names in (["z"], ["z", "y", "z"], [], ["z"], "y"):
        outputs = s.run({"x": place(ramp(1, 1))}, names)
        assert [(name, host(y).item()) for name, y in outputs.items()] == list(
            {name: {"y": 2, "z": -1}[name] for name in names}.items()
        )


def test_a_device_array_is_not_copied_implicitly():
    array = on_device(ramp(3))
    assert (array.shape, array.dtype, array.nbytes) == ((3,), np.float32, 12)
    with pytest.raises(cudaep.InputError, match="numpy"):
        np.asarray(array)
    with pytest.raises(BufferError):
        array.__dlpack__(copy=True)
