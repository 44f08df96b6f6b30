"""Attention as exporters spell it. Fused, it gives what its nodes would give."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import cudaep
from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.models import draw, explained, model

TOLERANCE = {FLOAT32: 2e-5, FLOAT16: 4e-3, BFLOAT16: 3e-2}
HEADS = " ".join(f"{x}r = Reshape({x}, split) {x}h = Transpose<perm=[0, 2, 1, 3]>({x}r)" for x in "qkv")
SCORES = {
    "scaled scores": "kt = Transpose<perm=[0, 2, 3, 1]>(kr) qk = MatMul(qh, kt) s = Div(qk, four)",
    "scaled factors": """ks = Shape(kh) lead = Shape<end=2>(kh) length = Shape<start=2, end=3>(kh)
        size = Shape<start=3>(kh) flat = Concat<axis=0>(any, length, size) k3 = Reshape(kh, flat)
        k3t = Transpose<perm=[0, 2, 1]>(k3) back = Concat<axis=0>(lead, size, length) kt = Reshape(k3t, back)
        qs = Mul(qh, half) kts = Mul(kt, half) s = MatMul(qs, kts)""",
}
PLAIN = "a = Add(s, mask) p = Softmax(a)"
ZEROED = "a = Add(s, mask) raw = Softmax(a) bad = IsNaN(raw) p = Where(bad, zero, raw)"
MERGE = "o = MatMul(p, vh) ot = Transpose<perm=[0, 2, 1, 3]>(o) y = Reshape(ot, merge)"


def constants(dtype):
    numbers = {name: np.array(number, dtype) for name, number in {"four": 4, "half": 0.5, "zero": 0}.items()}
    return {"split": [0, 0, 2, 16], "merge": [0, 0, 32], "any": [-1], **numbers}


def feeds(dtype, hidden, batch=3, length=7):
    """The first sequence has its last key hidden, and the last has them all."""
    mask = np.zeros((batch, 1, 1, length), dtype)
    mask[0, ..., -1] = mask[-1] = hidden
    return {"mask": mask, **{x: draw(batch, length, 32, dtype=dtype, seed=ord(x)) for x in "qkv"}}


@np.errstate(all="ignore")
def reference(inputs, zeroed=False, scale=0.25):
    q, k, v = (inputs[x].astype(FLOAT32).reshape(*inputs[x].shape[:2], 2, 16).swapaxes(1, 2) for x in "qkv")
    scores = q @ k.swapaxes(2, 3) * np.float32(scale) + inputs["mask"].astype(FLOAT32)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    shares = powers / powers.sum(-1, keepdims=True)
    return ((np.nan_to_num(shares) if zeroed else shares) @ v).swapaxes(1, 2).reshape(inputs["q"].shape)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("zeroed", [False, True], ids=["plain", "zeroed"])
@pytest.mark.parametrize("hidden", ["small", "least", "infinite"])
@pytest.mark.parametrize("spelling", SCORES)
def test_attention_is_one_kernel(spelling, hidden, zeroed, dtype):
    inputs = feeds(dtype, {"small": -8, "least": ml_dtypes.finfo(dtype).min, "infinite": -np.inf}[hidden])
    y, steps = explained(
        f"{HEADS} {SCORES[spelling]} {ZEROED if zeroed else PLAIN} {MERGE}", inputs, **constants(dtype)
    )
    assert [step.split(":")[0] for step in steps] == ["flash attention"]
    assert_allclose(y.astype(FLOAT32), reference(inputs, zeroed), atol=TOLERANCE[dtype] * (1 + 2 * (hidden == "least")))


@pytest.mark.parametrize(
    ("weights", "scale", "fused"),
    [
        ("n = Mul(s, minus) a = Add(mask, n) p = Softmax(a)", -0.25, True),
        ("n = Mul(s, zero) a = Add(mask, n) p = Softmax(a)", 0, False),
        ("hide = Less(mask, zero) a = Where(hide, mask, s) p = Softmax(a)", 0.25, False),
    ],
)
def test_other_scales_and_masks(weights, scale, fused):
    inputs = feeds(FLOAT32, -1e30)
    body = f"{HEADS} {SCORES['scaled scores']} {weights} {MERGE}"
    y, steps = explained(body, inputs, minus=np.float32(-1), **constants(FLOAT32))
    assert any("flash attention" in step for step in steps) == fused
    assert_allclose(y, reference(inputs, scale=scale), atol=2e-5)


@pytest.mark.parametrize(("dtype", "inner", "fused"), [(FLOAT16, 1, True), (FLOAT32, 10, False)])
def test_only_a_wider_softmax_is_fused(dtype, inner, fused):
    inputs = feeds(dtype, -np.inf if fused else -1e30)  # which the narrower type makes infinite
    weights = f"a = Add(s, mask) c = Cast<to={inner}>(a) w = Softmax(c) p = CastLike(w, q)"
    y, steps = explained(f"{HEADS} {SCORES['scaled scores']} {weights} {MERGE}", inputs, **constants(dtype))
    assert any("flash attention" in step for step in steps) == fused
    assert_allclose(y, reference(feeds(dtype, -np.inf)), atol=4e-3)


@pytest.mark.parametrize("rows", [1, 11], ids=["by key", "by query"])
@pytest.mark.parametrize(
    "rest", ["p = CastLike(w, q) o = MatMul(p, vh)", "wide = Cast<to=1>(vh) o = MatMul(w, wide)"], ids=["back", "on"]
)
def test_narrow_scores_may_meet_a_float32_mask(rest, rows):
    """Its least number stays finite, so a row that has only that gives the mean of the values."""
    inputs = feeds(FLOAT16, 0, length=11)
    inputs["mask"] = np.where(draw(3, 1, rows, 11) > 0, np.float32(0), np.finfo(FLOAT32).min)
    inputs["mask"][-1] = np.finfo(FLOAT32).min
    weights = "c = Cast<to=1>(s) m = Min(mask, none) a = Add(c, m) w = Softmax(a)"
    body = f"{HEADS} {SCORES['scaled factors']} {weights} {rest} {MERGE.partition('vh)')[2]}"
    y, steps = explained(body, inputs, none=np.float32(0), **constants(FLOAT16))
    assert any("flash attention" in step for step in steps)
    assert_allclose(y, reference(inputs), atol=4e-3)


@pytest.mark.parametrize(
    "weights",
    [
        "qk = MatMul(qh, kt) s = Div(qk, four) a = Add(s, mask) w = Softmax(a) c = Cast<to=1>(w) p = Cast<to=10>(c)",
        "qw = Cast<to=1>(qh) kw = Cast<to=1>(kh) kv = Transpose<perm=[0, 1, 3, 2]>(kw) qk = MatMul(qw, kv) "
        "f = Cast<to=1>(four) s = Div(qk, f) m = Cast<to=1>(mask) a = Add(s, m) w = Softmax(a) p = Cast<to=10>(w)",
    ],
    ids=["there and back", "a wide first product"],
)
def test_casts_as_decoders_have_them(weights):
    inputs = feeds(FLOAT16, -8)
    y, steps = explained(
        f"{HEADS} kt = Transpose<perm=[0, 2, 3, 1]>(kr) {weights} {MERGE}", inputs, **constants(FLOAT16)
    )
    assert steps[-1].startswith("flash attention")
    assert_allclose(y, reference(inputs), atol=4e-3)


def test_layers_share_the_sum_of_their_terms():
    inputs = feeds(FLOAT32, -3) | {"bias": draw(2, 7, 7)}
    layer = "s{0} = MatMul({1}, kt) b{0} = Add(s{0}, bias) a{0} = Add(b{0}, mask) "
    layer += "p{0} = Softmax(a{0}) o{0} = MatMul(p{0}, vh)"
    body = f"{HEADS} kt = Transpose<perm=[0, 2, 3, 1]>(kr) {layer.format(1, 'qh')} {layer.format(2, 'o1')}"
    _, steps = explained(f"{body} y = Transpose<perm=[0, 2, 1, 3]>(o2)", inputs, **constants(FLOAT32))
    assert [step.split(":")[0] for step in steps] == ["generated", "flash attention", "flash attention"]


@pytest.mark.parametrize("spelling", SCORES)
def test_many_shapes_share_a_plan(spelling):
    declared = "float[B, 1, 1, S] mask, float[B, S, 32] q, float[B, S, 32] k, float[B, S, 32] v"
    text = f"({declared}) => (z) {{ {HEADS} {SCORES[spelling]} {ZEROED} {MERGE} z = Add(y, q) }}"
    with cudaep.Session(model(text, **constants(FLOAT32))) as session:
        for batch in 1, 2, 5:
            for length in 1, 2, 7, 16, 33, 64:
                inputs = feeds(FLOAT32, -8, batch, length)
                assert_allclose(session.run(inputs)["z"], reference(inputs) + inputs["q"], atol=2e-5)
        assert session.metrics().plans == 1


def test_the_mask_may_name_its_length_otherwise():
    declared = "float[B, 1, 1, total] mask, float[B, S, 32] q, float[B, S, 32] k, float[B, S, 32] v"
    text = f"({declared}) => (y) {{ {HEADS} {SCORES['scaled scores']} a = Add(mask, s) p = Softmax(a) {MERGE} }}"
    with cudaep.Session(model(text, **constants(FLOAT32))) as session:
        for inputs in feeds(FLOAT32, -8), feeds(FLOAT32, -8, 2, 9), feeds(FLOAT32, 0) | {"mask": draw(3, 1, 1, 1)}:
            assert_allclose(session.run(inputs)["y"], reference(inputs), atol=2e-5)
            assert "flash attention" in str(session.explain())


@pytest.mark.parametrize("queries", [1, 19])
@pytest.mark.parametrize("choice", ["Where(keep, s, filler)", "Where(hide, filler, s)"])
def test_a_mask_may_replace_scores(choice, queries):
    inputs = feeds(FLOAT32, -2, length=40) | {"q": draw(3, queries, 32), "keep": draw(queries, 40) > 0}
    inputs["keep"][:, 5] = False
    inputs["k"][:, 5] = np.nan  # which an additive mask would let through
    body = f"{HEADS} {SCORES['scaled scores']} hide = Not(keep) w = {choice} a = Add(w, mask) p = Softmax(a) {MERGE}"
    y, steps = explained(body, inputs, filler=np.float32(-1), **constants(FLOAT32))
    assert any(step.startswith("split-KV attention" if queries == 1 else "flash attention") for step in steps)
    q, k, v = (inputs[x].reshape(3, -1, 2, 16).swapaxes(1, 2) for x in "qkv")
    powers = np.exp(np.where(inputs["keep"], q @ k.swapaxes(2, 3) / 4, -1) + inputs["mask"])
    assert_allclose(y, (powers / powers.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(y.shape), atol=2e-5)


@pytest.mark.parametrize("batch", [1, 2])
def test_repeated_heads_are_read_where_they_lie(batch):
    inputs = {"q": draw(batch, 6, 11, 16), "k": draw(batch, 2, 13, 16), "v": draw(batch, 2, 13, 16, seed=1)}
    repeat = " ".join(f"{x}u = Unsqueeze({x}, two) {x}e = Expand({x}u, times) {x}r = Reshape({x}e, all)" for x in "kv")
    body = f"{repeat} kt = Transpose<perm=[0, 1, 3, 2]>(kr) ks = Mul(kt, half) s = MatMul(q, ks) p = Softmax(s)"
    shapes = {"two": [2], "times": [1, 1, 3, 1, 1], "all": [batch, 6, 13, 16], "half": np.float32(0.5)}
    y, steps = explained(f"{body} o = MatMul(p, vr) y = Transpose<perm=[0, 2, 1, 3]>(o)", inputs, **shapes)
    assert [step.split(":")[0] for step in steps] == ["flash attention"]
    powers = np.exp(inputs["q"] @ inputs["k"].repeat(3, 1).swapaxes(2, 3) / 2)
    assert_allclose(y.swapaxes(1, 2), powers / powers.sum(-1, keepdims=True) @ inputs["v"].repeat(3, 1), atol=2e-5)


@pytest.mark.parametrize("masked", [True, False])
def test_heads_that_are_folded_into_the_batch(masked):
    """As BART and DETR have them, which add the mask in four dimensions and multiply in three."""
    folds = " ".join(f"{x}3 = Reshape({x}h, flat)" for x in "qkv")
    masking = "s4 = Reshape(s, square) a4 = Add(s4, mask) sizes = Shape(s) a = Reshape(a4, sizes)"
    body = f"""{HEADS} rows = Shape<start=2>(qh) flat = Concat<axis=0>(any, rows) {folds}
        whole = Shape(qh) lead = Shape<end=3>(qh) square = Concat<axis=0>(lead, any)
        kt = Transpose<perm=[0, 2, 1]>(k3) qk = MatMul(q3, kt) s = Div(qk, four)
        {masking if masked else "a = Identity(s)"} p = Softmax(a) o3 = MatMul(p, v3) o = Reshape(o3, whole)
        ot = Transpose<perm=[0, 2, 1, 3]>(o) y = Reshape(ot, merge)"""
    inputs = feeds(FLOAT32, -8 * masked)
    y, steps = explained(body, inputs, **constants(FLOAT32))
    assert [step.split(":")[0] for step in steps] == ["flash attention"]
    assert_allclose(y, reference(inputs), atol=2e-5)


SEVERAL_TERMS = {
    "scaled after a bias": "b = Add(bias, s) c = Mul(b, half) a = Add(c, mask)",
    "replaced between": "b = Add(s, bias) c = Where(keep, b, four) a = Add(mask, c)",
    "replaced last": "b = Add(s, mask) c = Add(b, bias) hide = Not(keep) a = Where(hide, four, c)",
    "replaced twice": "b = Where(keep, s, half) c = Add(b, bias) d = Where(keep, c, four) a = Add(d, mask)",
    "replaced and then scaled": "b = Add(s, bias) c = Where(keep, b, four) d = Mul(c, half) a = Add(d, mask)",
    "by windows": "b = Add(s, bias) c = Reshape(b, windows) d = Add(c, shift) e = Shape(s) a = Reshape(d, e)",
    "capped": "b = Div(s, half) c = Tanh(b) d = Mul(c, half) a = Add(d, mask)",
    "capped and chosen": "b = Tanh(s) c = Where(keep, b, four) a = Sub(c, bias)",
    "a bias under the cap, scaled": "b = Add(s, bias) c = Tanh(b) a = Mul(c, four)",
    "taken from a bias and scaled": "b = Sub(bias, s) a = Mul(b, half)",
    "flattened": "b = Reshape(s, flat) c = Reshape(bias, any) d = Sub(b, c) e = Shape(s) a = Reshape(d, e)",
    "a second product": "t = MatMul(vh, kt) b = Add(s, t) a = Mul(b, half)",
}
UNFUSED = ("replaced twice", "replaced and then scaled", "a bias under the cap, scaled", "taken from a bias and scaled")


@pytest.mark.parametrize("spelling", SEVERAL_TERMS)
def test_scores_may_have_several_terms(spelling):
    inputs = feeds(FLOAT32, -3, batch=4) | {"bias": draw(2, 7, 7), "keep": draw(4, 1, 7, 7) > -0.5}
    inputs["shift"] = draw(2, 1, 7, 7, seed=1)
    start = f"{HEADS} {SCORES['scaled scores']} {SEVERAL_TERMS[spelling]}"
    given = {**constants(FLOAT32), "windows": [-1, 2, 2, 7, 7], "flat": [-1, 98]}
    y, steps = explained(f"{start} p = Softmax(a) {MERGE}", inputs, **given)
    scores, _ = explained(f"{start} y = Identity(a)", inputs, **given)

    assert any("flash attention" in step for step in steps) == (spelling not in UNFUSED)
    powers, v = np.exp(scores), inputs["v"].reshape(4, 7, 2, 16).swapaxes(1, 2)
    assert_allclose(y, (powers / powers.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(y.shape), atol=2e-5)


def test_a_softmax_over_other_rows_than_the_scores_is_left_alone():
    inputs = feeds(FLOAT32, 0, length=6)
    weights = "r = Reshape(s, halves) w = Softmax(r) e = Shape(s) p = Reshape(w, e)"
    body = f"{HEADS} {SCORES['scaled scores']} {weights} {MERGE}"
    y, _ = explained(body, inputs, halves=[-1, 2, 12, 3], **constants(FLOAT32))
    q, k, v = (inputs[x].reshape(3, 6, 2, 16).swapaxes(1, 2) for x in "qkv")
    powers = np.exp(q @ k.swapaxes(2, 3) / 4).reshape(-1, 3)
    shares = (powers / powers.sum(-1, keepdims=True)).reshape(3, 2, 6, 6)
    assert_allclose(y, (shares @ v).swapaxes(1, 2).reshape(y.shape), atol=2e-5)


def test_a_narrow_mask_that_is_scaled_in_float32_stays_finite():
    body = """k = Transpose<perm=[0, 1, 3, 2]>(q) s = MatMul(q, k) a = Add(s, m) w = Cast<to=1>(a) t = Mul(w, c)
              p = Softmax(t) n = Cast<to=10>(p) y = MatMul(n, q)"""
    inputs = {"q": draw(1, 2, 16, 16, dtype="f2") / 4, "m": np.full((16, 16), -65504, "f2")}
    y, steps = explained(body, inputs, c=np.float32(2))
    assert np.isfinite(y).all() and any("attention" in step for step in steps)


OTHER_ORDERS = {
    "einsum": """s = Einsum<equation="aecd,abcd->acbe">(kr, qr) t = Div(s, four) a = Add(t, mask) p = Softmax(a)
        o = Einsum<equation="acbe,aecd->abcd">(p, vr) y = Reshape(o, merge)""",
    "axes of size 1": """q3 = Reshape(qh, rows) k3 = Reshape(kh, rows) v3 = Reshape(vh, rows)
        kt = Transpose<perm=[0, 2, 1]>(k3) s3 = MatMul(q3, kt) s5 = Reshape(s3, scores) s = Squeeze(s5, any)
        t = Div(s, four) a = Add(t, mask) p = Softmax(a) p5 = Unsqueeze(p, any) p3 = Reshape(p5, shares)
        o3 = MatMul(p3, v3) o = Reshape(o3, heads) ot = Transpose<perm=[0, 2, 1, 3]>(o) y = Reshape(ot, merge)""",
}


@pytest.mark.parametrize("spelling", OTHER_ORDERS)
def test_attention_from_keras_is_one_kernel(spelling):
    inputs = feeds(FLOAT32, -8)
    shapes = {"rows": [-1, 7, 16], "scores": [-1, 2, 7, 7, 1], "shares": [-1, 7, 7], "heads": [-1, 2, 7, 16]}
    y, steps = explained(f"{HEADS} {OTHER_ORDERS[spelling]}", inputs, **shapes, **constants(FLOAT32))
    assert [step.split(":")[0] for step in steps] == ["flash attention"]
    assert_allclose(y, reference(inputs), atol=2e-5)
