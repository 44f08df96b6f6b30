"""Random graphs with symbolic dimensions, each with its meaning in NumPy and in onnx.reference."""

import math

import numpy as np
from onnx.reference import ReferenceEvaluator

import cudaep
from cudaep.dtypes import BFLOAT16, FLOATS
from tests.models import declare, model

# Graphs are drawn for the first sizes. At others a graph may be invalid, and must then be refused.
SIZES = [(3, 5), (1, 1), (8, 16), (0, 5), (5, 1), (1, 7), (2, 0), (7, 9), (4, 4), (2, 264), (3, 5)]
MOST_ELEMENTS = 300_000


class TooLarge(Exception):
    pass


def unspecified():
    raise TooLarge


def slide(x, kernel, strides, dilations, pads, filler):
    """[batch, channels, *counts, *kernel]"""
    rank = len(kernel)
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=filler)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, 2 + rank)))
    return windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]


def convolve(x, w, group, strides, dilations, pads):
    slid = slide(x, w.shape[2:], strides, dilations, pads, 0)
    if x.shape[1] != w.shape[1] * group:
        raise ValueError("the channels do not fit")
    axes = [1, *range(x.ndim, slid.ndim)], range(1, w.ndim)
    pairs = zip(np.split(slid, group, 1), np.split(w, group), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(a, b, axes) for a, b in pairs], -1), -1, 1)


def sliced(x, axis, start, end, step):
    start = max(start, -x.shape[axis])  # where Python would give nothing, ONNX starts a backward slice at 0
    return x[*[slice(None)] * axis, slice(start, end, step)]


def padded(x, axis, before, after, filler):
    length = x.shape[axis] + before + after
    if length < 0:
        raise ValueError("more is removed than there is")
    widths = [(max(before, 0), max(after, 0)) if i == axis else (0, 0) for i in range(x.ndim)]
    return np.pad(x, widths, constant_values=filler).take(np.arange(length) - min(before, 0), axis)


def matmul(a, b):
    return np.matmul(a, b).astype(a.dtype)


def scattered(x, indices, updates, axis, combine):
    # A bad index is refused only if the result is used, and a graph may use just its shape.
    if updates.shape != indices.shape or (np.maximum(indices, -1 - indices) >= x.shape[axis]).any():
        raise TooLarge
    result = x.copy()
    for place in np.ndindex(indices.shape):
        target = (*place[:axis], indices[place], *place[axis + 1 :])
        result[target] = combine(result[target], updates[place])
    return result


def strided(x, kind):
    """The same values, lying otherwise in memory."""
    return (
        (x, np.asfortranarray(x), np.flip(np.flip(x).copy()), np.stack([x, x], -1)[..., 0])[kind % 4] if x.ndim else x
    )


