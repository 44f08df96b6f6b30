import numpy as np
import pytest

import cudaep
from tests.models import draw, model
from tests.runtime.cases import View, on_device

NUMBERS = {"one": np.float32(1), "two": np.float32(2), "yes": True}


def test_a_computed_condition_is_a_seam_and_only_its_branch_runs():
    text = """(float[3] x, int64[1] at) => (y) {
        total = ReduceSum(x)
        big = Greater(total, one)
        y = If(big) <then_branch = a () => (r) { r = Gather(x, at) }, else_branch = b () => (r) { r = Neg(x) }>
    }"""
    with cudaep.Session(model(text, **NUMBERS)) as session:
        for n in range(1, 5):
            assert session.run({"x": np.float32([n, 2, 3]), "at": [0]})["y"].tolist() == [n]
            assert session.run({"x": np.float32([-n, 0, 0]), "at": [9]})["y"].tolist() == [n, 0, 0]
        assert (session.metrics().plans, session.metrics().seams) == (3, 8)
        with pytest.raises(cudaep.InputError, match="index 9"):
            session.run({"x": np.float32([1, 2, 3]), "at": [9]})
        assert session.run({"x": np.float32([1, 2, 3]), "at": [2]})["y"].tolist() == [3]


def test_a_branch_that_shapes_decide_is_a_guard():
    text = """(float[N] x) => (y) {
        n = Size(x)
        single = Equal(n, count)
        y = If(single) <then_branch = a () => (r) { r = Squeeze(x) }, else_branch = b () => (r) { r = Neg(x) }>
    }"""
    with cudaep.Session(model(text, count=1), capture="required") as session:
        assert [session.run({"x": np.ones(n, np.float32)})["y"].tolist() for n in (1, 2)] == [1, [-1, -1]]


def test_an_unknown_operator_in_either_branch_is_refused_at_load():
    text = """(float[30] x) => (y) {
        total = ReduceSum(x)
        big = Greater(total, one)
        y = If(big) <then_branch = a () => (r) { r = Neg(x) }, else_branch = b () => (r) { r = Frobnicate(x) }>
    }"""
    with pytest.raises(cudaep.UnsupportedError, match="Frobnicate"):
        cudaep.Session(model(text, **NUMBERS))


DOUBLING = """(float[2] x, float limit) => (y, trail) {
    y, trail = Loop("", yes, x) <body = b (int64 i, bool c, float[2] v) => (bool more, float[2] next, float[2] seen) {
        next = Mul(v, two)
        top = ReduceMax<keepdims=0>(next)
        more = Less(top, limit)
        step = Cast<to=1>(i)
        seen = Add(v, step)
    }>
}"""


def test_a_while_loop_replays_one_graph_for_all_its_trips():
    with cudaep.Session(model(DOUBLING, **NUMBERS)) as session:
        for trips in (1, 10, 4):
            got = session.run({"x": np.float32([1, -1]), "limit": np.float32(2**trips)})
            assert got["y"].tolist() == [2**trips, -(2**trips)]
            assert got["trail"].tolist() == [[2**i + i, i - 2**i] for i in range(trips)]
        assert session.metrics().replays >= 13
        assert "(Loop): the host runs its body until the condition fails" in session.explain()


@pytest.mark.parametrize(
    ("results", "step"),
    [("sum, less, twice", lambda a, b: (a + b, a - b, 2 * a)), ("b, sum, sum", lambda a, b: (b, a + b, a + b))],
)
@pytest.mark.parametrize("most", [4, 100])
def test_a_while_loop_overwrites_nothing_that_is_still_needed(results, step, most):
    first, second, row = results.split(", ")
    text = f"""(float[2] x, float[2] z, int64 most) => (p, q, trail) {{
        p, q, trail = Loop(most, yes, x, z) <body = b (i, c, a, b) => (more, a2, b2, float[2] row) {{
            sum = Add(a, b)  less = Sub(a, b)  twice = Mul(a, two)  more = Less(i, last)
            a2 = Identity({first})  b2 = Identity({second})  row = Identity({row})
        }}>
    }}"""
    a, b, rows = np.float32([1, 2]), np.float32([3, 5]), []
    given = {"x": on_device(a), "z": on_device(b), "most": most}
    with cudaep.Session(model(text, last=6, **NUMBERS)) as session:
        got = [array.numpy() for array in session.run(given).values()]
    np.testing.assert_equal([given["x"].numpy(), given["z"].numpy()], [a, b])
    for _ in range(min(most, 7)):
        a, b, seen = step(a, b)
        rows.append(seen)
    np.testing.assert_equal(got, [a, b, np.stack(rows)])


