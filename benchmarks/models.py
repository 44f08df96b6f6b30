"""The models, what ONNX Runtime can do to speed each up, and where their files come from."""

import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnx

BUILT = Path(__file__).with_name("models")
EXPORT = Path(__file__).parents[1] / "scripts" / "export-models"
ONE_NODE = """
<ir_version: 10, opset_import: ["": 20]>
relu (float[batch, 256] x) => (float[batch, 256] y) { y = Relu(x) }
"""


@dataclass(frozen=True)
class Model:
    """Its name ends with its precision."""

    export: str | None = None  # its name in exports.py, if it is made there
    file: str = "model.onnx"
    fixed: Mapping[str, int] = field(default_factory=dict)  # a row's shape gives the other free dimensions, in order
    optimizer: str | None = None  # its type in ONNX Runtime's offline optimizer
    infers_shapes: bool = True  # whether that optimizer does so, which for some fails, takes minutes or adds nothing
    convolves: bool = False
    sized_by_data: bool = False  # so no output can be allocated ahead of the call
    quantized: tuple[str, str] | None = None  # the float model, and a recipe of quantize.py
    error_limit: float | None = None  # where the usual ones do not apply


def _step(export: str, optimizer: str) -> Model:
    return Model(export, "decoder_with_past_model.onnx", {"decoder_sequence_length": 1}, optimizer)


DECODERS = ("qwen2-05b-int4", "llama-1b-fp16", "llama-8b-int4", "llama-8b-bf16")
WIDE_DECODERS = ("phi2-fp16", "phi3-mini-int4", "gemma2-2b-bf16")
_RGB = {"num_channels": 3}
MODELS = {
    **dict.fromkeys((*DECODERS, *WIDE_DECODERS, "relu-fp32", "bert-base-fp16", "bert-base-fp32"), Model()),
    "resnet50-fp16": Model(convolves=True),
    "vit-base-fp16": Model(optimizer="vit"),
    "minilm-fp32": Model(optimizer="bert"),
    "clip-text-fp16": Model("clip-text", optimizer="clip"),
    "deberta-v3-fp32": Model("deberta-v3", optimizer="bert", infers_shapes=False),
    "vit-huge-fp16": Model("vit-huge", optimizer="vit", infers_shapes=False),
    "swin-tiny-fp16": Model("swin-tiny", optimizer="swin"),
    "convnext-tiny-fp32": Model("convnext-tiny", optimizer="vit", convolves=True),
    "efficientnet-v2-fp32": Model("efficientnet-v2", convolves=True),
    "yolo11s-fp32": Model("yolo11s", convolves=True),
    # The last bit of one activation can move its code by one, and so all the codes behind it.
    "minilm-int8": Model("minilm-int8", error_limit=0.2),
    "whisper-tiny-encoder-fp32": Model("whisper-tiny", "encoder_model.onnx", optimizer="bart", convolves=True),
    "whisper-tiny-step-fp32": _step("whisper-tiny", "bart"),
    "t5-small-encoder-fp32": Model("t5-small", "encoder_model.onnx", optimizer="t5"),
    "t5-small-step-fp32": _step("t5-small", "t5"),
    "detr-resnet50-fp32": Model("detr-resnet50", fixed=_RGB, convolves=True),
    "wav2vec2-base-fp32": Model("wav2vec2-base", optimizer="bert", convolves=True),
    "dinov2-small-fp32": Model("dinov2-small", fixed=_RGB, optimizer="vit"),
    "piper-fp32": Model("piper", convolves=True, sized_by_data=True),
    "mobilenet-v2-fp32": Model("mobilenet-v2", convolves=True),
    "mobilenet-v3-fp32": Model("mobilenet-v3", convolves=True),
    "unet-fp16": Model("unet-fp16", fixed={"tokens": 77}, optimizer="unet", infers_shapes=False, convolves=True),
    "minilm-dynamic-int8": Model(quantized=("minilm-fp32", "dynamic")),
    "bert-dynamic-int8": Model(quantized=("bert-base-fp32", "dynamic")),
    "resnet50-qdq-int8": Model(quantized=("resnet50-fp16", "qdq")),
    "resnet50-qoperator-int8": Model(quantized=("resnet50-fp16", "qoperator")),
}


def _build(name: str, path: Path, folder: Path) -> None:
    # Each source's libraries are needed only by those who have no ready model.
    if name == "relu-fp32":
        onnx.save(onnx.parser.parse_model(ONE_NODE), path)
    elif name == "minilm-fp32":
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    elif quantized := MODELS[name].quantized:
        from benchmarks.quantize import quantize

        quantize(provide(quantized[0], folder), path, quantized[1])
    else:
        from benchmarks.architectures import export, export_decoder

        (export_decoder if name in DECODERS + WIDE_DECODERS else export)(name, path)


def provide(name: str, folder: Path | None) -> Path:
    """The model's path in the folder, where it is made if it is not there."""
    model, folder = MODELS[name], (folder or BUILT).absolute()
    path = folder / (model.export or name) / model.file
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    if model.export:
        subprocess.run([EXPORT, folder, model.export], check=True)
    else:
        print(f"making {path}", flush=True)
        with tempfile.TemporaryDirectory(dir=folder) as draft:  # an interrupted build leaves no half of a model
            _build(name, Path(draft, path.name), folder)
            shutil.copytree(draft, path.parent, copy_function=shutil.move, dirs_exist_ok=True)
    return path
