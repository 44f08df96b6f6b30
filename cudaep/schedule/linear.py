"""Gives each product with a weight its variants in our own kernels, which take in the kernels on either side.

All variants stand in one plan, and the number of tokens empties the grids of all but one. A guard would cost a
new plan, and its compiles, in the middle of traffic.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass

from cudaep.cancellation import checkpoint
from cudaep.dtypes import FLOAT32
from cudaep.ir import functions as fn
from cudaep.kernels.epilogue import Accumulator
from cudaep.kernels.expression import Affine, Apply, Expression, Load, Total, parts, reshaped, substituted
from cudaep.kernels.generator import Generated, generate
from cudaep.kernels.many_tokens import ManyTokens
from cudaep.kernels.product import ALL_TOKENS, OwnProduct, Weights
from cudaep.kernels.product_tiles import Tile
from cudaep.kernels.tiling import tile
from cudaep.plan.sizes import Dim, at_least, product, same, same_shape
from cudaep.plan.steps import Buffer, Gemm, Launch, Scratch, Step
from cudaep.plan.traits import Traits
from cudaep.schedule.readers import Users, as_epilogue


@dataclass(frozen=True, eq=False)
class Cut:
    """The features of a weight that one launch reads. Only a very large weight has several."""

    first: int
    w: Weights
    library: Sequence[Step]  # their product through cuBLASLt


@dataclass(frozen=True, eq=False)
class Linear:
    product: OwnProduct  # on its own, with nothing fused
    cuts: Sequence[Cut]
    label: str


def _only_if(step: Step, chosen: Dim) -> list[Step]:
    if same(chosen, 0):
        return []
    if isinstance(step, Gemm):
        return [dataclasses.replace(step, batch=step.batch * chosen)]
    assert isinstance(step, Launch)
    return [dataclasses.replace(step, blocks=step.blocks * chosen)]  # type: ignore[operator]


def _of_part(own: OwnProduct, part: int, features: int) -> Expression:
    """The product's result for the features from `part * features` on."""
    replacements: dict[Expression, Expression] = {}
    for leaf in parts(own.result):
        if isinstance(leaf, Accumulator):
            replacements[leaf] = dataclasses.replace(leaf, part=part)
        elif isinstance(leaf, Load):
            at = dataclasses.replace(leaf.at, offset=leaf.at.offset + part * features * leaf.at.strides[1])
            replacements[leaf] = dataclasses.replace(leaf, at=at)
    return Apply(own.w.dtype, (substituted(own.result, replacements),), fn.RETYPE)


def _with_epilogue(own: OwnProduct, reader: Generated) -> OwnProduct | None:
    """If the reader maps the result element by element, or its two halves onto each other."""
    halves = [n for n in (1, 2) if same(product(reader.shape) * n, own.tokens * own.w.features)]
    if not halves or own.w.features % halves[0]:
        return None
    features = own.w.features // halves[0]
    results = (_of_part(own, part, features) for part in range(halves[0]))
    found = as_epilogue(reader, own.out, (own.tokens, features), *results)
    return found and dataclasses.replace(own, parts=halves[0], result=found[0], out=found[1])


def _needs_no_library(fused: OwnProduct, cuts: Sequence[Cut], traits: Traits) -> bool:
    """After the library's product for one cut, the reader would overwrite what the other cuts have finished."""
    narrowed = (fused.narrowed(cut.first, cut.w) for cut in cuts)
    return fused.parts == 1 and all(each.most_tokens(traits, fused=True) == ALL_TOKENS for each in narrowed)


def _is_prologue(own: OwnProduct, writer: Generated) -> bool:
    """Whether it is a norm, or the like, of exactly the product's tokens."""
    found = parts(writer.root)
    total = next((part for part in found if isinstance(part, Total)), None)
    return (
        total is not None
        and same_shape(total.shape, writer.shape)
        and total.axes == (len(writer.shape) - 1,)
        and same(writer.shape[-1], own.w.depth)
        and same(writer.out.at.strides[-1], 1)
        and same(product(writer.shape[:-1]), own.tokens)
        and same(own.x.offset, 0)
        and not tile(found, writer.shape, writer.out).interleaved
    )


