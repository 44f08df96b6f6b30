"""What a model may ask of the host. Each limit lies far above real models, and docs/reliability.md states it."""

from cudaep.errors import ModelError

MOST_NODES = 1_000_000
DEEPEST = 64  # of subgraphs and function calls together
MOST_SPARSE_BYTES = 2 << 30
MOST_FOLDED_BYTES = 256 << 20


def require_few_nodes(count: int) -> None:
    if count > MOST_NODES:
        raise ModelError(f"with its subgraphs and its functions inlined, the model has over {MOST_NODES:,} nodes.")


def require_shallow(depth: int) -> None:
    if depth > DEEPEST:
        raise ModelError(f"the model's subgraphs and function calls nest over {DEEPEST} deep.")
