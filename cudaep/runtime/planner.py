"""From a model and example shapes to a plan. It needs no device, only its traits.

The operators and the scheduler are imported on first use, since a start from stored plans needs neither.
"""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from cudaep import dtypes, watch
from cudaep.cancellation import checkpoint
from cudaep.dtypes import Array
from cudaep.errors import InputError, ModelError, UnsupportedError
from cudaep.graph.model import Model, TensorInfo
from cudaep.ir import views
from cudaep.ir.fold import NeedsHostValues, known
from cudaep.ir.needs import NeedsSeams
from cudaep.ir.values import Input, Value
from cudaep.kernels.recall import recalling
from cudaep.plan.collector import rarely_collecting
from cudaep.plan.faults import Faults
from cudaep.plan.placement import place
from cudaep.plan.plan import SCRATCH, Plan
from cudaep.plan.sizes import LARGEST, Size, Trace
from cudaep.plan.steps import Address, Step
from cudaep.plan.traits import Traits
from cudaep.runtime.feeds import shared_name

if TYPE_CHECKING:
    from cudaep.fusion.constant_products import Computed
    from cudaep.ops.lower import Lowering

_PAST = "past_sequence_length"  # as Optimum and the onnxruntime-genai builder name it
_SAMPLES = 16_000


@dataclass(frozen=True)
class Example:
    """An input's shape, and its contents if they decide other shapes."""

    shape: tuple[int, ...]
    contents: Array | None = None
    updated_by: int | None = None  # the output that the caller has bound to its memory


def _symbol(info: TensorInfo, axis: int) -> str:
    return shared_name(info.shape[axis] if info.shape else None) or f"{info.name}.shape[{axis}]"


def nominal_shape(info: TensorInfo, expected: Mapping[str, int] = MappingProxyType({})) -> tuple[int, ...]:
    """A shape to try the model with before any call. `expected` has the sizes of some symbols."""
    declared = (None, None) if info.shape is None else info.shape
    # Latents and volumes of a picture's size would reserve more than any real call needs.
    picture = len(declared) == 4 and (3 in declared or not any(isinstance(n, int) for n in declared))
    usual = [2, *[224 if picture else 64] * len(declared)]
    if picture and 3 not in declared:
        usual = [3 if "channel" in str(name) else size for name, size in zip(declared, usual, strict=False)]
    return tuple(n if isinstance(n, int) else expected.get(_symbol(info, i), usual[i]) for i, n in enumerate(declared))


