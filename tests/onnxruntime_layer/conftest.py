import onnx
import pytest

import cudaep.onnxruntime as ort
from tests.clients import client
from tests.models import draw, model


@pytest.fixture
def real():
    return client("onnxruntime")


@pytest.fixture
def path(tmp_path):
    proto = model(
        "(float[batch, 4] x, int64[batch] rows) => (float[batch, 4] y, float[batch, 4] picked) "
        "{ y = Mul(x, w)  picked = Gather(table, rows) }",
        w=draw(4),
        table=draw(3, 4),
    )
    proto.producer_name, proto.doc_string = "maker", "what it is"
    onnx.helper.set_model_props(proto, {"character": "a\nb"})
    onnx.save(proto, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def installed():
    ort.install()
    yield
    ort.uninstall()
