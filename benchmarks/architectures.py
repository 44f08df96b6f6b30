"""The models in PyTorch with seeded weights, and their export to ONNX."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import tokenizers
import torch
import transformers as hf

from benchmarks.exports import perturbed

DECODER_FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_PHI3 = partial(hf.Phi3Config, sliding_window=2047, max_position_embeddings=4096, pad_token_id=0)
DECODER_SIZES = {
    "qwen2-05b": (partial(hf.Qwen2Config, max_position_embeddings=8192), 151936, 896, 4864, 24, 14, 2),
    "llama-1b": (partial(hf.LlamaConfig, max_position_embeddings=8192), 128256, 2048, 8192, 16, 32, 8),
    "llama-8b": (partial(hf.LlamaConfig, max_position_embeddings=8192), 128256, 4096, 14336, 32, 32, 8),
    "phi2": (partial(hf.PhiConfig, partial_rotary_factor=0.4), 51200, 2560, 10240, 32, 32, 32),
    "phi3-mini": (_PHI3, 32064, 3072, 8192, 32, 32, 32),
    # Untied, since ONNX Runtime would transpose the shared table on every call.
    "gemma2-2b": (partial(hf.Gemma2Config, tie_word_embeddings=False), 256000, 2304, 9216, 26, 8, 4),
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
    return perturbed(model).to({"fp16": torch.float16, "fp32": torch.float32}[precision]).eval()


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


def decoder_config(architecture: str) -> hf.PretrainedConfig:
    configure, *sizes = DECODER_SIZES[architecture]
    return configure(**dict(zip(DECODER_FIELDS.split(), sizes, strict=True)), eos_token_id=0)


def export_decoder(name: str, path: Path) -> None:
    """Through the onnxruntime-genai builder, from bf16 weights as published decoders have."""
    torch.manual_seed(0)
    architecture, _, precision = name.rpartition("-")
    config = decoder_config(architecture)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        perturbed(hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)).save_pretrained(folder)
        tokenizers.Tokenizer(tokenizers.models.BPE()).save(f"{folder}/tokenizer.json")  # the builder insists on one
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cuda", "-p", precision]
        places = ["-i", folder, "-c", folder, "-o", str(path.parent)]
        subprocess.run([*builder, *places, "--extra_options", "hf_token=false"], check=True)
