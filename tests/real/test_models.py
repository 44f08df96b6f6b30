"""Published models of many kinds give what ONNX Runtime's CPU provider does. scripts/export-models makes them."""

import numpy as np
import onnxruntime as ort
import pytest

import cudaep
from benchmarks.feeds import random_feed
from benchmarks.models import MODELS
from benchmarks.results import relative_error
from benchmarks.rows import Row

pytestmark = pytest.mark.real

LIMIT = 1e-4
# Piper magnifies rounding. From a float64 run, ONNX Runtime is up to 1e-4 away by itself, and cudaep 4e-5.
LIMITS = {"piper-fp32": 2e-4}
# Small, since the emulator is slow. DINOv2's and Whisper's exports take one size only.
SHAPES = {
    "minilm-int8": [(2, 9), (1, 5)],
    "whisper-tiny-encoder-fp32": [(1,)],
    "whisper-tiny-step-fp32": [(1, 3, 20), (2, 4, 9)],
    "t5-small-encoder-fp32": [(2, 4), (1, 7)],
    "t5-small-step-fp32": [(1, 7, 3), (2, 5, 4)],
    "detr-resnet50-fp32": [(1, 64, 96)],
    "wav2vec2-base-fp32": [(1, 2000)],
    "dinov2-small-fp32": [(1, 224, 224)],
    "piper-fp32": [(1, 5), (1, 7)],
    "mobilenet-v2-fp32": [(2, 64, 64), (1, 97, 50)],
    "mobilenet-v3-fp32": [(2, 64, 64), (1, 97, 50)],
    "unet-fp16": [(2, 8, 8), (1, 4, 12)],
    "deberta-v3-fp32": [(2, 5), (1, 9)],
    "convnext-tiny-fp32": [(1,)],
    "efficientnet-v2-fp32": [(1,)],
    "yolo11s-fp32": [(1, 64, 96)],
}


@pytest.mark.parametrize("name", SHAPES)
def test_it_agrees_with_onnx_runtime(real_models, name):
    model = MODELS[name]
    path = real_models / model.export.replace("unet-fp16", "unet-narrow") / model.file
    limit = LIMITS.get(name, model.error_limit or LIMIT)
    reference = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    with cudaep.Session(path) as session:
        for shape in SHAPES[name]:
            feed = random_feed(Row("forward", name, shape), path)
            for mask in (array for key, array in feed.items() if "mask" in key):
                mask[1:, -2:] = 0
            outputs = session.run(feed)
            errors = list(map(relative_error, outputs.values(), reference.run(list(outputs), feed)))
            assert np.max(errors) < limit, dict(zip(outputs, errors, strict=True))
        assert session.metrics().fallbacks == 0
