"""Find or build the ONNX files."""

import shutil
import tempfile
from pathlib import Path

import onnx

from benchmarks.rows import DECODERS

BUILT = Path(__file__).with_name("models")
ONE_NODE = """
<ir_version: 10, opset_import: ["": 20]>
relu (float[batch, 256] x) => (float[batch, 256] y) { y = Relu(x) }
"""


def _build(name: str, path: Path) -> None:
    # Each source's libraries are needed only by those who have no ready model.
    if name == "relu-fp32":
        onnx.save(onnx.parser.parse_model(ONE_NODE), path)
    elif name == "minilm-fp32":
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    else:
        from benchmarks.architectures import export, export_decoder

        (export_decoder if name in DECODERS else export)(name, path)


def provide(name: str, ready: Path | None) -> Path:
    """The model's path: in the folder of ready ones if there is one, else built on first use."""
    if ready and name != "relu-fp32":
        return ready / name / "model.onnx"
    path = BUILT / name / "model.onnx"
    if not path.exists():
        print(f"building {path}", flush=True)
        BUILT.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILT) as folder:  # an interrupted build leaves no half of a model
            _build(name, Path(folder, path.name))
            shutil.copytree(folder, path.parent, copy_function=shutil.move, dirs_exist_ok=True)
    return path
