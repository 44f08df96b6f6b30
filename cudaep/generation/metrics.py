"""A generator's counters."""

from dataclasses import dataclass

from cudaep.observe.metrics import Metrics


@dataclass(slots=True)
class GeneratorMetrics(Metrics):
    """docs/generation.md says what each means."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    kv_bytes: int = 0
    kv_used_bytes: int = 0
