import pickle

import numpy as np
import onnxruntime
import pytest

import cudaep
from cudaep.kernels import sources
from cudaep.kernels.nvrtc import compile_kernels
from cudaep.plan.steps import Kernel
from tests.models import compute, draw, model, model_for

SELECT = """(float[N, 4] x) => (y) {
    positive = Greater(x, zero)
    at = NonZero(positive)
    rows = Transpose(at)
    picked = GatherND(x, rows)
    y = Mul(picked, picked)
}"""


def selecting(**options):
    return cudaep.Session(model(SELECT, zero=np.float32(0)), **options)


def test_a_new_count_costs_no_plan_and_every_segment_is_captured():
    with selecting() as session:
        for seed in range(8):
            x = draw(5 + seed, 4, seed=seed)
            np.testing.assert_array_equal(session.run({"x": x})["y"], x[x > 0] ** 2)
            plans = session.metrics().plans if seed == 0 else plans  # noqa: F821
        before = session.metrics()
        for _ in range(3):
            session.run({"x": x})
        after = session.metrics()
    assert (after.plans, after.seams) == (plans, 11)
    assert (after.launches - before.launches, after.replays - before.replays) == (0, 6)


@pytest.mark.parametrize("x", [-np.ones((3, 4)), np.ones((3, 4)), np.eye(1, 4), np.ones((0, 4))])
def test_none_all_or_one_may_be_selected(x):
    with selecting() as session:
        assert session.run({"x": np.float32(x)})["y"].tolist() == x[x > 0].tolist()


def test_a_seam_is_explained_or_refused():
    with selecting() as session:
        session.run({"x": draw(3, 4)})
        assert "Seam at node 'at' (NonZero): the host reads its count" in session.explain()
    with pytest.raises(cudaep.CaptureError, match=r"node 'at' \(NonZero\)"):
        selecting(capture="required")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Range(i0, n, i1)", lambda x, n: np.arange(n)),
        ("f = Cast<to=1>(n) y = Range(f0, f, f1)", lambda x, n: np.arange(n, dtype=np.float32)),
        ("y = Range(f0, total, f1)", lambda x, n: np.arange(n, dtype=np.float32)),
        ("e = Unsqueeze(n, axis) s = Neg(e) y = Slice(x, s, end)", lambda x, n: x[-n:]),
        ("e = Unsqueeze(n, axis) p = Concat<axis=0>(e, e) y = Pad(x, p)", lambda x, n: np.pad(x, n)),
        ("e = Unsqueeze(n, axis) s = Concat<axis=0>(e, one) y = Expand(x, s)", lambda x, n: np.tile(x, (n, 1))),
    ],
)
def test_computed_sizes_become_symbols(body, expected):
    text = f"(float[40] x) => (y) {{ total = ReduceSum<keepdims=0>(x) n = Cast<to=7>(total) {body} }}"
    numbers = {"i0": 0, "i1": 1, "f0": np.float32(0), "f1": np.float32(1), "axis": [0], "one": [1], "end": [40]}
    with cudaep.Session(model(text, **numbers)) as session:
        plans = set()
        for n in (3, 7, 20, 3):
            x = np.float32(np.arange(40) < n)
            np.testing.assert_array_equal(session.run({"x": x})["y"], expected(x, n), strict=True)
            plans.add(session.metrics().plans)
        assert (len(plans), session.metrics().seams) == (1, 4)


def test_a_short_mask_is_no_host_input():
    text = "(int64[N] mask) => (y) { n = ReduceSum(mask) y = ConstantOfShape(n) }"
    with cudaep.Session(model(text)) as session:
        for mask in ([1, 1, 0], [1, 0, 1, 1], [0, 1, 1, 1, 1]):
            assert session.run({"mask": np.array(mask)})["y"].shape == (sum(mask),)
        assert session.metrics().plans == 2


def test_the_ones_that_old_exporters_count_by_make_no_seam():
    text = "(float[N] x) => (y) { n = Shape(x) ones = ConstantOfShape<value=int64[1] {1}>(n) y = NonZero(ones) }"
    with cudaep.Session(model(text), capture="required") as session:
        assert session.run({"x": draw(3)})["y"].tolist() == [[0, 1, 2]]


def test_noise_is_drawn_once_for_both_sides_of_a_seam():
    body = """noise = RandomNormal<shape=[200]>() sum = Add(noise, x) keep = Greater(sum, x)
        y = Compress(noise, keep)"""
    y = compute(body, {"x": np.zeros(200, np.float32)})
    assert y.size > 50 and (y > 0).all()


@pytest.mark.parametrize("ascending", [0, 1])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_unique(axis, ascending):
    x = np.random.default_rng(0).integers(0, 3, (2, 3000) if axis == 1 else (3000, 2)).astype(np.float32)
    x[::2] *= -1
    attributes = f"sorted={ascending}" + ("" if axis is None else f", axis={axis}")
    got = cudaep.run(model_for(f"y, a, b, c = Unique<{attributes}>(x)", {"x": x}, outputs="y, a, b, c"), {"x": x})
    y, first, inverse, counts = np.unique(x + 0, True, True, True, axis)
    order = np.arange(len(first)) if ascending else np.argsort(first)
    expected = np.take(y, order, axis or 0), first[order], np.argsort(order)[inverse.reshape(-1)], counts[order]
    assert [array.tolist() for array in got.values()] == [array.tolist() for array in expected]