GROWING = """(float[1] x, int64 n) => (y, trail) {
    y, trail = Loop(n, yes, x) <body = b (i, c, v) => (c, next, float[] total) {
        total = ReduceSum<keepdims=0>(v)
        last = Reshape(total, flat)
        next = Concat<axis=0>(v, last)
    }>
}"""


def test_what_a_loop_carries_may_grow_at_no_cost_in_plans():
    with cudaep.Session(model(GROWING, flat=[1], **NUMBERS)) as session:
        plans = []
        for n in (5, 12, 0):
            got = session.run({"x": np.float32([1]), "n": n})
            assert got["y"].tolist() == [1, *(2**i for i in range(n))]
            assert got["trail"].tolist() == [2**i for i in range(n)]
            plans.append(session.metrics().plans)
        assert plans[0] == plans[1]


SCAN = """(float[2, T, 3] x, float[2, 3] h) => (last, y) {
    w = Transpose(stored)
    last, y = Scan(h, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1],
        body = b (state, row) => (next, float[2, 3] out) {
            mixed = MatMul(state, w)
            sum = Add(mixed, row)
            next = Tanh(sum)
            out = Identity(next)
        }>
}"""


@pytest.mark.parametrize(("length", "seams"), [("T", 1), ("6", 0)])
def test_a_scan_is_unrolled_if_its_length_is_fixed(length, seams):
    x, h, stored = draw(2, 6, 3), draw(2, 3), draw(3, 3)
    with cudaep.Session(model(SCAN.replace("T,", f"{length},"), stored=stored)) as session:
        got = session.run({"x": x, "h": h})
        assert session.metrics().seams == seams
    rows = [h := np.tanh(h @ stored.T + x[:, t]) for t in reversed(range(6))]
    np.testing.assert_allclose(got["y"], np.stack(rows, -1), atol=1e-5)
    np.testing.assert_allclose(got["last"], h, atol=1e-5)


def test_seams_nest():
    text = """(float[R, C] x) => (y) {
        n = Shape<end=1>(x)
        none = SequenceEmpty()
        all = Loop(n, "", none) <body = rows (i, c, found) => (c, more) {
            row = Gather(x, i)
            big = Greater(row, one)
            kept = Compress(row, big)
            twice = Loop(i, "", kept) <body = again (j, d, v) => (d, next) { next = Mul(v, two) }>
            more = SequenceInsert(found, twice)
        }>
        y = ConcatFromSequence<axis=0>(all)
    }"""
    with cudaep.Session(model(text, **NUMBERS)) as session:
        for x in (2 * draw(4, 5), 2 * draw(6, 3), np.zeros((2, 2), np.float32)):
            expected = np.concatenate([row[row > 1] * 2**i for i, row in enumerate(x)])
            np.testing.assert_array_equal(session.run({"x": x})["y"], expected)


@pytest.mark.parametrize(("attributes", "join"), [("axis=1", np.hstack), ("axis=-1, new_axis=1", np.dstack)])
def test_sequences_come_in_and_go_out_as_lists(attributes, join):
    text = f"""(seq(float[2, N]) s, float[2, 3] x) => (y, more) {{
        more = SequenceInsert(s, x, first)
        y = ConcatFromSequence<{attributes}>(more)
    }}"""
    parts = [draw(2, 3, seed=seed) for seed in range(3)]
    with cudaep.Session(model(text, first=0)) as session:
        got = session.run({"s": parts[1:], "x": parts[0]})
        np.testing.assert_array_equal(got["y"], join(parts))
        np.testing.assert_array_equal(got["more"], parts)
        assert not any(np.shares_memory(a, b) for a, b in zip(got["more"], parts, strict=True))
        with pytest.raises(cudaep.InputError, match="cannot join"):
            session.run({"s": [draw(4, 4)], "x": parts[0]})
        with pytest.raises(cudaep.InputError, match="list of arrays"):
            session.run({"s": parts[0], "x": parts[0]})


