"""Writes the code that a product kernel runs on each of its sums: an expression over (token, feature)."""

from collections.abc import Callable
from dataclasses import dataclass

from cudaep.dtypes import c_name
from cudaep.kernels.expression import Apply, Expression, Load, Number, parts
from cudaep.kernels.spelling import Parameters, applied, type_of
from cudaep.plan.sizes import multiple_of, same


@dataclass(frozen=True, eq=False, repr=False)
class Accumulator(Expression):
    """The product's own sum, from its first or its second matrix."""

    part: int


def fits_epilogue(root: Expression) -> bool:
    return all(
        isinstance(p, Accumulator | Apply | Number) or (isinstance(p, Load) and not p.operands) for p in parts(root)
    )


def statements(
    root: Expression, parameters: Parameters, read: Callable[[Accumulator | Load, str], str]
) -> tuple[list[str], str]:
    """The lines that compute the expression, and its name. `read` spells a leaf, given the name that it will have."""
    names: dict[Expression, str] = {}
    lines = []
    for index, part in enumerate(parts(root)):
        names[part] = f"v{index}"
        match part:
            case Number():
                text = parameters.number(part)
            case Apply():
                text = applied(part, [names[operand] for operand in part.operands])
            case _:
                assert isinstance(part, Accumulator | Load)
                text = read(part, names[part])
        lines.append(f"const {type_of(part)} {names[part]} = {text};")
    return lines, names[root]


def epilogue(root: Expression, out: Load, parameters: Parameters, features: int) -> str:
    """A struct of the parameters. Its `fetch` reads operands, so that they can be on their way before `finish`.

    Both take N neighbouring features, a multiple of N from either end: `feature` + LATER, of which the second needs
    no register. The sums of each matrix follow those of the one before.
    Given the operands of `another` token, `fetch` keeps those that all tokens share: COMMON_BYTES for each feature.
    """

    def run(load: Load, qualifier: str) -> tuple[str, str]:
        """Its type, and the arguments that say where it is."""
        pointer = parameters.name(load, f"{qualifier}{c_name(load.dtype)}*", load.address)
        down, along = (parameters.size(stride, "i64") for stride in load.at.strides)
        starts = load.at.offset, load.at.strides[0], features
        whole = max(n for n in (1, 2, 4, 8) if all(multiple_of(start, n) for start in starts))
        kind = f"Spaced<{c_name(load.dtype)}, N, {whole if same(load.at.strides[1], 1) else 1}>"
        return kind, f"as_base<N>({pointer} + token * {down} + feature * {along}) + LATER * {along}, {along}"

    fields, reads, common = [], [], []

    def read(leaf: Accumulator | Load, name: str) -> str:
        if isinstance(leaf, Accumulator):
            return f"sums[{leaf.part} * N + i]"
        (kind, place), shared = run(leaf, "const "), same(leaf.at.strides[0], 0)
        fields.append(f"{kind} {name};")
        reads.append(f"another ? another->{name} : " * shared + f"{kind}::load({place})")
        common.append(shared * leaf.dtype.itemsize)
        return f"convert<{type_of(leaf)}>(operands.{name}[i])"

    lines, result = statements(root, parameters, read)
    kind, place = run(out, "")
    return "\n".join([
        '#include "epilogue.cuh"',
        "struct Epilogue {",
        *(f"{declaration};" for declaration in parameters.declarations),
        f"static constexpr int COMMON_BYTES = {sum(common)};",
        f"template <int N> struct Several {{ {' '.join(fields)} }};",
        "using Operands = Several<1>;",
        "template <int N = 1, int LATER = 0> __device__ __forceinline__",
        "Several<N> fetch(i64 token, int feature, const Several<N>* another = nullptr) const {",
        f"return {{{', '.join(reads)}}}; }}",
        "template <int N, int LATER = 0> __device__ __forceinline__",
        "void finish(const Several<N>& operands, const f32* sums, i64 token, int feature, bool wanted = true) const {",
        f"{type_of(root)} results[N];",
        "EACH(i, N) {",
        *lines,
        f"results[i] = {result}; }}",
        f"{kind}::store({place}, results, wanted);",
        "}};",
    ])  # fmt: skip
