"""Downloads or exports models, as their users do:  python exports.py FOLDER [NAME...]

It imports nothing else of this project, since Optimum needs an environment of its own. scripts/export-models makes one.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any


def _download(repository: str, file: str, folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), folder / "model.onnx")


def _optimum(repository: str, task: str, folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task, do_validation=False)


def _trace(model: Any, inputs: dict[str, Any], free: dict[str, dict[int, str]], folder: Path) -> None:
    import torch

    torch.onnx.export(
        model.eval().requires_grad_(False),
        tuple(inputs.values()),
        folder / "model.onnx",
        input_names=list(inputs),
        output_names=["output"],
        dynamic_axes=free,
        opset_version=17,
        dynamo=False,
    )


def _perturbed(model: Any) -> Any:
    """Biases of zero and scales of one would be optimised away."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.02 * parameter.data.clone().normal_()
    return model


def _mobilenet(architecture: str, folder: Path) -> None:
    import timm
    import torch

    torch.manual_seed(0)
    model = _perturbed(timm.create_model(architecture, bn_momentum=1.0))
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))  # gives the norms their statistics, so that the signal survives
    free = {"pixel_values": {0: "batch", 2: "height", 3: "width"}, "output": {0: "batch"}}
    _trace(model, {"pixel_values": torch.randn(2, 3, 64, 64)}, free, folder)


def _unet(channels: int, precision: str, folder: Path) -> None:
    """Stable Diffusion's, with three levels and one block to a level. It has 323 million weights at 320 channels."""
    import torch
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    dtype = getattr(torch, precision)
    model = UNet2DConditionModel(
        block_out_channels=(channels, 2 * channels, 4 * channels),
        down_block_types=("CrossAttnDownBlock2D",) * 3,
        up_block_types=("CrossAttnUpBlock2D",) * 3,
        mid_block_type=None,
        layers_per_block=1,
        cross_attention_dim=768,
    )
    inputs = {
        "sample": torch.randn(2, 4, 8, 8, dtype=dtype),
        "timestep": torch.ones(1, dtype=dtype),
        "encoder_hidden_states": torch.randn(2, 7, 768, dtype=dtype),
    }
    image = {0: "batch", 2: "height", 3: "width"}
    free = {"sample": image, "output": image, "encoder_hidden_states": {0: "batch", 1: "tokens"}}
    _trace(_perturbed(model).to(dtype), inputs, free, folder)


EXPORTS: dict[str, Callable[[Path], None]] = {
    "minilm-int8": partial(_download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": partial(_download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "whisper-tiny": partial(_optimum, "openai/whisper-tiny", "automatic-speech-recognition-with-past"),
    "t5-small": partial(_optimum, "google-t5/t5-small", "text2text-generation-with-past"),
    "dinov2-small": partial(_optimum, "facebook/dinov2-small", "feature-extraction"),
    "detr-resnet50": partial(_optimum, "facebook/detr-resnet-50", "object-detection"),
    "wav2vec2-base": partial(_optimum, "facebook/wav2vec2-base-960h", "automatic-speech-recognition"),
    "mobilenet-v2": partial(_mobilenet, "mobilenetv2_100"),
    "mobilenet-v3": partial(_mobilenet, "mobilenetv3_large_100"),
    "unet-narrow": partial(_unet, 32, "float32"),
    "unet-fp16": partial(_unet, 320, "float16"),
    "gpt2": partial(_optimum, "openai-community/gpt2", "text-generation-with-past"),
}


def provide(name: str, folder: Path) -> None:
    """Makes `folder/name`, unless it is there. An interrupted export leaves no half of a model."""
    if not (folder / name).exists():
        print(f"making {folder / name}", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (draft := Path(scratch, name)).mkdir()
            EXPORTS[name](draft)
            draft.rename(folder / name)


if __name__ == "__main__":
    for wanted in sys.argv[2:] or EXPORTS:
        provide(wanted, Path(sys.argv[1]))
