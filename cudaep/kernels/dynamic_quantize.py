"""Launches of dynamic_quantize.cu."""

from cudaep.ir.calls import Site
from cudaep.kernels import sources
from cudaep.plan.sizes import ceil_div, minimum
from cudaep.plan.steps import Address, Kernel, Launch, Scratch

THREADS, UNROLL, VECTOR = 256, 2, 4
RESIDENT_BLOCKS = 4


def _kernel(name: str, number: int) -> Kernel:
    return Kernel(
        name, sources.configured("dynamic_quantize.cu", PASS=number, THREADS=THREADS, UNROLL=UNROLL, VECTOR=VECTOR)
    )


def dynamic_quantize(site: Site) -> list[Launch]:
    """From float32 numbers to their codes, scale and zero point."""
    (x,), count = site.inputs, site.call.inputs[0].size
    most = RESIDENT_BLOCKS * site.traits.multiprocessors
    blocks, partials = minimum(ceil_div(count, THREADS * UNROLL * VECTOR), most), Address(Scratch(8 * most))
    second = x, count, partials, blocks, *site.results
    return [
        Launch(_kernel("find_range", 0), blocks, THREADS, (x, count, partials), label="find the range"),
        Launch(_kernel("quantize_to_range", 1), blocks, THREADS, second, label="quantize to that range"),
    ]