@pytest.mark.parametrize(("centred", "most", "least"), [(0, 1000, ""), (1, 1000, ", least"), (0, 7, ", least")])
def test_suppression_over_several_rounds_of_boxes(centred, most, least):
    rng = np.random.default_rng(centred)
    inputs = {"boxes": rng.random((2, 700, 4), np.float32), "scores": rng.random((2, 2, 700), np.float32)}
    body = f"y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap{least})"
    proto = model_for(body, inputs, most=[most], overlap=np.float32([0.4]), least=np.float32([0.1]))
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)
    np.testing.assert_array_equal(cudaep.run(proto, inputs)["y"], expected, strict=True)


def test_a_seam_that_the_guessed_shapes_do_not_reach_is_found_by_the_first_call():
    text = "(float[N] x) => (y) { rows = Reshape(x, shape) y = NonZero(rows) }"
    with cudaep.Session(model(text, shape=[-1, 3])) as session:
        assert session.run({"x": np.float32([0, 1, 0, 2, 0, 0])})["y"].tolist() == [[0, 1], [1, 0]]
        with pytest.raises(cudaep.InputError, match="cannot reshape"):
            session.run({"x": draw(4)})


def test_a_session_with_seams_can_sleep_be_pickled_and_be_profiled():
    x = draw(3, 4)
    with selecting() as session:
        session.warm_up({"x": x})
        assert "scan" in str(cudaep.profile(session, {"x": x}, runs=1))
        session.sleep()
        assert session.metrics().device_bytes == 0
        with pickle.loads(pickle.dumps(session)) as copy:
            for each in (session, copy):
                np.testing.assert_array_equal(each.run({"x": x})["y"], x[x > 0] ** 2)


SHRINK = """n = Shape(x) real = Cast<to=1>(n) scaled = Mul(real, share) low = Floor(scaled) m = Cast<to=7>(low)
    part = Slice(x, start, m)"""


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("y = Neg(part)", lambda part: -part),
        (
            "keep = NonZero(part) k = Squeeze(keep, start) t = Gather(part, k) y = Concat<axis=0>(t, part)",
            lambda part: np.tile(part, 2),
        ),
        (
            "a = Shape(part) b = Cast<to=1>(a) c = Sqrt(b) d = Cast<to=7>(c) y = Slice(part, start, d)",
            lambda part: part[: int(part.size**0.5)],
        ),
    ],
)
def test_sizes_that_are_worked_out_in_floats_cost_no_plan(rest, expected):
    share = np.float32(0.7)
    with cudaep.Session(model(f"(float[N] x) => (y) {{ {SHRINK} {rest} }}", share=share, start=[0])) as session:
        plans = []
        for n in (10, 17, 30, 90, 10, 1):
            x = draw(n)
            np.testing.assert_array_equal(session.run({"x": x})["y"], expected(x[: int(np.float32(n) * share)]))
            plans.append(session.metrics().plans)
        assert plans[0] == plans[-2]


def test_a_branch_on_a_ratio_of_sizes_costs_a_plan_for_each_side():
    text = """(float[H, W] x) => (y) {
        n = Shape(x) real = Cast<to=1>(n) h, w = Split<num_outputs=2>(real)
        ratio = Div(h, w) tall = Greater(ratio, most)
        y = If(tall) <then_branch = a () => (r) { r = Neg(x) }, else_branch = b () => (r) { r = Abs(x) }>
    }"""
    with cudaep.Session(model(text, most=np.float32(1.5))) as session:
        for h, w in ((3, 2), (4, 2), (5, 7), (9, 5)):
            assert session.run({"x": np.ones((h, w), np.float32)})["y"][0, 0] == (-1 if h / w > 1.5 else 1)
        assert (session.metrics().plans, session.metrics().seams) == (2, 0)


@pytest.mark.parametrize("arch", [75, 120])
def test_the_kernels_compile_for_the_oldest_and_newest_cards(arch):
    macros = {"THREADS": 256, "CENTRED": True, "THRESHOLDED": True}
    kernels = [Kernel(name, sources.configured(f"{name}.cu", **macros)) for name in ("places", "suppress")]
    assert all(cubin.startswith(b"\x7fELF") for cubin in compile_kernels(kernels, arch)[0])


@pytest.mark.parametrize(("limit", "at_open"), [(None, 1), ("64MiB", 2)])
def test_a_model_of_many_nodes_plans_for_a_guessed_count_only_under_a_limit(limit, at_open, monkeypatch):
    monkeypatch.setattr("cudaep.runtime.seams.calls.MOST_GUESSED_NODES", 1)
    text = "(float[N] x) => (y) { i = NonZero(x) y = Neg(i) }"
    with cudaep.Session(model(text), memory_limit=limit) as session:
        assert session.metrics().plans == at_open
        assert session.run({"x": np.array([0, 3, 0, 1], np.float32)})["y"].tolist() == [[-1, -3]]
