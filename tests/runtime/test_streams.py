"""The emulator runs queued work in a random order, so each race is run many times."""

import numpy as np
import pytest

from cudaep.device import open_device
from cudaep.device.dlpack import borrow, view
from cudaep.memory.results import WAITING_BLOCKS, ResultPool
from cudaep.runtime.route import IN_PLACE_BYTES
from tests.runtime.cases import DOUBLE, RESHAPE, address, on_device, ramp

ROUNDS = range(12)


def copy_slowly(stream, target, source):
    for _ in range(20):
        stream.zero(address(target), target.nbytes)
    stream.copy(address(target), address(source), source.nbytes)


@pytest.mark.parametrize(("count", "rounds"), [(4, ROUNDS), (IN_PLACE_BYTES // 4, range(2))])
def test_a_call_stands_between_the_stream_s_earlier_and_later_work(session, stream, count, rounds):
    s, x, seen = session(DOUBLE), on_device(ramp(count)), on_device(ramp(count))
    for call in rounds:
        source = on_device(ramp(count, call + 1))
        copy_slowly(stream, x, source)
        y = s.run({"x": x}, stream=stream.handle)["y"]
        stream.copy(address(seen), address(y), y.nbytes)
        stream.wait()
        assert np.array_equal(seen.numpy(), 2 * ramp(count, call + 1))


def test_a_shape_that_the_stream_is_still_writing(session, stream):
    s, shape = session(RESHAPE), on_device([1, 12])
    for rows in (2, 3, 4, 6, 2, 3):
        source = on_device([rows, 12 // rows])
        copy_slowly(stream, shape, source)
        assert s.run({"x": ramp(12), "shape": shape}, stream=stream.handle)["y"].shape == (rows, 12 // rows)


def test_a_call_on_a_stream_does_not_wait(emulator, session, stream):
    s, x = session(DOUBLE), on_device(ramp(4))
    s.warm_up({"x": x})
    before = emulator.calls.copy()
    for _ in range(3):
        x = s.run({"x": x}, stream=stream.handle)["y"]
    assert not {"stream_wait", "event_wait", "wait"} & set(emulator.calls - before)
    assert x.numpy().tolist() == [0, 8, 16, 24]


def test_queued_calls_keep_their_own_inputs(session, stream):
    s = session("(float[N] a, float[N] b) => (y) { y = Add(a, b) }")
    for place in (np.asarray, on_device):  # each input is dropped, or its mailbox is due again, while it is queued
        queued = [s.run({"a": place(ramp(4, i)), "b": on_device(ramp(4))}, stream=stream.handle) for i in ROUNDS]
        assert [outputs["y"].numpy()[1] for outputs in queued] == [i + 2 for i in ROUNDS]


@pytest.mark.parametrize("with_out", [False, True])
def test_another_session_waits_for_a_queued_result(session, stream, with_out):
    first, second, x = session(DOUBLE), session(DOUBLE), on_device(ramp(4))
    for call in ROUNDS:
        source, out = on_device(ramp(4, call)), {"y": on_device(ramp(4))} if with_out else None
        copy_slowly(stream, x, source)
        y = first.run({"x": x}, out=out, stream=stream.handle)["y"]
        assert np.array_equal(second.run({"x": y})["y"].numpy(), 4 * ramp(4, call))


def test_a_result_that_is_dropped_during_a_call_is_not_overwritten_before_it_is_read(session, device, monkeypatch):
    s, default, take = session(DOUBLE), open_device(device).borrow_stream(1), ResultPool.take
    first, second, seen = on_device(ramp(4)), on_device(ramp(4, 9)), on_device(ramp(4))
    held = [s.run({"x": first})["y"]]

    def take_after_another_thread_lets_go(*arguments):
        copy_slowly(default, seen, held.pop())
        return take(*arguments)

    monkeypatch.setattr(ResultPool, "take", take_after_another_thread_lets_go)
    s.run({"x": second})
    assert seen.numpy().tolist() == [0, 2, 4, 6]


def test_an_array_that_was_exported_is_read_after_the_default_stream_has_written_it(session, device):
    s, x, default = session(DOUBLE), on_device(ramp(4)), open_device(device).borrow_stream(1)
    y = on_device(ramp(4))
    for call in ROUNDS:
        source = on_device(ramp(4, call))
        copy_slowly(default, x, source)
        assert np.array_equal(s.run({"x": x}, out={"y": y})["y"].numpy(), 2 * ramp(4, call))


def test_results_that_a_stream_of_another_library_reads_are_reused_behind_it(emulator, session):
    s, stream, rounds = session(DOUBLE), emulator.stream(), range(4 * WAITING_BLOCKS)
    sources, seen = ([on_device(ramp(4, call)) for call in rounds] for _ in range(2))
    targets, before = list(map(address, seen)), emulator.calls.copy()
    for x, target in zip(sources, targets, strict=True):
        y = borrow(s.run({"x": x})["y"], stream.handle)
        for _ in range(20):
            stream.zero(target, y.nbytes)
        stream.copy(target, y.address, y.nbytes)
    added = emulator.calls - before
    assert added["allocate"] <= WAITING_BLOCKS + 1 and added["wait"] <= 4 and not added["free"]
    assert [array.numpy()[0] for array in seen] == [2 * call for call in rounds]


@pytest.mark.parametrize("pending", [False, True])
def test_a_repeated_call_follows_its_arrays_stream_and_a_queued_write(session, device, stream, pending):
    s, other, default = session(DOUBLE), session(DOUBLE), open_device(device).borrow_stream(1)
    x, y = on_device(ramp(4)), on_device(ramp(4))
    bound, out = (view(each, address(each), each.shape, each.dtype, each.__dlpack_device__()) for each in (x, y))
    for call, source in enumerate([on_device(ramp(4, call)) for call in ROUNDS]):
        if pending:
            copy_slowly(stream, x, source)
            other.run({"x": x}, out={"y": x}, stream=stream.handle)
        else:
            copy_slowly(default, x, source)
        s.run({"x": x if pending else bound}, out={"y": out})
        assert np.array_equal(y.numpy(), (4 if pending else 2) * ramp(4, call))


def test_closing_waits_for_queued_calls(session, stream):
    s = session(DOUBLE)
    y = s.run({"x": on_device(ramp(3))}, stream=stream.handle)["y"]
    s.close()
    assert y.numpy().tolist() == [0, 2, 4]


def test_host_arrays_with_a_stream_give_numpy(session, stream):
    assert session(DOUBLE).run({"x": ramp(2)}, stream=stream.handle)["y"].tolist() == [0, 2]