def _in_reader(own: OwnProduct, result: Expression, reader: Generated) -> Generated | None:
    """The reader, if it can compute `result` at each point where it would have loaded the product's."""
    found, dense = parts(reader.root), reshaped(own.out, (own.tokens, own.w.features), reader.shape)
    loads = [part for part in found if isinstance(part, Load) and part.buffer is own.out.buffer]
    if not isinstance(dense, Load) or not all(same_shape(p.shape, reader.shape) for p in found if isinstance(p, Total)):
        return None
    if any(p.operands or not same(p.at.offset, 0) or not same_shape(p.at.strides, dense.at.strides) for p in loads):
        return None
    moved = reshaped(Apply(own.out.dtype, (result,), fn.RETYPE), (own.tokens, own.w.features), reader.shape)
    if moved is None:
        return None
    return dataclasses.replace(reader, root=substituted(reader.root, dict.fromkeys(loads, moved)))


def _steps(
    own: OwnProduct, choices: Sequence[tuple[Tile, Dim]], traits: Traits, label: str
) -> tuple[list[Step], Expression | None]:
    """Of tiles with equal splits, each with 1 where it is chosen. Split sums leave an expression to be finished."""

    def launches(product: OwnProduct) -> list[Step]:
        served = (f"up to {tile.most_tokens}" if tile.most_tokens else "any number of" for tile, _ in choices)
        return [
            product.launch(tile, traits, chosen, f"for {count} tokens: {label}")
            for (tile, chosen), count in zip(choices, served, strict=True)
        ]

    splits, any_chosen = max((tile.splits for tile, _ in choices), default=1), sum(chosen for _, chosen in choices)
    if splits == 1:
        return launches(own), None
    features, size = own.w.features // own.parts, own.tokens * own.w.features
    scratch = Scratch(any_chosen * splits * size * FLOAT32.itemsize)

    def sums(split: int, part: int) -> Load:
        return Load(FLOAT32, (), Affine(split * size + part * features, (own.w.features, 1)), scratch, splits * size)

    def total(part: int) -> Expression:
        shares: list[Expression] = [sums(split, part) for split in range(splits)]
        return functools.reduce(lambda a, b: Apply(FLOAT32, (a, b), fn.ADD), shares)

    leaves = [leaf for leaf in parts(own.result) if isinstance(leaf, Accumulator)]
    root = substituted(own.result, {leaf: Apply(leaf.dtype, (total(leaf.part),), fn.RETYPE) for leaf in leaves})
    shared = dataclasses.replace(own, parts=1, result=Accumulator(FLOAT32, (), 0), out=sums(0, 0))
    return launches(shared), root


