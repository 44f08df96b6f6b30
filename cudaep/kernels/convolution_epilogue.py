"""Writes the code that a convolution runs on a vector of its sums: an expression over (image, position, feature)."""

from dataclasses import dataclass

from cudaep import dtypes
from cudaep.dtypes import c_name
from cudaep.kernels.epilogue import Accumulator, statements
from cudaep.kernels.expression import Expression, Load
from cudaep.kernels.spelling import Parameters, type_of
from cudaep.plan.sizes import Dim, Shape, multiple_of, same


@dataclass(frozen=True, eq=False)
class Ending:
    """`root` goes to `out`."""

    root: Expression
    out: Load
    shape: Shape

    def _moves(self, load: Load) -> tuple[Dim, Dim, Dim]:
        """The strides by image, token and feature. Tokens count on from one image to the next."""
        image, position, feature = load.at.strides
        if same(self.shape[1], 1):
            return 0, image, feature
        return 0 if same(self.shape[0], 1) else image - position * self.shape[1], position, feature

    def _width(self, load: Load, vector: int) -> int:
        """How many elements one access moves."""
        image, token, feature = self._moves(load)
        whole = same(feature, 1) and all(multiple_of(size, vector) for size in (load.at.offset, image, token))
        return vector if whole else 1

    def source(self, vector: int, parameters: Parameters) -> str:
        """A struct of the parameters. Its `fetch` reads operands, so that they can be on their way before `finish`."""

        def place(load: Load, qualifier: str) -> str:
            terms = [parameters.name(load, f"{qualifier}{c_name(load.dtype)}*", load.address)]
            for axis, stride in enumerate(self._moves(load)):
                if not same(stride, 0):  # strides are parameters, so that layers share their kernels
                    image = f"token / Count({parameters.name('positions', 'i64', self.shape[1])})" if axis == 0 else ""
                    factor = 1 if same(stride, 1) else parameters.name((load, axis), "i64", stride)
                    terms.append(f"i64({(image, 'token', 'feature + l')[axis]}) * {factor}")
            return " + ".join(terms)

        fields, reads = [], []

        def read(load: Accumulator | Load, name: str) -> str:
            if isinstance(load, Accumulator):
                return "sums[l]"
            width = self._width(load, vector)
            count = 1 if width > 1 or same(load.at.strides[2], 0) else vector
            fields.append(f"Pack<{c_name(load.dtype)}, {width}> {name}[{count}];")
            reads.append(f"EACH(l, {count}) operands.{name}[l] = load<{width}>({place(load, 'const ')});")
            return f"convert<{type_of(load)}>(operands.{name}[l % {count}].v[l % {width}])"

        lines, result = statements(self.root, parameters, read)
        element, width, target = c_name(self.out.dtype), self._width(self.out, vector), place(self.out, "")
        if width == 1:
            write = f"EACH(l, {vector}) *({target}) = convert<{element}>(y[l]);"
        else:
            narrow = self.out.dtype in dtypes.NARROW_FLOATS
            pack = f"narrow<{element}>(y)" if narrow else f"bit_cast<Pack<{element}, {vector}>>(y)"
            write = f"constexpr int l = 0; store<{vector}>({target}, {pack});"
        return "\n".join([
            "struct Epilogue {",
            *(f"{declaration};" for declaration in parameters.declarations),
            f"struct Operands {{ {' '.join(fields)} }};",
            "__device__ __forceinline__ Operands fetch(Count token, int feature) const {",
            "Operands operands;", *reads, "return operands; }",
            "__device__ __forceinline__ void finish("
            "const Operands& operands, const Sum* sums, Count token, int feature) const {",
            f"{type_of(self.out)} y[{vector}];",
            f"EACH(l, {vector}) {{", *lines, f"y[l] = {result}; }}",
            write,
            "}};",
        ])  # fmt: skip
