"""Downloads or exports models, as their users do:  python exports.py FOLDER NAME...

Without arguments it lists the names. It imports nothing else of this project, since the exporters need environments of
their own. scripts/export-models makes those.
"""

import contextlib
import os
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


def _trace(
    model: Any, inputs: dict[str, Any], free: dict[str, dict[int, str]], folder: Path, dynamo: bool = False
) -> None:
    """By one of PyTorch's two exporters."""
    import torch

    torch.onnx.export(
        model.eval().requires_grad_(False),
        tuple(inputs.values()),
        folder / "model.onnx",
        input_names=list(inputs),
        output_names=["output"],
        dynamo=dynamo,
        verbose=False,
        **(
            {"dynamic_shapes": [free[name] for name in inputs], "opset_version": 20}
            if dynamo
            else {"dynamic_axes": free, "opset_version": 17}
        ),
    )


def perturbed(model: Any) -> Any:
    """Biases of zero and scales of one would be optimised away."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.02 * parameter.data.clone().normal_()
    return model


def _with_statistics(model: Any, pixels: int) -> Any:
    """Batch norms get the statistics of one batch, so that the signal survives."""
    import torch

    for module in perturbed(model).modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, 3, pixels, pixels))
    return model


def _mobilenet(architecture: str, folder: Path) -> None:
    import timm
    import torch

    torch.manual_seed(0)
    model = _with_statistics(timm.create_model(architecture), 224)
    free = {"pixel_values": {0: "batch", 2: "height", 3: "width"}, "output": {0: "batch"}}
    _trace(model, {"pixel_values": torch.randn(2, 3, 64, 64)}, free, folder)


def _timm(architecture: str, precision: str, dynamo: bool, folder: Path, **settings: Any) -> None:
    import timm
    import torch

    torch.manual_seed(0)
    dtype = getattr(torch, precision)
    model = perturbed(timm.create_model(architecture, num_classes=1000, **settings)).to(dtype)
    free = {"pixel_values": {0: "batch"}, "output": {0: "batch"}}
    _trace(model, {"pixel_values": torch.randn(2, 3, 224, 224, dtype=dtype)}, free, folder, dynamo)


def _text(architecture: str, precision: str, dynamo: bool, folder: Path, **settings: Any) -> None:
    import torch
    import transformers

    class HiddenStates(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(architecture, **settings))

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self.model(input_ids, attention_mask)[0]

    torch.manual_seed(0)
    inputs = {"input_ids": torch.randint(1000, 20_000, (2, 16)), "attention_mask": torch.ones(2, 16).long()}
    free = {name: {0: "batch", 1: "sequence"} for name in (*inputs, "output")}
    _trace(perturbed(HiddenStates()).to(getattr(torch, precision)), inputs, free, folder, dynamo)


def _yolo(architecture: str, folder: Path) -> None:
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder.parent)}
    import torch
    from ultralytics import YOLO

    torch.manual_seed(0)
    detector = YOLO(f"{architecture}.yaml")
    _with_statistics(detector.model, 640)
    with contextlib.chdir(folder):
        Path(detector.export(format="onnx", imgsz=640, dynamic=True)).rename("model.onnx")


def _keras(architecture: str, folder: Path) -> None:
    import keras
    import numpy as np
    import tensorflow as tf
    import tf2onnx

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, architecture)(
        weights=None, classifier_activation=None, include_preprocessing=False
    )
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(np.random.standard_normal((4, *model.input_shape[1:])), training=True)  # as in `_with_statistics`
    signature = [tf.TensorSpec(model.input_shape, name="pixel_values")]
    tf2onnx.convert.from_function(tf.function(model), signature, opset=17, output_path=str(folder / "model.onnx"))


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
    _trace(perturbed(model).to(dtype), inputs, free, folder)


DEBERTA_V3_SMALL = {
    "vocab_size": 128100, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 6,
    "num_attention_heads": 12, "relative_attention": True, "position_buckets": 256, "norm_rel_ebd": "layer_norm",
    "share_att_key": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False,
}  # fmt: skip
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
    "clip-text": partial(
        _text, "clip_text_model", "float16", True, hidden_size=768, intermediate_size=3072, num_attention_heads=12
    ),
    "deberta-v3": partial(_text, "deberta-v2", "float32", False, **DEBERTA_V3_SMALL),
    "vit-huge": partial(_timm, "vit_huge_patch14_224", "float16", True, depth=8),
    "swin-tiny": partial(_timm, "swin_tiny_patch4_window7_224", "float16", True),
    "convnext-tiny": partial(_timm, "convnext_tiny", "float32", False, ls_init_value=0.5),
    "yolo11s": partial(_yolo, "yolo11s"),
    "efficientnet-v2": partial(_keras, "EfficientNetV2B0"),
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
    if len(sys.argv) == 1:
        print(*EXPORTS)
    for wanted in sys.argv[2:]:
        provide(wanted, Path(sys.argv[1]).absolute())
