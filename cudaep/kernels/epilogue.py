"""Writes the code that a product kernel runs on each of its sums: an expression over (token, feature)."""

from dataclasses import dataclass

from cudaep.dtypes import c_name
from cudaep.kernels.expression import Apply, Expression, Load, Number, parts
from cudaep.kernels.spelling import Parameters, applied, type_of
from cudaep.plan.sizes import same


@dataclass(frozen=True, eq=False, repr=False)
class Accumulator(Expression):
    """The product's own sum, from its first or its second matrix."""

    part: int


def fits_epilogue(root: Expression) -> bool:
    return all(
        isinstance(p, Accumulator | Apply | Number) or (isinstance(p, Load) and not p.operands) for p in parts(root)
    )


def epilogue(root: Expression, out: Load, parameters: Parameters) -> str:
    """A struct of the parameters. Its `fetch` reads operands, so that they can be on their way before `finish`."""

    def element(load: Load, qualifier: str) -> str:
        pointer = parameters.name(load, f"{qualifier}{c_name(load.dtype)}*", load.address)
        moves = zip(("token", "feature"), load.at.strides, strict=True)
        place = " + ".join(
            f"{axis} * {parameters.size(stride, 'i64')}" for axis, stride in moves if not same(stride, 0)
        )
        return f"{pointer}[{place or 0}]"

    texts: dict[Expression, str] = {}
    fields, reads, lines = [], [], []
    for index, part in enumerate(parts(root)):
        kind, texts[part] = type_of(part), f"v{index}"
        match part:
            case Accumulator():
                text = f"sums[{part.part}]"
            case Number():
                text = parameters.number(part)
            case Load():
                fields.append(f"{c_name(part.dtype)} v{index};")
                reads.append(element(part, "const "))
                text = f"convert<{kind}>(operands.v{index})"
            case Apply():
                text = applied(part, [texts[operand] for operand in part.operands])
        lines.append(f"const {kind} v{index} = {text};")
    lines.append(f"{element(out, '')} = convert<{c_name(out.dtype)}>({texts[root]});")
    return "\n".join([
        "struct Epilogue {",
        *(f"{declaration};" for declaration in parameters.declarations),
        f"struct Operands {{ {' '.join(fields)} }};",
        f"__device__ __forceinline__ Operands fetch(i64 token, int feature) const {{ return {{{', '.join(reads)}}}; }}",
        "__device__ __forceinline__ void finish("
        "const Operands& operands, const f32* sums, i64 token, int feature) const {",
        *lines,
        "}};",
    ])  # fmt: skip
