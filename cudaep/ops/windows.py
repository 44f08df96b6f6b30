"""The geometry of a sliding window, which convolution and pooling share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from cudaep.errors import InputError, ModelError
from cudaep.ir import views
from cudaep.ir.values import Value
from cudaep.ops.attributes import Pads, Steps
from cudaep.plan.sizes import Dim, Shape, ceil_div, hints, maximum

AutoPad: TypeAlias = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


@dataclass(frozen=True, eq=False)
class Windows:
    """Each field has one entry per spatial axis."""

    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    counts: Shape

    def padded(self, x: Value, filler: Value) -> Value:
        for axis, (before, after) in enumerate(zip(self.before, self.after, strict=True), 2):
            x = views.pad(x, axis, before, after, filler)
        return x

    def slide(self, padded: Value, filler: Value) -> Value:
        """[batch, channels, *counts, *kernel]. `filler` stands where a last window hangs over the padding."""
        for i, (count, size) in enumerate(zip(self.counts, self.kernel, strict=True)):
            reach = (count - 1) * self.strides[i] + (size - 1) * self.dilations[i] + 1
            padded = views.pad(padded, 2 + i, 0, reach - padded.shape[2 + i], filler)
        sources = [(0, 1), (1, 1), *enumerate(self.strides, 2), *enumerate(self.dilations, 2)]
        return views.view(padded, (*padded.shape[:2], *self.counts, *self.kernel), sources)


def checked_steps(
    x: Value,
    kernel: Sequence[Dim],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """The strides, dilations and pads, with their defaults."""
    rank = len(kernel)
    if x.rank != rank + 2:
        raise InputError(f"a window of {rank} axes does not fit the shape {hints(x.shape)}")
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        raise ModelError(f"its strides, dilations and pads do not fit a window of {rank} axes")
    if any(size < 1 for size in kernel):
        raise InputError(f"a window of {hints(kernel)} is empty")
    return tuple(strides), tuple(dilations), (0,) * 2 * rank if auto_pad == "VALID" else tuple(pads)


def windows(
    x: Value,
    kernel: Sequence[Dim],
    *,
    strides: Steps = None,
    dilations: Steps = None,
    pads: Pads = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
) -> Windows:
    """Its keywords are the attributes of the operators that slide a window."""
    strides, dilations, pads = checked_steps(x, kernel, strides, dilations, pads, auto_pad)
    befores, afters, counts = [], [], []
    for i, size in enumerate(x.shape[2:]):
        span, stride = (kernel[i] - 1) * dilations[i] + 1, strides[i]
        before: Dim = pads[i]
        after: Dim = pads[len(kernel) + i]
        if auto_pad.startswith("SAME"):
            total = maximum((ceil_div(size, stride) - 1) * stride + span - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        room = size + before + after - span
        count = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
        if ceil_mode and (count - 1) * stride >= size + before:
            count -= 1  # a window may not start in the trailing padding
        if count < 1:
            raise InputError(f"a window of {hints(kernel)} is larger than the padded shape {hints(x.shape)}")
        befores.append(before)
        afters.append(after)
        counts.append(count)
    return Windows(tuple(kernel), tuple(strides), tuple(dilations), tuple(befores), tuple(afters), tuple(counts))
