import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime

import cudaep
from tests.hub import fetch

QUICKSTART = Path(__file__).parents[1] / "examples" / "quickstart.py"


def test_minilm_agrees_with_onnx_runtime_on_padded_batches():
    path = fetch("onnx/model.onnx")
    reference = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    generator = np.random.default_rng(0)
    with cudaep.Session(path) as session:
        for lengths in ([9, 4, 1], [2, 9, 7], [3, 21], [5]):
            mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
            ids = generator.integers(1000, 30000, mask.shape) * mask
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
            [expected], [found] = reference.run(None, inputs), session.run(inputs).values()
            assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)
        metrics = session.metrics()
    assert (metrics.replays, metrics.fallbacks) == (1, 0)


def test_the_quickstart_ranks_sentences(device):
    for name in ("onnx/model.onnx", "tokenizer.json"):
        fetch(name)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "CUDAEP_DEVICE": ""}
    if device == "emulator":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    printed = subprocess.check_output([sys.executable, QUICKSTART], env=environment, text=True)
    assert ("Using the emulator" in printed) == (device == "emulator")
    assert "A GPU speeds up" in re.findall(r"^ +-?\d\.\d{3} .*", printed, re.MULTILINE)[0]
    assert "the same, bit for bit" in printed and re.search(r"streamed_bytes +[1-9]", printed)
    assert re.search(r"replays +1\n", printed)
