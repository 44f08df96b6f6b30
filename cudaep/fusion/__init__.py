"""Rewrites of core values, one a file. They match what is computed, whichever nodes spelled it."""

from cudaep.fusion.attention import fuse_attention
from cudaep.fusion.constant_products import Computed, compute_constant_products
from cudaep.fusion.dequantized import keep_codes, work_on_codes
from cudaep.fusion.epilogue import fuse_epilogues
from cudaep.fusion.merge import merge_products
from cudaep.fusion.merge_integer import merge_integer_products
from cudaep.fusion.odd_depth import pad_odd_depths
from cudaep.fusion.plain_attention import expand_attention
from cudaep.fusion.repeats import share_repeats
from cudaep.fusion.requantize import requantize_in_reductions
from cudaep.fusion.softmax import expand_softmax
from cudaep.fusion.split import split_reductions
from cudaep.ir.values import Value
from cudaep.plan.traits import Traits


def fuse(outputs: list[Value], traits: Traits, computed: Computed) -> list[Value]:
    outputs = expand_attention(fuse_attention(share_repeats(work_on_codes(outputs)), traits), traits)
    outputs = keep_codes(requantize_in_reductions(merge_integer_products(outputs)))
    outputs = fuse_epilogues(split_reductions(expand_softmax(outputs)), traits)
    return pad_odd_depths(merge_products(compute_constant_products(outputs, computed)))