class _Variants:
    def __init__(self, steps: Sequence[Step], generated: dict[Step, Generated], outputs: Container[Buffer]) -> None:
        self.generated = dict(generated)  # those that no product has taken in yet
        self.replaced: dict[Step, list[Step]] = {}
        self.stand_ins: dict[Step, list[tuple[Step, Dim]]] = defaultdict(list)  # each with 1 where it is chosen
        self._absent: dict[Step, Dim] = {}  # the tokens of a result that is not written while a stand-in runs
        self._users = Users(steps, outputs)

    def neighbour(self, buffer: Buffer, linear: Linear) -> Step | None:
        """The generated kernel that alone shares the buffer with the product."""
        library = [step for cut in linear.cuts for step in cut.library]
        other = self._users.only_other(buffer, linear.product.w.dtype, library)
        return other if other in self.generated else None

    def steps(
        self, own: OwnProduct, choices: Sequence[tuple[Tile, Dim]], after: Step | None, traits: Traits, label: str
    ) -> list[Step]:
        """Split sums are added by the kernel `after` the product if it can, and else by one of their own."""
        found: list[Step] = []
        for splits, group in itertools.groupby(choices, lambda each: each[0].splits):
            alike = list(group)
            launches, result = _steps(own, alike, traits, label)
            found += launches
            if result is None:
                continue
            chosen, adding = sum(each for _, each in alike), f"adding {splits} partial sums: {label}"
            reader = after and self.generated.get(after)
            whole = reader and same(product(reader.shape), own.tokens * own.w.features)
            if after and reader and whole and (merged := _in_reader(own, result, reader)):
                self._absent[after] = own.tokens
                self.stand_ins[after].append((generate(merged, f"{adding}; then {after.label}"), chosen))
            else:
                shape = own.tokens, own.w.features // own.parts
                found += _only_if(generate(Generated(result, shape, own.out), adding), chosen)
        return found

    def final(self, step: Step) -> list[Step]:
        steps = self.replaced.get(step, [step])
        for other, chosen in self.stand_ins.get(step, ()):
            steps = [*(kept for each in steps for kept in _only_if(each, 1 - chosen)), *_only_if(other, chosen)]
        return steps

    def add(self, linear: Linear, traits: Traits) -> None:
        own, label, whole = linear.product, linear.label, len(linear.cuts) == 1
        after = self.neighbour(own.out.buffer, linear)
        if after in self._absent:
            after = None  # another form of it would miss the result that is absent
        taken: list[Step] = []
        fused = after and _with_epilogue(own, self.generated[after])
        if after and fused and (whole or _needs_no_library(fused, linear.cuts, traits)):
            own, label, taken = fused, f"{label}; then {after.label}", [after]
        for cut in linear.cuts:
            part = own.narrowed(cut.first, cut.w)
            if choices := part.variants(traits, bool(taken)):
                for step in taken:
                    self.generated.pop(step, None)
                neighbours = (self.neighbour(own.x.buffer, linear), after) if whole else (None, None)
                self.replace([*cut.library, *taken], part, choices, *neighbours, traits, label)

    def prologue(self, own: OwnProduct, before: Step | None, traits: Traits) -> Generated | None:
        """The kernel `before` the product, if the variant for one token can take it in."""
        if before is None or not same(self._absent.get(before, own.tokens), own.tokens):
            return None
        writer = self.generated[before]
        alone = all(load.buffer is not own.x.buffer for load in parts(own.result) if isinstance(load, Load))
        if not alone or writer.out.buffer is not own.x.buffer or same(at_least(own.tokens, 2), 1):
            return None
        return writer if own.takes_prologue(traits) and _is_prologue(own, writer) else None

    def replace(
        self, library: Sequence[Step], own: OwnProduct, choices: Sequence[Tile], before: Step | None,
        after: Step | None, traits: Traits, label: str,
    ) -> None:  # fmt: skip
        """Leaves to the library only the sizes that none of the choices serves."""
        launches: list[Step] = []
        beyond: Dim = 1  # 1 where no variant so far serves the tokens
        if before and (prologue := self.prologue(own, before, traits)):
            beyond, first = at_least(own.tokens, 2), f"for 1 token: {before.label}; then {label}"
            launches.append(own.launch(choices[0], traits, 1 - beyond, first, prologue))
            self.replaced[before] = _only_if(before, beyond)
            del self.generated[before]
        served: list[tuple[Tile, Dim]] = []
        for choice in choices:
            rest = at_least(own.tokens, choice.most_tokens + 1) if choice.most_tokens else 0
            if not same(beyond - rest, 0):  # it serves what `beyond` has and `rest` lacks
                served.append((choice, beyond - rest))
            beyond = rest
        launches += self.steps(
            own, [each for each in served if not isinstance(each[0], ManyTokens)], after, traits, label
        )
        if many := [each for each in served if isinstance(each[0], ManyTokens)]:
            arranging, x = own.arranging(traits, sum(chosen for _, chosen in many), f"arranging the tokens: {label}")
            launches.append(arranging)
            launches += self.steps(dataclasses.replace(own, x=x), many, after, traits, label)
        # They go where the last of the steps that they stand for was, since only there are all operands ready.
        for step in library:
            self.replaced.setdefault(step, _only_if(step, beyond))
        self.replaced[library[-1]] += launches


def add_variants(
    steps: Sequence[Step],
    linears: Sequence[Linear],
    generated: dict[Step, Generated],
    outputs: Container[Buffer],
    traits: Traits,
) -> list[Step]:
    chooser = _Variants(steps, generated, outputs)
    for linear in linears:
        checkpoint()
        chooser.add(linear, traits)
    return [new for step in steps for new in chooser.final(step)]
