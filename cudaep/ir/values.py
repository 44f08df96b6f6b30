"""The kinds of lazy tensor. Make them through `views` and `compute`, which check, simplify and fold.

Every size in a shape is the literal 0, or positive under the trace's guards.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from cudaep.dtypes import Array, DType
from cudaep.graph.model import Node, Stored
from cudaep.ir.functions import Function
from cudaep.plan.sizes import Dim, Shape, is_empty, product, same


@dataclass(eq=False, repr=False)
class Value:
    dtype: DType
    shape: Shape
    inputs: tuple["Value", ...]
    origins: tuple[Node, ...] = field(default=(), kw_only=True)  # the nodes that it stands for

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def empty(self) -> bool:
        return is_empty(self.shape)


@dataclass(eq=False, repr=False)
class Input(Value):
    name: str
    strides: Shape | None = None  # in elements; None is dense and row-major
    updated_by: int | None = None  # the output that the caller has bound to this very memory, with these strides


@dataclass(eq=False, repr=False)
class Constant(Value):
    """A tensor of the model that has not been read."""

    stored: Stored


@dataclass(eq=False, repr=False)
class Known(Value):
    """A small tensor that the host holds. With symbolic sizes in it, the array's dtype is object."""

    array: Array


@dataclass(eq=False, repr=False)
class Nibbles(Value):
    """A constant of 2, 4 or 6 bits an element, whose input is its packed bytes."""


@dataclass(eq=False, repr=False)
class Quantized(Value):
    """A [depth, features] weight. Its inputs are constant rows, one a feature: codes, scales, perhaps zero points."""

    bits: int
    block: int


@dataclass(eq=False, repr=False)
class Iota(Value):
    """The int64 vector start, start + step, ..."""

    start: Dim
    step: Dim


@dataclass(eq=False, repr=False)
class Map(Value):
    """A function of the inputs, which all have this shape."""

    function: Function


Source: TypeAlias = tuple[int, int] | None


@dataclass(eq=False, repr=False)
class View(Value):
    """Transposes, broadcasts, slices, squeezes and sliding windows, all in one form.

    A step along axis i moves `step` along the input's `axis`, where `sources[i]` is `(axis, step)`, or
    nowhere if it is None. The first element is the input's at `starts`.
    """

    sources: tuple[Source, ...]
    starts: Shape

    @property
    def broadcasts(self) -> bool:
        """Whether it only repeats the input along axes where that has one element."""
        old = self.inputs[0].shape
        if len(old) != self.rank or any(source not in (None, (i, 1)) for i, source in enumerate(self.sources)):
            return False
        return all(
            same(size, 1) or (self.sources[axis] == (axis, 1) and same(size, self.shape[axis]))
            for axis, size in enumerate(old)
        )

    @property
    def permutes(self) -> bool:
        """Whether it shows each element once, having only moved axes, or added or dropped some of size 1."""
        old = self.inputs[0].shape
        moved = [(source, size) for source, size in zip(self.sources, self.shape, strict=True) if not same(size, 1)]
        axes = [s[0] for s, size in moved if s is not None and s[1] == 1 and same(size, old[s[0]])]
        return len(axes) == len(moved) and sorted(axes) == [i for i, size in enumerate(old) if not same(size, 1)]


@dataclass(eq=False, repr=False)
class Reshape(Value):
    pass


@dataclass(eq=False, repr=False)
class Concat(Value):
    axis: int


@dataclass(eq=False, repr=False)
class Take(Value):
    """inputs[0][inputs[1], inputs[2], ...]: one index tensor of this shape per axis. Negative ones count back."""


@dataclass(eq=False, repr=False)
class Reduce(Value):
    """The axes stay, with size 1."""

    function: Function
    axes: tuple[int, ...]


@dataclass(eq=False, repr=False)
class Softmax(Value):
    """Stays whole until attention has been matched."""

    axis: int


@dataclass(eq=False, repr=False)
class Product(Value):
    """Two operands, then a bias over the output's features if `biased`, then a residual if there is one."""

    biased: bool = field(default=False, kw_only=True)

    @property
    def bias(self) -> Value | None:
        return self.inputs[2] if self.biased else None

    @property
    def residual(self) -> Value | None:
        return self.inputs[-1] if len(self.inputs) > 2 + self.biased else None


@dataclass(eq=False, repr=False)
class MatMul(Product):
    """[..., m, k] times [k, n], or times [..., k, n] with the same leading axes."""

    alpha: float = 1.0


@dataclass(eq=False, repr=False)
class Conv(Product):
    pads_before: Shape
    pads_after: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    relu: bool = False


@dataclass(frozen=True)
class AttentionRules:
    scale: float
    softcap: float = 0.0  # unless 0, scaled scores become softcap * tanh(score / softcap)
    left: int = -1  # a query at position p sees the keys from p - left to p + right; -1 is no limit
    right: int = -1
    filler: float = 0.0
    fills_if: bool = False
    zero_nan_rows: bool = False  # a softmax row of NaN counts as zeros
    zero_empty_rows: bool = False  # a mask of -inf hides its key, and a query that sees none gives zeros
    interleaved: bool = False  # neighbouring features turn together, and not those half a row apart
    q_epsilon: float = 0.0
    k_epsilon: float = 0.0


@dataclass(eq=False, repr=False)
class Attention(Value):
    """softmax(scale * q @ k.T + mask) @ v, over [batch, heads, positions, features]. Heads may share k and v.

    The inputs are q, k and v, and then one for each of `roles`:

    - mask: [batch, heads, queries, keys].
    - choices: booleans of that shape. Where they equal `fills_if`, `filler` replaces the score, ahead of the mask.
    - sinks: for each head, one more score whose value is zero.
    - last_keys: the index of each sequence's last key, int32. The last query stands there, whatever `offset` says.

    With a `capacity`, k and v are the new rows of a cache that long, and end at last_keys. These may then follow:

    - past_k, past_v: the cache before. `Present` gives it after.
    - counts: how many of each sequence's queries are no padding, int32.
    - q_gains, k_gains: those of an RMS norm over each head of q and k.
    - cos, sin: tables that then rotate q and k, by their position or by `positions`, int64 [batch, queries].
    """

    rules: AttentionRules
    roles: tuple[str, ...] = ()
    offset: Dim = 0  # the first query's position among the keys
    capacity: Dim | None = None

    def operand(self, role: str) -> Value | None:
        return self.inputs[3 + self.roles.index(role)] if role in self.roles else None

    def past(self, part: int) -> Value | None:
        return self.operand(("past_k", "past_v")[part])


@dataclass(eq=False, repr=False)
class Present(Value):
    """The cache that the input, an `Attention`, leaves behind: part 0 is the keys, and part 1 the values."""

    part: int


def in_order(outputs: Iterable[Value]) -> list[Value]:
    """All that the outputs need, each after its inputs."""
    done: dict[Value, None] = {}
    stack = [(value, iter(value.inputs)) for value in reversed(list(outputs))]
    while stack:
        value, rest = stack[-1]
        for operand in rest:
            if operand not in done:
                stack.append((operand, iter(operand.inputs)))
                break
        else:
            done[value] = None
            stack.pop()
    return list(done)


def count_uses(values: Iterable[Value], outputs: Iterable[Value]) -> Counter[Value]:
    return Counter([*outputs, *[operand for value in values for operand in value.inputs]])


def credit(value: Value, origins: tuple[Node, ...]) -> None:
    """Give origins to a new value, and to the new values under it."""
    stack = [value]
    while stack:
        value = stack.pop()
        if not value.origins and value.inputs:
            value.origins = origins
            stack.extend(value.inputs)
