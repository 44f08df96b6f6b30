"""A generator's counters."""

from dataclasses import dataclass

from cudaep.observe.metrics import Metrics, counter, gauge


@dataclass(slots=True)
class GeneratorMetrics(Metrics):
    """docs/generation.md says what each means."""

    prompt_tokens: int = counter("The tokens of all prompts")
    reused_tokens: int = counter("Tokens of prompts that the cache already held")
    generated_tokens: int = counter("Tokens generated")
    kv_bytes: int = gauge("Device memory that the KV cache has mapped")
    kv_used_bytes: int = gauge("The part of the KV cache that holds tokens")