class Planner:
    def __init__(
        self,
        model: Model,
        traits: Traits,
        tf32: bool,
        pack: Callable[[list[Step]], list[Step]] = list,
        fallback: bool = False,
    ) -> None:
        self._pack, self._fallback = pack, fallback
        self.faults = Faults()
        self._model, self._traits, self._tf32 = model, traits, tf32
        self.settings = traits, tf32, fallback  # all that it goes by, besides the model and the packing
        self.finished = 0  # how often it has set about a plan's steps
        self._computed: Computed = {}
        self._constants: dict[str, Value] | None = None

    def nominal(
        self, expected: Mapping[str, int] = MappingProxyType({}), switches: Container[str] = ()
    ) -> list[Example]:
        """The inputs named in `switches` choose branches, and are False."""
        examples = []
        for info in self._model.inputs:
            if info.dtype not in dtypes.STORED:
                raise NeedsSeams(
                    f"input {info.name!r} is {'no tensor' if info.dtype is None else info.dtype}, "
                    "where tensors of numbers and booleans are supported."
                )
            shape = nominal_shape(info, expected)
            examples.append(Example(shape, np.zeros(shape, info.dtype) if info.name in switches else None))
        return examples

    def try_out(self) -> tuple[list[Example], Plan] | None:
        """Refuses a model that cannot run. Gives the nominal shapes and their plan, unless those do not suit it."""
        # A decoder's first call has an empty past, which is a plan of its own.
        decoder = any(_PAST in (info.shape or ()) for info in self._model.inputs)
        guesses = [{_PAST: 0}, {}] if decoder else [{}]
        # Sound passes through strided windows, which need far more samples than a text has tokens.
        waves = [info for info in self._model.inputs if info.dtype in dtypes.FLOATS and len(info.shape or ()) in (2, 3)]
        if waves and any(node.op in ("Conv", "STFT") for node in self._model.nodes):
            guesses.append({_symbol(info, len(info.shape or ()) - 1): _SAMPLES for info in waves})
        with suppress(NeedsHostValues):
            return next(filter(None, map(self._try_out, guesses)), None)
        return None

    def _try_out(self, sizes: dict[str, int]) -> tuple[list[Example], Plan] | None:
        trace = Trace(expected=sizes)
        switches: set[str] = set()
        while True:
            expected = trace.expected
            examples, trace = self.nominal(expected, switches), Trace(expected=dict(expected))
            try:
                return examples, self.plan(examples, trace)
            except NeedsHostValues as request:
                if any(info.name in request.names and info.dtype != dtypes.BOOL for info in self._model.inputs):
                    raise
                switches |= request.names
            except InputError as error:
                if len(trace.expected) > len(expected):
                    continue
                pairs = zip(examples, self._model.inputs, strict=True)
                if not switches and all(example.shape == info.shape for example, info in pairs):
                    raise ModelError(str(error)) from None
                return None

    def pattern(self, examples: Sequence[Example]) -> tuple[Hashable, list[int]]:
        """What a plan fixes of the examples, and the values that its symbols would have."""
        values: list[int] = []

        def symbol(_: str, value: int) -> str:
            values.append(value)
            return str(len(values))

        inputs = self._abstract(examples, symbol)
        fixed = zip(inputs, examples, strict=True)
        return tuple((shape, cells and repr(cells), example.updated_by) for (shape, cells), example in fixed), values

    def _abstract(
        self, examples: Sequence[Example], symbol: Callable[[str, int], Any]
    ) -> list[tuple[tuple[Any, ...], tuple[Any, ...] | None]]:
        """Each input's shape and contents, with a symbol wherever there is a positive integer that may vary."""
        named: dict[tuple[str, int], Any] = {}  # axes of one name may differ after all
        inputs = []
        for info, example in zip(self._model.inputs, examples, strict=True):
            shape, cells = list(example.shape), None
            if example.contents is not None:
                varies = info.dtype in (dtypes.INT32, dtypes.INT64)
                cells = tuple(
                    symbol(f"{info.name}[{i}]", cell) if varies and 0 < cell < LARGEST else cell
                    for i, cell in enumerate(example.contents.reshape(-1).tolist())
                )
            else:
                for axis, declared in enumerate(info.shape or [None] * len(shape)):
                    if shape[axis] and not isinstance(declared, int):
                        key = _symbol(info, axis), shape[axis]
                        if key not in named:
                            named[key] = symbol(*key)
                        shape[axis] = named[key]
            inputs.append((tuple(shape), cells))
        return inputs

    @rarely_collecting()
    def plan(self, examples: Sequence[Example], trace: Trace | None = None) -> Plan:
        trace = trace or Trace()
        symbols: list[Size] = []

        def symbol(name: str, value: int) -> Size:
            symbols.append(trace.symbol(name, value))
            return symbols[-1]

        inputs: dict[str, Value] = {}
        abstract = self._abstract(examples, symbol)
        for info, example, (shape, cells) in zip(self._model.inputs, examples, abstract, strict=True):
            assert info.dtype is not None
            value: Value = Input(info.dtype, shape, (), info.name, updated_by=example.updated_by)
            if value.empty:
                value = views.full(shape, 0, info.dtype)
            elif cells is not None:
                value = known(np.array(cells, object).reshape(shape), info.dtype)
            inputs[info.name] = value
        with watch.span("host", "make a plan"):
            plan = self.finish(self.lower(inputs), list(inputs), trace, symbols)
        axes = [
            [
                (index, axis)
                for index, (shape, _) in enumerate(abstract)
                for axis, size in enumerate(shape)
                if size is own
            ]
            for own in symbols
        ]
        return replace(plan, lone_axes={index: found[0] for index, found in enumerate(axes) if len(found) == 1})

    def lower(self, inputs: Mapping[str, Value]) -> list[Value]:
        return self.lowering(inputs).outputs()

    def lowering(self, inputs: Mapping[str, Value]) -> "Lowering":
        from cudaep.ops.lower import Lowering, lower_constants

        if self._constants is None:
            self._constants = lower_constants(self._model)
        return Lowering(self._model, self._constants, inputs, self._fallback)

    @rarely_collecting()
    @recalling()
    def finish(self, outputs: list[Value], input_names: Sequence[str], trace: Trace, symbols: Sequence[Size]) -> Plan:
        from cudaep.fusion import fuse
        from cudaep.schedule.schedule import schedule

        self.finished += 1
        try:
            outputs = fuse(outputs, self._traits, self._computed)
            steps, in_place, updated = schedule(
                outputs, input_names, self._traits, self._tf32, self.faults, self._model.is_decoder
            )
        except RecursionError:
            raise UnsupportedError("the model has hundreds of nodes in a row that only rearrange a tensor.") from None
        checkpoint()
        steps = self._pack(steps)
        offsets, scratch_bytes = place(steps, in_place)
        homes = {buffer: Address(SCRATCH, offset) for buffer, offset in offsets.items()}
        homes |= {buffer: Address(output) for buffer, output in in_place.items()}
        shapes = tuple((value.dtype, value.shape) for value in outputs)
        return Plan(tuple(symbols), tuple(trace.guards.values()), tuple(steps), shapes, homes, scratch_bytes, updated)
