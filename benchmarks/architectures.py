"""The models in PyTorch with seeded weights, and their export to ONNX."""

import subprocess
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers as hf

DECODER_FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
DECODER_SIZES = {
    "qwen2-05b": (hf.Qwen2Config, 151936, 896, 4864, 24, 14, 2),
    "llama-1b": (hf.LlamaConfig, 128256, 2048, 8192, 16, 32, 8),
    "llama-8b": (hf.LlamaConfig, 128256, 4096, 14336, 32, 32, 8),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.model(*inputs)[0]
        return output


def build(name: str) -> torch.nn.Module:
    """A model such as "vit-base-fp16". Its answers are meaningless, and cost what real ones do."""
    torch.manual_seed(0)
    architecture, _, precision = name.rpartition("-")
    model: torch.nn.Module = {
        "bert-base": lambda: hf.BertModel(hf.BertConfig(), add_pooling_layer=False),
        "resnet50": lambda: hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)),
        "vit-base": lambda: hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)),
    }[architecture]()
    model.requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases of zero and scales of one would be optimised away
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model.to({"fp16": torch.float16, "fp32": torch.float32}[precision]).eval()


def export(name: str, path: Path) -> None:
    model = build(name)
    if name.startswith("bert"):
        inputs = {"input_ids": torch.randint(1000, 20_000, (2, 16)), "attention_mask": torch.ones(2, 16).long()}
        free = {0: "batch", 1: "sequence"}
    else:
        inputs = {"pixel_values": torch.randn(2, 3, 224, 224, dtype=next(model.parameters()).dtype)}
        free = {0: "batch"}
    torch.onnx.export(
        FirstOutput(model).eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["output"],
        dynamic_shapes=((free,) * len(inputs),),
        opset_version=20,
        external_data=True,
        verbose=False,
    )


def export_decoder(name: str, path: Path) -> None:
    """Through the onnxruntime-genai builder, from bf16 weights as published decoders have."""
    torch.manual_seed(0)
    architecture, _, precision = name.rpartition("-")
    configure, *sizes = DECODER_SIZES[architecture]
    config = configure(**dict(zip(DECODER_FIELDS.split(), sizes, strict=True)), max_position_embeddings=8192)
    config.eos_token_id = 0
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizers.Tokenizer(tokenizers.models.BPE()).save(f"{folder}/tokenizer.json")  # the builder insists on one
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cuda", "-p", precision]
        places = ["-i", folder, "-c", folder, "-o", str(path.parent)]
        subprocess.run([*builder, *places, "--extra_options", "hf_token=false"], check=True)