def test_a_sequence_or_an_optional_may_hold_device_arrays():
    text = """(seq(float[2, N]) s, optional(float[2, 3]) o) => (y, more) {
        x = OptionalGetElement(o)
        more = SequenceInsert(s, x)
        y = ConcatFromSequence<axis=1>(more)
    }"""
    parts = [draw(2, 3, seed=seed) for seed in range(4)]
    given = [on_device(parts[0]), parts[1], View(parts[2].T.copy(), np.transpose)]
    with cudaep.Session(model(text)) as session:
        got = session.run({"s": given, "o": on_device(parts[3])})
        given[0].write(parts[1])
        np.testing.assert_array_equal(got["y"].numpy(), np.concatenate(parts, 1))
        np.testing.assert_array_equal([item.numpy() for item in got["more"]], parts)
        with pytest.raises(cudaep.InputError, match=r"'s\[1\]' is int64, but the model takes float32"):
            session.run({"s": [parts[0], on_device([[1], [2]])], "o": parts[3]})


def test_a_sequence_of_known_length_leaves_no_seam():
    text = """(float[3, N] x) => (y) {
        rows = SplitToSequence<keepdims=0>(x)
        fewer = SequenceErase(rows)
        last = SequenceAt(rows, end)
        turned = SequenceInsert(fewer, last, start)
        y = ConcatFromSequence<axis=0, new_axis=1>(turned)
    }"""
    with cudaep.Session(model(text, start=0, end=-1), capture="required") as session:
        np.testing.assert_array_equal(session.run({"x": draw(3, 5)})["y"], np.roll(draw(3, 5), 1, 0))


def test_an_optional_input_may_be_none():
    text = """(optional(float[N]) x) => (y) {
        has = OptionalHasElement(x)
        y = If(has) <then_branch = a () => (r) { v = OptionalGetElement(x) r = Neg(v) },
                     else_branch = b () => (r) { r = Identity(two) }>
    }"""
    with cudaep.Session(model(text, **NUMBERS), capture="required") as session:
        assert [session.run({"x": x})["y"].tolist() for x in (None, np.float32([3]))] == [2, [-3]]


def test_an_initializer_that_is_an_input_is_a_default():
    text = "(float[2] x, float[2] b) => (y) { y = Add(x, b) }"
    x = np.float32([1, 2])
    with cudaep.Session(model(text, b=np.float32([10, 20]))) as session:
        assert [info.name for info in session.inputs] == ["x"]
        for _ in range(2):
            assert session.run({"x": x})["y"].tolist() == [11, 22]
            assert session.run({"x": x, "b": x})["y"].tolist() == [2, 4]
        with pytest.raises(cudaep.InputError, match="input 'b' has shape"):
            session.run({"x": x, "b": draw(3)})
        with pytest.raises(cudaep.InputError, match="no input 'c'"):
            session.run({"x": x, "c": x})


@pytest.mark.parametrize("trips", [33, 50])
def test_a_long_loop_runs_several_trips_in_a_graph(trips):
    text = """(float[T, 2] x, float[2] h) => (sum, last, sums, numbers) {
        n = Shape<end=1>(x)
        sum, last, sums, numbers = Loop(n, "", h, h) <body = b (i, c, total, unread) => (c, next, row, seen, number) {
            row = Gather(x, i)
            next = Add(total, row)
            seen = Identity(next)
            number = Identity(i)
        }>
    }"""
    x = np.round(8 * draw(trips, 2))
    with cudaep.Session(model(text)) as session:
        got = session.run({"x": x, "h": np.float32([0, 0])})
        metrics = session.metrics()
    expected = x.sum(0), x[-1], x.cumsum(0), np.arange(trips)
    assert [array.tolist() for array in got.values()] == [array.tolist() for array in expected]
    assert metrics.launches + metrics.replays <= 5


def test_a_loop_with_seams_in_its_body_is_not_unrolled():
    text = """(float[4, 5] x) => (y) {
        y = Loop(four, "") <body = b (i, c) => (c, float[1] total) {
            row = Gather(x, i)
            big = Greater(row, one)
            kept = Compress(row, big)
            total = ReduceSum(kept)
        }>
    }"""
    with cudaep.Session(model(text, four=4, **NUMBERS)) as session:
        for seed in range(12):
            x = np.round(1.5 * draw(4, 5, seed=seed))
            assert session.run({"x": x})["y"].tolist() == np.where(x > 1, x, 0).sum(1, keepdims=True).tolist()
        assert session.metrics().plans <= 6


def test_a_sequence_holds_one_type():
    text = "(seq(float[2]) s, int64[1] x) => (y) { y = SequenceInsert(s, x) }"
    with pytest.raises(cudaep.InputError, match="cannot insert int64 into a sequence of float32"):
        cudaep.run(model(text), {"s": [draw(2)], "x": [4]})
