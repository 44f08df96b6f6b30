"""Running the examples on a page of the manual, in a folder with tiny models under the names that they use."""

import contextlib
import importlib
import re
import shlex
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

from cudaep.cli.main import main
from tests.generation import decoders, translators
from tests.generation.test_text import TEMPLATE, byte_tokenizer, write
from tests.models import draw, model

DOCS = Path(__file__).parents[1] / "docs"
_LANGUAGE_MODELS = "chat-model", "llama", "llama-8b-bf16", "SmolLM2-135M-Instruct"


def _with_usual_names(graph):
    names = {
        f"{ours}_{part[0]}{layer}": f"{usual}.{layer}.{part}"
        for ours, usual in (("old", "past_key_values"), ("new", "present"))
        for part in ("key", "value")
        for layer in range(decoders.LAYERS)
    }
    for value in *graph.graph.input, *graph.graph.output:
        value.name = names.get(value.name, value.name)
    for links in (each for node in graph.graph.node for each in (node.input, node.output)):
        links[:] = [names.get(name, name) for name in links]
    return graph


def _furnish(folder):
    for seed, name in enumerate(("model.onnx", "other.onnx", "bert.onnx")):
        text = "(float[batch, 4] x) => (float[batch, 2] y) { p = MatMul(x, w)  y = Relu(p) }"
        onnx.save(model(text, w=draw(4, 2, seed=seed)), folder / name)
    np.save(folder / "x.npy", draw(8, 4))
    onnx.save(_with_usual_names(onnx.load_from_string(decoders.decoder("grouped"))), folder / "decoder.onnx")
    with mock.patch.object(decoders, "VOCABULARY", 5000):  # the examples have real models' token ids
        wordy = decoders.decoder.__wrapped__("grouped")
    for name in _LANGUAGE_MODELS:
        (folder / name).mkdir()
        (folder / name / "model.onnx").write_bytes(wordy if name.startswith("Smol") else decoders.decoder("grouped"))
    # Half of all tokens end a reply, since the emulator is slow.
    for name, vocabulary in ("llama", decoders.VOCABULARY), ("SmolLM2-135M-Instruct", 5000):
        write(folder / name, generation_config={"eos_token_id": list(range(0, vocabulary, 2))})
    stops = list(range(0, translators.VOCABULARY, 2))
    translators.export(folder / "t5-small", eos_token_id=stops)
    translators.export(folder / "whisper-tiny", features=True, eos_token_id=stops)
    config = {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": "</s>"}
    for name in *_LANGUAGE_MODELS, "t5-small", "whisper-tiny":
        write(folder / name, tokenizer=byte_tokenizer(), tokenizer_config=config)


def _taken_for_granted():
    return {name: importlib.import_module(name) for name in ("cudaep", "os", "threading")} | {
        "x": draw(8, 4),
        "heads": 1,
        "head_size": 16,
        "features": draw(9, translators.FEATURES),
        "six_folders": _LANGUAGE_MODELS[:2],
        "name": "llama",
        "prompt": [1, 2, 3],
    }


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


def run_page(page, folder):
    """Its Python blocks run as one program, and then its `cudaep` commands. Gives the program's variables."""
    _furnish(folder)
    names = _taken_for_granted()
    with contextlib.chdir(folder):
        for number, block in enumerate(blocks(page, "python"), 1):
            code = compile(block, f"{page}, example {number}", "exec")
            if "torch." not in block:  # those need a GPU
                exec(code, names)
        for line in "".join(blocks(page, "sh")).splitlines():
            if line.startswith("cudaep "):
                assert main(shlex.split(line, comments=True)[1:]) == 0, line
    return names
