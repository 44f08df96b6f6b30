"""Writes one kernel for any expression: elementwise chains, gathers, pooling, and reductions with all around them.

Each part becomes an array `v[u][l]` over a thread's vectors and their lanes, with size 1 along whichever of the two
it does not depend on.
"""

from dataclasses import dataclass, replace

from cudaep import dtypes
from cudaep.dtypes import c_name
from cudaep.ir import functions
from cudaep.kernels.expression import Affine, Apply, Expression, Inside, Load, Number, Position, Total, parts, passes
from cudaep.kernels.recall import recall
from cudaep.kernels.spelling import Parameters, applied, literal, type_of
from cudaep.kernels.tiling import tile
from cudaep.plan.sizes import Dim, Shape, ceil_div, multiple_of, same
from cudaep.plan.steps import FAULT, Kernel, Launch
from cudaep.plan.weights import Weight


@dataclass(frozen=True)
class _Code:
    """A part that has been computed."""

    text: str  # one element, in terms of u and l
    walks: bool = False  # it changes along the reduced axes
    lanes: bool = False  # it changes within a vector


@dataclass(frozen=True, eq=False)
class Generated:
    """What one kernel does: it writes `root`, over `shape`, to `out`."""

    root: Expression
    shape: Shape
    out: Load


class _Writer:
    """With `threads`, it writes a function in which a block of that many computes the first row."""

    def __init__(self, job: Generated, parameters: Parameters, threads: int | None = None) -> None:
        self.parts = parts(job.root)
        self.tiling = tile(self.parts, job.shape, job.out, threads)
        self.parameters, self.parameter, self.size = parameters, parameters.name, parameters.size
        self.inline = threads is not None
        self.lines: list[str] = []
        self.walk_lines = self.lines  # where parts that walk go: a loop's body, unless the row is cached
        self.done: dict[Expression, _Code] = {}
        self.variables = 0

    def coordinates(self, flat: str, runs: list[tuple[Dim, int]], target: str) -> list[str]:
        lines = [f"Count rest = {flat};"]
        for run in reversed(runs):
            scale = self.tiling.vector if run[1] == self.tiling.vector_axis else 1
            steps = self.size(self.tiling.steps(run), "Count") if run is not runs[0] else None
            lines.append(f"{target.format(run[1])} = Index({f'rest % {steps}' if steps else 'rest'}) * {scale};")
            lines += [f"rest /= {steps};"] if steps else []
        return lines

    def transposing_coordinates(self, sector: int) -> list[str]:
        tiling = self.tiling
        *outer, crossing, last = tiling.kept
        across, along = (self.size(tiling.steps(run), "Count") for run in (crossing, last))
        sectors = self.size(ceil_div(tiling.steps(last), sector), "Count")
        return [
            f"const Count strip = row / {sector} / {across}, column = strip % {sectors} * {sector} + row % {sector};",
            f"if (column >= {along}) return;",
            f"const Index x{crossing[1]} = row / {sector} % {across}, x{last[1]} = Index(column) * {tiling.vector};",
            *self.coordinates(f"strip / {sectors}", outer, "const Index x{}"),
        ]

    def open_row(self) -> None:
        tiling = self.tiling
        team, member = f"threadIdx.x / {tiling.team}", f"threadIdx.x % {tiling.team}"
        if tiling.interleaved:
            team, member = f"threadIdx.x % {tiling.teams}", f"threadIdx.x / {tiling.teams}"
        rows = self.size(tiling.rows, "Count")
        self.lines += [
            "using Index = i64; using Count = u64;" if tiling.wide else "using Index = i32; using Count = u32;",
            *([] if self.inline else ["start_next_kernel();"]),
            f"const Count row = {'0' if self.inline else f'Count(blockIdx.x) * {tiling.teams} + {team}'};",
            f"const Count member = {member if tiling.team > 1 else 0};",
            f"const bool real = row < {rows};",
            # A team that has no row must still meet the others at shuffles and barriers: it repeats row 0.
            *(["if (!real) return;"] if tiling.team == 1 else []),
        ]
        if tiling.sector:
            self.lines += self.transposing_coordinates(tiling.sector)
        else:
            self.lines += self.coordinates("real ? row : 0", tiling.kept, "const Index x{}")
        if tiling.split is not None:
            self.open_parts(next(run for run in tiling.kept if run[1] == tiling.split))
        elif tiling.cached:
            self.open_walk("member")

    def open_parts(self, run: tuple[Dim, int]) -> None:
        tiling, (size, axis) = self.tiling, run
        part = self.size(tiling.steps(run) * (tiling.vector if axis == tiling.vector_axis else 1))
        self.lines += [
            f"bool live[{tiling.unroll}]; Index y{axis}[{tiling.unroll}];",
            f"EACH(u, {tiling.unroll}) live[u] = x{axis} + u * {part} < {self.size(size)};",
            f"EACH(u, {tiling.unroll}) y{axis}[u] = x{axis} + (live[u] ? u * {part} : 0);",
        ]

    def open_walk(self, first: str, known_live: str = "") -> None:
        tiling = self.tiling
        self.walk_lines += [
            f"bool live[{tiling.unroll}];",
            *(f"Index x{axis}[{tiling.unroll}];" for _, axis in tiling.reduced),
            f"EACH(u, {tiling.unroll}) {{",
            f"const Count step = {first} + u * {tiling.team};",
            f"live[u] = {known_live}step < {self.size(tiling.count(tiling.reduced), 'Count')};",
            *self.coordinates("live[u] ? step : 0", tiling.reduced, "x{}[u]"),
            "}",
        ]

    def begin_pass(self) -> None:
        if not self.tiling.cached:
            self.done = {part: code for part, code in self.done.items() if not code.walks}
            self.walk_lines = []
            self.open_walk("first", "whole || ")

    def end_pass(self) -> None:
        tiling = self.tiling
        if not tiling.cached:
            length = self.size(tiling.count(tiling.reduced), "Count")
            # In whole batches, addresses lie a constant apart. Only the last one needs its points checked.
            last = f" + {tiling.team * (tiling.unroll - 1)}" if tiling.long else ""
            header = f"for (; first{last} < {length}; first += {tiling.team * tiling.unroll}) {{"
            whole = f"constexpr bool whole = {str(tiling.long).lower()};"
            rest = [f"if (first < {length}) {{ constexpr bool whole = false;", *self.walk_lines, "}"] * tiling.long
            self.lines += ["{ Count first = member;", header, whole, *self.walk_lines, "}", *rest, "}"]

    def place(self, at: Affine, kind: str = "Index", whole_vector: bool = False) -> _Code:
        """The affine function without its offset."""
        tiling = self.tiling
        terms, walks, lanes = [], False, False
        for runs in tiling.kept, tiling.reduced:
            for _, axis in runs:
                if not same(at.strides[axis], 0):
                    lane = axis == tiling.vector_axis and tiling.vector > 1 and not whole_vector
                    walks, lanes = walks or runs is tiling.reduced or axis == tiling.split, lanes or lane
                    name = f"y{axis}[u]" if axis == tiling.split else f"x{axis}{'[u]' * (runs is tiling.reduced)}"
                    terms.append(f"({name}{' + l' if lane else ''}) * {self.size(at.strides[axis], kind)}")
        return _Code(" + ".join(terms) or "0", walks, lanes)

    def aligned(self, at: Affine, step: int, others: list[Dim]) -> bool:
        """Whether `at` moves by `step` within a vector, and starts each vector at a multiple of its length."""
        tiling = self.tiling
        if tiling.vector_axis is None or tiling.vector == 1 or not same(at.strides[tiling.vector_axis], step):
            return False
        runs = tiling.kept + tiling.reduced
        length = next(size for size, axis in runs if axis == tiling.vector_axis)
        sizes = [*others, *(at.strides[axis] for _, axis in runs if axis != tiling.vector_axis)]
        if multiple_of(length, tiling.vector):
            return all(multiple_of(size, tiling.vector) for size in sizes)
        return all(size % tiling.vector == 0 for size in sizes)  # the vector already rests on a guard

    def loops(self, walks: bool, lanes: bool) -> str:
        return f"EACH(u, {self.tiling.unroll if walks else 1}) EACH(l, {self.tiling.vector if lanes else 1})"

    def define(self, kind: str, text: str, *sources: _Code) -> _Code:
        walks, lanes = any(source.walks for source in sources), any(source.lanes for source in sources)
        name = f"v{self.variables}"
        self.variables += 1
        (self.walk_lines if walks else self.lines).append(
            f"{kind} {name}[{self.tiling.unroll if walks else 1}][{self.tiling.vector if lanes else 1}]; "
            f"{self.loops(walks, lanes)} {name}[u][l] = {text};"
        )
        return _Code(f"{name}[{'u' if walks else 0}][{'l' if lanes else 0}]", walks, lanes)

    def code(self, part: Expression) -> _Code:
        if part not in self.done:
            self.done[part] = self.compute(part)
        return self.done[part]

    def compute(self, part: Expression) -> _Code:
        match part:
            case Number():
                return _Code(self.parameters.number(part))
            case Position():
                place = self.place(part.at, "i64")
                return self.define("i64", f"{self.size(part.at.offset, 'i64')} + {place.text}", place)
            case Inside():
                at = part.at
                alike = self.aligned(at, 1, [at.offset]) or self.aligned(at, -1, [at.offset + 1])
                place = self.place(at, whole_vector=alike)
                return self.define("bool", f"{self.size(at.offset)} + {place.text} >= 0", place)
            case Load():
                return self.load(part)
        assert isinstance(part, Apply)
        codes = [self.code(operand) for operand in part.operands]
        return self.define(type_of(part), applied(part, [code.text for code in codes]), *codes)

    def load(self, part: Load) -> _Code:
        element = c_name(part.dtype)
        codes = [self.code(operand) for operand in part.operands]
        strides = [part.at.offset, *(lookup.stride for lookup in part.lookups)]
        whole = not any(code.lanes for code in codes) and self.aligned(part.at, 1, strides)
        place = self.place(part.at, whole_vector=whole)
        terms = [place.text]
        for lookup, index in zip(part.lookups, codes, strict=False):
            checked = index.text
            if lookup.fault:
                checked = (
                    f"check({checked}, {self.size(lookup.size, 'i64')}, {self.parameter(lookup, 'i64', lookup.fault)})"
                )
            terms.append(f"Index({checked}) * {self.size(lookup.stride)}")
        width = self.tiling.vector if whole else 1
        pack = f"Pack<{element}, {width}>"
        text = f"load<{width}>({self.parameter(part, f'const {element}*', part.address)} + ({' + '.join(terms)}))"
        if conditions := " && ".join(code.text for code in codes[len(part.lookups) :]):
            text = f"{conditions} ? {text} : {pack}{{}}"
        loaded = self.define(pack, text, place, *codes)
        return _Code(
            f"convert<{type_of(part)}>({loaded.text}.v[{'l' if whole else 0}])", loaded.walks, loaded.lanes or whole
        )

    def totals(self, together: list[Total]) -> None:
        """One pass over the row serves them all."""
        self.begin_pass()
        names = [self.accumulate(part) for part in together]
        self.end_pass()
        spacing = self.tiling.teams if self.tiling.interleaved else 1
        self.lines += [f"combine_team<{self.tiling.team}, {spacing}>({name}, {name}_with);" for name in names]

    def accumulate(self, part: Total) -> str:
        """Gives the variable that holds this thread's share."""
        tiling, kind = self.tiling, type_of(part)
        name = f"v{self.variables}"
        self.variables += 1
        term = self.code(part.operands[0])
        lanes = tiling.interleaved and term.lanes
        neutral = literal(functions.identity_of(part.function, dtypes.widened(part.dtype)))
        width = tiling.vector if lanes else 1
        self.lines += [
            f"{kind} {name}[{width}]; EACH(l, {width}) {name}[l] = {neutral};",
            f"auto {name}_with = []({kind} a, {kind} b) -> {kind} {{ return {part.function.code.format('a', 'b')}; }};",
        ]
        # Each batch is combined apart first, which keeps the error of a long sum small.
        self.walk_lines += [
            f"{{ {kind} batch[{width}]; EACH(l, {width}) batch[l] = {neutral};",
            f"{self.loops(True, lanes or not tiling.interleaved)} if (live[u])",
            f"batch[{'l' if lanes else 0}] = {name}_with(batch[{'l' if lanes else 0}], {term.text});",
            f"EACH(l, {width}) {name}[l] = {name}_with({name}[l], batch[l]); }}",
        ]
        self.done[part] = _Code(f"{name}[{'l' if lanes else 0}]", False, lanes)
        return name

    def store(self, root: Expression, out: Load) -> None:
        element, vector = c_name(out.dtype), self.tiling.vector
        whole = self.aligned(out.at, 1, [out.at.offset])
        place = self.place(out.at, whole_vector=whole)
        if place.walks:
            self.begin_pass()
        result = self.code(root).text
        target = f"{'target' if self.inline else self.parameter(out, f'{element}*', out.address)} + ({place.text})"
        if whole:
            pack = (
                f"narrow<{element}>(y)"
                if out.dtype in dtypes.NARROW_FLOATS
                else f"bit_cast<Pack<{element}, {vector}>>(y)"
            )
            lanes = f"{type_of(out)} y[{vector}]; EACH(l, {vector}) y[l] = {result};"
            write = f"{{ {lanes} store<{vector}>({target}, {pack}); }}"
        else:
            write = f"*({target}) = convert<{element}>({result});"
        if place.walks:
            self.walk_lines.append(f"{self.loops(True, place.lanes)} if (real && live[u]) {write}")
            self.end_pass()
        else:
            self.lines.append(f"{self.loops(False, place.lanes)} if (real && member == 0) {write}")

    def write(self, root: Expression, out: Load) -> None:
        self.open_row()
        checks = any(lookup.fault for part in self.parts if isinstance(part, Load) for lookup in part.lookups)
        self.lines += ["IndexCheck check;"] * checks
        # All loads go first, so that they are in flight together; weights even before the inputs are ready.
        early = [part for part in self.parts if isinstance(part, Load) and not part.lookups and self.tiling.cached]
        for load in early:
            if isinstance(load.buffer, Weight):
                self.code(load)
        self.lines.append("wait_for_inputs();")
        for load in early:
            self.code(load)
        for together in passes(self.parts):
            self.totals(together)
        self.store(root, out)
        if checks:
            self.lines.append(f"check.report({self.parameter(FAULT, 'i64*', FAULT)});")


