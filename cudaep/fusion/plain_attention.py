"""Spells out the attention, or only its rotation, that the kernels cannot take on this device."""

from cudaep.fusion.rewrite import rewrite
from cudaep.ir.attention import prepared, spelled_out
from cudaep.ir.values import Attention, Present, Value
from cudaep.kernels.attention import supports
from cudaep.plan.sizes import concrete
from cudaep.plan.traits import Traits


def expand_attention(outputs: list[Value], traits: Traits) -> list[Value]:
    caches: dict[Value, list[Value]] = {}

    def expand(value: Value, _: object) -> Value | None:
        if isinstance(value, Present) and value.inputs[0] in caches:
            return caches[value.inputs[0]][value.part]
        if not isinstance(value, Attention):
            return None
        head_size, value_size = (concrete(x.shape[3]) for x in value.inputs[1:3])
        rules = value.rules
        constants = rules.scale, rules.softcap, rules.q_epsilon, rules.k_epsilon  # which have no literal unless finite
        if not (supports(value.dtype, head_size, value_size, traits) and all(abs(each) < 3e38 for each in constants)):
            out, *present = spelled_out(value).results
            caches[out] = present
            return out
        cos = value.operand("cos")
        return prepared(value) if cos and concrete(cos.shape[1]) % 8 else None

    return rewrite(outputs, expand)
