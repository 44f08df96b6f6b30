"""How the parts of an expression, and their parameters, are spelled in C++."""

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import Array, c_name
from cudaep.ir import functions
from cudaep.kernels.expression import Apply, Expression, Load, Number
from cudaep.plan.sizes import Dim, key
from cudaep.plan.steps import Operand


def type_of(part: Expression) -> str:
    return c_name(dtypes.widened(part.dtype))


def literal(value: Array) -> str:
    wide = value.astype(dtypes.widened(value.dtype))
    bits = f"{int(wide.view(f'u{wide.itemsize}')):#x}{'ull' if wide.itemsize == 8 else 'u'}"
    return f"bit_cast<{c_name(wide.dtype)}>({bits})" if wide.dtype in dtypes.FLOATS else f"{c_name(wide.dtype)}({bits})"


def float_bits(number: float) -> int:
    """A float32 as a kernel's argument, all of which are integers."""
    return int(np.float32(number).view(np.int32))


def applied(part: Apply, operands: list[str]) -> str:
    def rounded(text: str, of: Expression) -> str:
        narrow = part.function.jumps and of.dtype in dtypes.NARROW_FLOATS
        return f"convert<f32>(convert<{c_name(of.dtype)}>({text}))" if narrow else text

    texts = [
        text if isinstance(operand, Load | Number) else rounded(text, operand)
        for text, operand in zip(operands, part.operands, strict=True)
    ]
    if part.function.wraps and part.dtype in (dtypes.INT32, dtypes.INT64):  # or NVRTC takes x + 1 > x for granted
        unsigned = c_name(dtypes.unsigned(part.dtype))
        return f"{type_of(part)}({part.function.code.format(*(f'{unsigned}({text})' for text in texts))})"
    first = rounded(texts[0], part) if part.function is functions.CAST else texts[0]
    return part.function.code.format(first, *texts[1:], T=type_of(part))


class Parameters:
    """Sizes that vary are parameters, and so are floats, so that layers share their kernels."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.entries: list[tuple[object, str, Operand]] = []  # as `name` got them
        self._names: dict[object, str] = {}
        self.declarations: list[str] = []
        self.operands: list[Operand] = []

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    def name(self, identity: object, kind: str, operand: Operand) -> str:
        if identity not in self._names:
            self._names[identity] = f"{self.prefix}{len(self._names)}"
            self.declarations.append(f"{kind} {self._names[identity]}")
            self.operands.append(operand)
            self.entries.append((identity, kind, operand))
        return self._names[identity]

    def size(self, size: Dim, kind: str = "Index") -> str:
        return f"{kind}({size if isinstance(size, int) else self.name(key(size), 'i64', size)})"

    def number(self, part: Number) -> str:
        if part.dtype not in dtypes.FLOATS:
            return literal(part.value)
        wide = part.value.astype(dtypes.widened(part.dtype))
        bits = self.name(part, "i64", int(wide.view(f"i{wide.itemsize}")))
        return f"bit_cast<{type_of(part)}>(i{8 * wide.itemsize}({bits}))"