class Graph:
    """Values are small whole numbers, so that answers are exact in any order of summation."""

    def __init__(self, random, length=8):
        self.random = random
        self.dtype = np.dtype(random.choice(["f4", "f4", "f4", "f2", "f2", BFLOAT16, "f8", "i1", "i2", "i4", "i8"]))
        self.inputs, self.constants, self.nodes, self.samples = {}, {}, {}, {}
        self.pool = []
        self.reference_errs = False  # it mispads MaxPool, and starts a backward slice as Python does
        for _ in range(random.randint(1, 2)):
            self.pool.append(self.input(random.choices(["A", "B", "A", "B", 1, 2, 3, 8], k=random.randint(1, 4))))
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        for _ in range(length):
            x = self.pool[-1] if random.random() < 0.7 else random.choice(self.pool)
            try:
                if self.samples[x].size and (made := random.choice(moves)(x, self.samples[x].shape)):
                    self.pool.append(made)
            except (ValueError, IndexError, TooLarge):
                continue
        self.outputs = list(dict.fromkeys([self.pool[-1], *random.choices(self.pool, k=random.randint(0, 2))]))
        self.outputs = [self.node("Identity", lambda x: x, name) for name in self.outputs]

    def values(self, shape):
        return np.random.default_rng([len(self.samples), *shape]).integers(-2, 3, shape).astype(self.dtype)

    def input(self, shape):
        name = f"x{len(self.samples)}"
        self.inputs[name] = shape
        self.samples[name] = self.feed(shape, SIZES[0])
        return name

    def feed(self, shape, sizes):
        shape = [dict(zip("AB", sizes, strict=True)).get(size, size) for size in shape]
        if math.prod(shape) > MOST_ELEMENTS:
            raise TooLarge
        return self.values(shape)

    def constant(self, array):
        name = f"c{len(self.samples)}"
        self.constants[name] = self.samples[name] = np.asarray(array)
        return name

    def operand(self, shape):
        """A constant, or an input that is symbolic where its size matches a symbol's."""
        if self.random.random() < 0.35:
            return self.constant(self.values(shape))
        return self.input([dict(zip(SIZES[0], "AB", strict=True)).get(size, size) for size in shape])

    def node(self, op, function, *operands):
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        result = self.apply(function, [self.samples[name] for name in names])
        name = f"v{len(self.samples)}"
        self.nodes[name], self.samples[name] = (op, function, names), result
        return name

    def apply(self, function, arrays):
        if math.prod(sorted(array.size for array in arrays)[-2:]) > 10**9:
            raise TooLarge
        with np.errstate(all="ignore"):
            result = np.asarray(function(*arrays))
        exact = {"float16": 2048, "bfloat16": 256, "int8": 128}.get(self.dtype.name, 1 << 20)
        if result.size > MOST_ELEMENTS or not (abs(result.astype(float)) < exact).all():
            raise TooLarge
        return result

    def axis(self, shape):
        if not shape:
            raise ValueError("a scalar has no axis")
        return self.random.randrange(len(shape))

    def shape_of(self, x):
        return self.node("Shape", lambda x: np.array(x.shape, np.int64), x)

    def add_transpose(self, x, shape):
        order = self.random.sample(range(len(shape)), len(shape))
        return order and self.node(f"Transpose<perm={order}>", lambda x: x.transpose(order), x)

    def add_slice(self, x, shape):
        axis, step = self.axis(shape), self.random.choice([1, 1, 1, 2, 3, -1, -2])
        start, end = self.random.choice([0, 0, 1, 2, -2, -4]), self.random.choice([2**63 - 1, 2**63 - 1, -1, 1, 4])
        if step < 0:
            start, end = self.random.choice([-1, -2, 3]), self.random.choice([-(2**63), 0, -3])
            self.reference_errs |= start < -1
        return self.node("Slice", lambda x, *_: sliced(x, axis, start, end, step), x, [start], [end], [axis], [step])

    def add_flatten(self, x, shape):
        axis = self.random.randint(0, len(shape))
        return self.node(
            f"Flatten<axis={axis}>", lambda x: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), x
        )

    def add_reshape(self, x, shape):
        kept = self.random.randint(0, max(len(shape) - 1, 0))
        rest = self.random.choice([[-1], [-1], [-1, 2], [2, -1], [1, -1], [-1, 4, 1]])
        return self.node("Reshape", lambda x, _: x.reshape(*x.shape[:kept], *rest), x, [0] * kept + rest)

    def add_reshape_like(self, x, shape):
        like = self.random.choice([name for name in self.pool if self.samples[name].size == math.prod(shape)])
        return self.node("Reshape<allowzero=1>", np.reshape, x, self.shape_of(like))

    def add_unsqueeze(self, x, shape):
        axis = self.random.randint(0, len(shape))
        return len(shape) < 5 and self.node("Unsqueeze", lambda x, _: np.expand_dims(x, axis), x, [axis])

    def add_expand(self, x, shape):
        like = self.shape_of(self.random.choice(self.pool))
        return self.node("Expand", lambda x, s: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(s))), x, like)

    def add_tile(self, x, shape):
        return shape and self.node("Tile", np.tile, x, self.random.choices([1, 1, 2, 3], k=len(shape)))

    def add_concat(self, x, shape):
        axis = self.axis(shape)
        other = self.operand([*shape[:axis], self.random.choice([1, 3, 5, 8]), *shape[axis + 1 :]])
        parts = self.random.choice([(x, other), (other, x), (x, x), (x, other, x), (x, self.random.choice(self.pool))])
        return self.node(f"Concat<axis={axis}>", lambda *parts: np.concatenate(parts, axis), *parts)

    def add_pad(self, x, shape):
        axis, amounts = self.axis(shape), self.random.choices([0, 1, 2, 8, -1], k=2)
        filler = self.dtype.type(self.random.choice([0, 2]))
        return self.node("Pad", lambda x, *_: padded(x, axis, *amounts, filler), x, amounts, filler, [axis])

    def add_gather(self, x, shape):
        axis, picks = self.axis(shape), self.random.choice([0, -1, [0], [0, -1, 0], [[-1, 0], [0, 0]]])
        if self.random.random() < 0.4:
            size = self.node("Gather", lambda shape, i: shape[i], self.shape_of(x), axis)
            picks = self.node("Range", np.arange, 0, size, self.random.choice([1, 2]))
            picks = self.node("Neg", np.negative, picks) if self.random.random() < 0.5 else picks

        def gather(x, picks):
            if picks.size and not x.shape[axis]:
                raise TooLarge  # whether an empty result excuses a bad index is left open
            return x.take(picks, axis)

        return len(shape) < 5 and self.node(f"Gather<axis={axis}>", gather, x, picks)

    def add_arithmetic(self, x, shape):
        op, function = self.random.choice([("Add", np.add)] * 2 + [("Mul", np.multiply), ("Max", np.maximum)])
        if self.random.random() < 0.5:
            other = self.random.choice(self.pool)
        else:
            other = self.operand([self.random.choice([1, n, n]) for n in shape[self.random.randint(0, len(shape)) :]])
        return self.node(op, function, *self.random.sample([x, other], 2))

    def add_size(self, x, shape):
        size = self.node("Size", lambda x: np.int64(x.size), self.random.choice(self.pool))
        size = self.node("Mod", np.mod, size, 3)
        return self.node("Sub", np.subtract, x, self.node("CastLike", lambda n, x: n.astype(x.dtype), size, x))

    def add_relu(self, x, shape):
        return self.node("Relu", lambda x: np.maximum(x, 0), x)

    def add_where(self, x, shape):
        a, b = self.random.choices(self.pool, k=2)
        return self.node("Where", np.where, self.node("Less", np.less, x, a), b, x)

    def add_triangle(self, x, shape):
        return len(shape) > 1 and self.node("Trilu", np.triu, x, self.random.randint(-1, 1))

    def add_reduction(self, x, shape):
        axes, keep = self.random.sample(range(len(shape)), self.axis(shape) + 1), self.random.randint(0, 1)
        least = -np.inf if self.dtype in FLOATS else np.iinfo(self.dtype).min
        op, function, initial = self.random.choice([("Sum", np.add, 0), ("Max", np.maximum, least)])

        def total(x, _):
            wide = x.astype("f8" if x.dtype in FLOATS else "i8")
            return function.reduce(wide, tuple(axes), keepdims=bool(keep), initial=initial).astype(x.dtype)

        result = self.node(f"Reduce{op}<keepdims={keep}>", total, x, axes)
        return self.node("Sub", np.subtract, x, result) if keep and self.random.random() < 0.5 else result

    def add_position(self, x, shape):
        axis = self.axis(shape)
        found = self.node(f"ArgMax<axis={axis}>", lambda x: x.argmax(axis, keepdims=True), x)
        if self.random.random() < 0.5:
            return self.node("CastLike", lambda n, x: n.astype(x.dtype), found, x)
        return self.node(f"GatherElements<axis={axis}>", lambda x, i: np.take_along_axis(x, i, axis), x, found)

    def add_scan(self, x, shape):
        axis, exclusive, reverse = self.axis(shape), self.random.randint(0, 1), self.random.randint(0, 1)

        def running(x, _):
            turned = np.flip(x, axis).astype(float) if reverse else x.astype(float)
            totals = self.apply(lambda: turned.cumsum(axis), []) - turned * exclusive
            return (np.flip(totals, axis) if reverse else totals).astype(x.dtype)

        return self.node(f"CumSum<exclusive={exclusive}, reverse={reverse}>", running, x, axis)

    def add_top(self, x, shape):
        axis, k = self.axis(shape), self.random.choice([1, 2, 3])

        def top(x, _):
            return np.sort(x.astype(float), axis).take(range(k), axis).astype(x.dtype) if x.size else unspecified()

        return self.node(f"TopK<axis={axis}, largest=0>", top, x, [k])

    def add_scatter(self, x, shape):
        axis = self.axis(shape)
        name, combine = self.random.choice([("none", lambda a, b: b), ("add", np.add), ("max", np.maximum)])
        places = self.node("Cast<to=7>", lambda x: x.astype(np.int64), x)
        places = self.node("Clip", np.clip, places, -1, 1)
        op = f'ScatterElements<axis={axis}, reduction="{name}">'
        return self.node(op, lambda *operands: scattered(*operands, axis, combine), x, places, self.add_relu(x, shape))

    def add_border(self, x, shape):
        axis, amounts = self.axis(shape), self.random.choices([0, 1, 2], k=2)
        mode = self.random.choice(["edge", "reflect", "wrap"])

        def continued(x, *_):
            widths = [amounts if i == axis else (0, 0) for i in range(x.ndim)]
            return np.pad(x, widths, mode) if x.size else unspecified()

        return self.node(f'Pad<mode="{mode}">', continued, x, amounts, self.dtype.type(0), [axis])

    def add_einsum(self, x, shape):
        own, other = "abcde"[: len(shape)], self.random.sample(range(len(shape)), self.axis(shape) + 1)
        theirs = "".join(own[axis] for axis in other) + "z"
        result = "".join(self.random.sample(own + "z", self.random.randint(0, len(shape))))
        equation = f"{own},{theirs}->{result}"

        def contracted(a, b):
            if not a.size * b.size:
                unspecified()
            self.apply(lambda: np.einsum(equation, abs(a.astype(float)), abs(b.astype(float))), [])
            return np.einsum(equation, a.astype(float), b.astype(float)).astype(a.dtype)

        return self.node(f'Einsum<equation="{equation}">', contracted, x, self.operand([*(shape[i] for i in other), 2]))

    def add_matmul(self, x, shape):
        self.axis(shape)
        width = self.random.choice([1, 3, 8, 24])
        other = self.random.choice([[shape[-1], width]] * 2 + [[shape[-1]], [*shape[:-2], shape[-1], width], None])
        if other is None:
            return self.node("MatMul", matmul, *self.random.sample([x, self.random.choice(self.pool)], 2))
        return self.node("MatMul", matmul, x, self.operand(other))

    def window(self, rank):
        kernel, strides, dilations = (self.random.choices(c, k=rank) for c in ([1, 2, 3], [1, 1, 2], [1, 1, 2]))
        pads = [self.random.randrange(size) for size in kernel * 2]
        return kernel, (strides, dilations, pads), f"strides={strides}, dilations={dilations}, pads={pads}"

    def add_conv(self, x, shape):
        if not 3 <= len(shape) <= 5 or self.dtype.kind != "f":
            return None
        (kernel, geometry, text), group = self.window(len(shape) - 2), self.random.choice([1, 1, shape[1]])
        w = self.operand([group * self.random.choice([1, 2, 8]), shape[1] // group, *kernel])

        def conv(x, w):
            if 0 in w.shape:
                raise TooLarge
            return convolve(x, w, group, *geometry)

        return self.node(f"Conv<{text}, group={group}>", conv, x, w)

    def add_pool(self, x, shape):
        if len(shape) < 3 or self.dtype.kind != "f":
            return None
        kernel, geometry, text = self.window(len(shape) - 2)
        taps = tuple(range(-len(kernel), 0))
        self.reference_errs = True
        return self.node(
            f"MaxPool<{text}, kernel_shape={kernel}>", lambda x: slide(x, kernel, *geometry, -np.inf).max(taps), x
        )

    def expected(self, feeds):
        """None where the graph is invalid for these shapes."""
        found = {**self.constants, **feeds}

        def value(name):
            if name not in found:
                _, function, operands = self.nodes[name]
                found[name] = self.apply(function, [value(operand) for operand in operands])
            return found[name]

        try:
            return {name: value(name) for name in self.outputs}
        except (ValueError, IndexError):
            return None

    def by_reference(self, feeds):
        """None where onnx.reference cannot tell: it fails on many empty tensors and rare types."""
        if self.reference_errs:
            return None
        try:
            with np.errstate(all="ignore"):
                return ReferenceEvaluator(model(self.text(), **self.constants)).run(None, feeds)
        except Exception:
            return None

    def text(self):
        inputs = ", ".join(declare(name, self.samples[name], shape) for name, shape in self.inputs.items())
        nodes = "\n".join(
            f"{name}{f', {name}_places' * op.startswith('TopK')} = {op}({', '.join(operands)})"
            for name, (op, _, operands) in self.nodes.items()
        )
        return f"({inputs}) => ({', '.join(self.outputs)}) {{\n{nodes}\n}}"

    def check(self, all_sizes=SIZES):
        """Runs every shape in one session, so that plans are reused wherever their guards allow.

        Gives the number of runs that onnx.reference could confirm.
        """
        confirmed = 0
        with cudaep.Session(model(self.text(), **self.constants)) as session:
            for turn, sizes in enumerate(all_sizes):
                try:
                    feeds = {name: self.feed(shape, sizes) for name, shape in self.inputs.items()}
                    expected = self.expected(feeds)
                except TooLarge:
                    continue
                try:
                    results = session.run({name: strided(x, turn) for name, x in feeds.items()})
                except cudaep.InputError:
                    if expected is not None:
                        raise
                    continue
                assert expected is not None, f"not refused at {sizes}"
                for name, result in results.items():
                    np.testing.assert_array_equal(result, expected[name], f"{name} at {sizes}", strict=True)
                if math.prod(sizes) in range(1, 200) and (reference := self.by_reference(feeds)):
                    for (name, result), other in zip(results.items(), reference, strict=True):
                        np.testing.assert_array_equal(result, other, f"{name} at {sizes}, by onnx.reference")
                    confirmed += 1
        return confirmed
