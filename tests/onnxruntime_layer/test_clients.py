"""Published libraries, unmodified: each gives the same results on cudaep as on ONNX Runtime's CPU provider."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cudaep.onnxruntime as ort
from tests.clients import client, lacking
from tests.hub import MINILM, fetch

TEXTS = ["A GPU is fast", "Cats"]
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# Optimum needs older releases of the hub's libraries than cudaep's other tests, so it has a folder of its own.
OPTIMUM = Path(os.environ.get("CUDAEP_OPTIMUM") or Path(sys.prefix, "optimum"))


@pytest.fixture
def minilm():
    """Its folder."""
    names = "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "onnx/model.onnx"
    config, *_ = map(fetch, names)
    return Path(config).parent


def ran_on_cudaep(session):
    metrics = session.cudaep_session.metrics()
    return metrics.launches > 0 and metrics.fallbacks == metrics.host_nodes == 0


def test_fastembed(real, minilm):
    fastembed, description = client("fastembed"), client("fastembed.common.model_description")
    source = description.ModelSource(hf=MINILM)
    fastembed.TextEmbedding.add_custom_model(MINILM, description.PoolingType.MEAN, True, source, 384)

    def embedded(**settings):
        embedder = fastembed.TextEmbedding(MINILM, specific_model_path=str(minilm), **settings)
        return np.stack(list(embedder.embed(TEXTS))), embedder.model.model

    expected, _ = embedded(cuda=False)
    ort.install()
    try:
        found, session = embedded()
    finally:
        ort.uninstall()
    assert ran_on_cudaep(session)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_piper(real, installed):
    piper = client("piper")
    path, config = (fetch(VOICE[1] + ending, VOICE[0]) for ending in ("", ".json"))
    theirs, ours = (piper.PiperVoice.load(path, config, use_cuda=on_gpu) for on_gpu in (False, True))
    repeatable = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)
    [expected], [found] = (
        [chunk.audio_float_array for chunk in voice.synthesize("Hi.", repeatable)] for voice in (theirs, ours)
    )
    assert theirs.session.cudaep_session is None and ran_on_cudaep(ours.session)
    assert found.shape == expected.shape and len(found) > 4000
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


WITH_OPTIMUM = """
import json, sys
import cudaep.onnxruntime
cudaep.onnxruntime.install()
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer

folder, *texts = sys.argv[1:]
states, launches = [], []
# With a PyTorch that has no CUDA, Optimum can bind only host tensors, so it takes NumPy arrays for the CUDA provider.
for provider, binds, kind in ("CPUExecutionProvider", False, "np"), ("CPUExecutionProvider", True, "pt"), (
    "CUDAExecutionProvider", False, "np"
):
    model = ORTModelForFeatureExtraction.from_pretrained(
        folder, subfolder="onnx", file_name="model.onnx", provider=provider, use_io_binding=binds
    )
    batch = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors=kind)
    states.append(model(**batch).last_hidden_state.tolist())
    launches.append(model.session.cudaep_session and model.session.cudaep_session.metrics().launches)
print(json.dumps([states, launches]))
"""


def test_optimum(real, minilm):
    if not (OPTIMUM / "optimum").is_dir():
        lacking("Optimum is not installed")
    search = os.pathsep.join(filter(None, (str(OPTIMUM), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": search, "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", WITH_OPTIMUM, minilm, *TEXTS], env=environment)
    (expected, bound, found), launches = json.loads(printed.splitlines()[-1])
    assert launches == [None, None, 1] and bound == expected
    np.testing.assert_allclose(found, expected, atol=1e-4)
