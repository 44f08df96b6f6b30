"""The peer: one token of the 8B model under Accelerate's offloading, with drawn weights."""

import torch
import transformers as hf
from accelerate import dispatch_model, infer_auto_device_map

from benchmarks.architectures import decoder_config
from benchmarks.paging.curve import median_ms


@torch.no_grad()
def token_ms(limit: int, context: int) -> float:
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(decoder_config("llama-8b"), dtype=torch.bfloat16).eval()
    places = infer_auto_device_map(model, {0: limit, "cpu": "100GiB"}, list(model._no_split_modules))
    for name in (name for name, place in places.items() if place == "cpu"):
        model.get_submodule(name).cpu()
    torch.cuda.empty_cache()
    model = dispatch_model(model, places)
    cache = model(torch.randint(1000, 20_000, (1, context - 1), device="cuda")).past_key_values
    token = torch.tensor([[1000]], device="cuda")
    return median_ms(lambda: model(token, past_key_values=cache).logits.cpu())[0]
