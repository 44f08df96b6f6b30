"""The kernels that move a call's arrays between the caller's memory and the plan's."""

from collections.abc import Sequence

from cudaep.kernels import sources
from cudaep.plan.steps import Given, Kernel, Launch, Operand

PORTS = 8  # in one launch
RESTRIDE_RANK = 8
THREADS = 256
BLOCK_BYTES = THREADS * 16


def transfer(blocks: Given, ports: Sequence[tuple[Given, Given, Given]], label: str, signal: Operand = 0) -> Launch:
    """Each port is a target, a source and a count of bytes. It takes `blocks_for` of those bytes."""
    arguments: list[Operand] = [given for port in ports for given in port]
    arguments += [0] * (3 * PORTS - len(arguments))
    kernel = Kernel("transfer", sources.read("transfer.cu"))
    return Launch(kernel, blocks, THREADS, (*arguments, signal), movable=True, label=label)


def blocks_for(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES)


def restride(itemsize: int) -> Launch:
    """Its operands are given as blocks, target, source and count, then each axis's size and two strides."""
    blocks, *arguments = (Given(str(index)) for index in range(4 + 3 * RESTRIDE_RANK))
    kernel = Kernel("restride", f"#define ELEMENT u{8 * itemsize}\n{sources.read('restride.cu')}")
    return Launch(kernel, blocks, THREADS, tuple(arguments), overlaps=False, label="copy a strided array")
