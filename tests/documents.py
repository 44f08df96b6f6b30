"""Running the examples on a page of the manual, in a folder with the files that they name."""

import contextlib
import re
import shlex
from pathlib import Path

import numpy as np
import onnx

from cudaep.cli.main import main
from tests.generation.decoders import decoder
from tests.generation.test_text import TEMPLATE, byte_tokenizer, write
from tests.models import draw, model

DOCS = Path(__file__).parents[1] / "docs"


def furnish(folder):
    """Two models from `x` to `y`, an input for them, and a tiny language model."""
    for seed, name in enumerate(("model.onnx", "other.onnx")):
        text = "(float[batch, 4] x) => (float[batch, 2] y) { p = MatMul(x, w)  y = Relu(p) }"
        onnx.save(model(text, w=draw(4, 2, seed=seed)), folder / name)
    np.save(folder / "x.npy", draw(8, 4))
    (chat := folder / "chat-model").mkdir()
    (chat / "model.onnx").write_bytes(decoder("grouped"))
    config = {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": "</s>"}
    write(chat, tokenizer=byte_tokenizer(), tokenizer_config=config)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


def run_page(page, folder):
    """Its Python blocks run as one program, with `x` defined. Then its `cudaep` commands run. Gives the variables."""
    furnish(folder)
    names = {"x": draw(8, 4)}
    with contextlib.chdir(folder):
        for number, block in enumerate(blocks(page, "python"), 1):
            exec(compile(block, f"{page}, example {number}", "exec"), names)
        for line in "".join(blocks(page, "sh")).splitlines():
            if line.startswith("cudaep "):
                assert main(shlex.split(line, comments=True)[1:]) == 0, line
    return names
