import numpy as np
import onnx
import pytest

import cudaep
from cudaep.ops import registry
from tests.models import draw, model

TEXT = "(float[N, 3] x) => (y) { a = Neg(x) b = Atan(a) c = Atan(w) y = Add(b, c) }"


@pytest.fixture
def without_atan(monkeypatch):
    monkeypatch.delitem(registry.OPERATORS, ("", "Atan"))
    return model(TEXT, w=draw(3))


def test_a_refusal_advises_the_fallback(without_atan):
    with pytest.raises(cudaep.UnsupportedError, match="host_fallback=True"):
        cudaep.Session(without_atan)


def test_only_the_refused_nodes_run_on_the_host(without_atan):
    with cudaep.Session(without_atan, host_fallback=True) as session:
        for x in (draw(2, 3), draw(5, 3), draw(0, 3)):
            np.testing.assert_allclose(session.run({"x": x})["y"], np.arctan(-x) + np.arctan(draw(3)), atol=1e-6)
        assert (session.metrics().seams, session.metrics().host_nodes) == (3, 6)
        assert "Seam at node 'b' (Atan): it runs on onnx.reference, since cudaep has no such" in session.explain()


def test_required_capture_refuses_a_fallback(without_atan):
    with pytest.raises(cudaep.CaptureError, match="Atan"):
        cudaep.Session(without_atan, host_fallback=True, capture="required")


def test_what_the_reference_lacks_too_is_refused_at_load():
    with pytest.raises(cudaep.UnsupportedError, match="Frobnicate"):
        cudaep.Session(model("(float[2] x) => (y) { y = Frobnicate(x) }"), host_fallback=True)


def test_strings_pass_between_nodes_on_the_host():
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 2]>
        test (string[N] words) => (y, twice) {
            twice = StringConcat(words, words)
            codes = ai.onnx.ml.LabelEncoder<keys_strings=["aa", "bb"], values_int64s=[1, 2]>(twice)
            y = Neg(codes)
        }
    """)
    got = cudaep.run(proto, {"words": np.array(["b", "a", "c"], object)}, host_fallback=True)
    assert (got["y"].tolist(), got["twice"].tolist()) == ([-2, -1, 1], ["bb", "aa", "cc"])
    with pytest.raises(cudaep.UnsupportedError, match=r"'words'.*host_fallback=True"):
        cudaep.Session(proto)