def row_function(job: Generated, name: str, threads: int, parameters: Parameters) -> str:
    """A function that waits for the inputs and writes the first row to its first parameter."""

    def write() -> str:
        writer = _Writer(job, parameters, threads)
        writer.write(job.root, job.out)
        declarations = ", ".join([f"{c_name(job.out.dtype)}* target", *parameters.declarations])
        return "\n".join(["", f"__device__ __forceinline__ void {name}({declarations}) {{", *writer.lines, "}"])

    return recall((name, threads), job.root, job.shape, job.out, parameters, write)


def _as_bits(job: Generated) -> Generated:
    """Narrow floats that are only moved skip the way through float32, which costs time and the payloads of NaNs."""
    root = job.root
    if root.dtype not in dtypes.NARROW_FLOATS or root.dtype != job.out.dtype:
        return job
    if isinstance(root, Load):
        root = replace(root, dtype=dtypes.unsigned(root.dtype))
    elif isinstance(root, Apply) and root.function.name == functions.BIT_CAST:
        root = root.operands[0]
    return Generated(root, job.shape, replace(job.out, dtype=root.dtype))


def _kernel(job: Generated, parameters: Parameters) -> tuple[Kernel, Dim, int]:
    """With its blocks and threads."""
    writer = _Writer(job, parameters)
    writer.write(job.root, job.out)
    tiling = writer.tiling
    name, threads = "reduce" if tiling.reduced else "elementwise", tiling.team * tiling.teams
    head = f'extern "C" __global__ void __launch_bounds__({threads}) {name}({", ".join(parameters.declarations)}) {{'
    source = "\n".join(['#include "rows.cuh"', head, *writer.lines, "}"])
    return Kernel(name, source), ceil_div(tiling.rows, tiling.teams), threads


def generate(job: Generated, label: str, parameters: Parameters | None = None) -> Launch:
    given, job, own = job, _as_bits(job), parameters or Parameters("a")
    kernel, blocks, threads = recall("kernel", job.root, job.shape, job.out, own, lambda: _kernel(job, own))
    return Launch(kernel, blocks, threads, tuple(own.operands), label=label, job=given)
