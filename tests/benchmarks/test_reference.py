import numpy as np
import onnx

from benchmarks import feeds
from benchmarks.engines import reference
from benchmarks.rows import Row

TEXT_MODEL = """
<ir_version: 10, opset_import: ["": 20]>
text (int64[b, s] input_ids, int64[b, s] attention_mask) => (float16[b, s] y) {
    ids = Cast<to = 10>(input_ids)
    square = Mul(ids, ids)
    y = Mul(square, scale)
}
"""


def test_reference_is_float32_on_the_ends_of_plain_and_padded_batches(tmp_path):
    model = onnx.parser.parse_model(TEXT_MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(3, np.float16), "scale"))
    onnx.save(model, path := tmp_path / "model.onnx")
    row = Row("forward", "bert-base-fp16", (7, 16))

    answers = reference.ways(row, path)["reference"]()().outputs

    plain, padded = feeds.checked_feeds(row, path)
    assert padded["attention_mask"][:, 0].all() and not padded["attention_mask"][:, -1].any()
    for answer, feed in zip(answers, (plain, padded), strict=True):
        np.testing.assert_allclose(answer, 3.0 * feed["input_ids"][[0, 1, 5, 6]] ** 2, rtol=1e-6)  # far past fp16
