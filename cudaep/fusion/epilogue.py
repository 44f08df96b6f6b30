"""Moves a bias, a residual and a convolution's Relu into the product that alone feeds them.

That is all that the libraries can take in: cuBLASLt has only the tanh form of GELU, and the graph may say erf. Our own
kernels take in the rest when they are scheduled.
"""

import dataclasses
from collections import Counter

from cudaep.fusion.rewrite import either_way, is_map, rewrite
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.values import Conv, Input, Product, Value, View
from cudaep.plan.sizes import same
from cudaep.plan.traits import Traits

# cuDNN promises to carry NaN through Relu only in an engine that is a hundred times slower. Its fast
# engines do carry it on these architectures, which the GPU tests hold; elsewhere Relu is our own kernel.
RELU_KEEPS_NAN = frozenset({90})


def _as_bias(product: Product, addend: Value) -> Value | None:
    features = 1 if isinstance(product, Conv) else product.rank - 1
    core = views.compact(addend)
    if all(same(size, product.shape[axis] if axis == features else 1) for axis, size in enumerate(core.shape)):
        return views.permute(core, [features])
    return None


def _fuse(value: Value, uses: Counter[Value], traits: Traits) -> Value | None:
    def open_to(product: Value) -> bool:
        return uses[product] == 1 and not (isinstance(product, Conv) and product.relu)

    if is_map(value, fn.RELU) and isinstance(conv := value.inputs[0], Conv) and open_to(conv):
        if traits.arch in RELU_KEEPS_NAN:
            return dataclasses.replace(conv, relu=True, origins=conv.origins + value.origins)
    elif is_map(value, fn.ADD):
        for product, addend in either_way(value):
            if not isinstance(product, Product) or not open_to(product) or product.residual is not None:
                continue
            origins = product.origins + value.origins
            if not product.biased and (bias := _as_bias(product, addend)) is not None:
                return dataclasses.replace(product, inputs=(*product.inputs, bias), biased=True, origins=origins)
            # An addend that would need a kernel of its own to reach memory is better added in that kernel.
            if isinstance(addend, Product | Input) or (uses[addend] > 1 and not isinstance(addend, View)):
                return dataclasses.replace(product, inputs=(*product.inputs, addend), origins=origins)
    return None


def fuse_epilogues(outputs: list[Value], traits: Traits) -> list[Value]:
    return rewrite(outputs, lambda value, uses: _fuse(value, uses, traits))
