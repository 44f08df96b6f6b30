"""The plan from a source, such as a text or a spectrogram, to all that the decoder's steps read of it."""

from typing import Any

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import Array
from cudaep.errors import InputError, UnsupportedError
from cudaep.generation.decoder import Decoder, Wiring
from cudaep.generation.planning import lower
from cudaep.generation.settings import check_prompt
from cudaep.graph.model import Model, TensorInfo
from cudaep.ir import views
from cudaep.ir.values import Input, Value
from cudaep.plan.plan import Plan
from cudaep.plan.sizes import Dim, Trace
from cudaep.plan.traits import Traits
from cudaep.runtime.planner import Planner

MOST_SOURCE_TOKENS = 16384  # as the decoder sees them
_NOMINAL_SIZE = 64


def _refusal(problem: str) -> UnsupportedError:
    return UnsupportedError(f"{problem}. Generator takes encoder-decoders as Optimum exports them.")


def _is_mask(info: TensorInfo) -> bool:
    return "mask" in info.name.lower()


class Encoder:
    """Sources are encoded one at a time, so none is padded, and every mask is all ones."""

    def __init__(self, model: Model, first_step: Model, decoder: Decoder, traits: Traits, tf32: bool) -> None:
        sources = [info for info in model.inputs if not _is_mask(info)]
        if len(sources) != 1 or sources[0].dtype not in dtypes.NUMBERS or len(sources[0].shape or ()) < 2:
            names = [info.name for info in sources]
            raise _refusal(f"the encoder must take one batch of token ids or features besides masks, not {names}")
        self._model, self._first_step, self._decoder = model, first_step, decoder
        self._planners = Planner(model, traits, tf32), Planner(first_step, traits, tf32)
        self._info = info = sources[0]
        assert info.dtype is not None and info.shape is not None
        self._dtype, self._declared = info.dtype, info.shape[1:]
        self._vocabulary = min(Wiring(model).table_rows(info.name), default=np.iinfo(np.int32).max)
        self.takes_tokens = info.dtype in dtypes.INTEGERS

    def checked(self, source: Any, label: str) -> Array:
        """A copy, without its batch axis."""
        if self.takes_tokens:
            array = np.array(check_prompt(source, label, self._vocabulary, MOST_SOURCE_TOKENS), self._dtype)
        else:
            try:
                array = np.asarray(source)
            except (TypeError, ValueError, RuntimeError):
                array = np.asarray(None)
            if array.dtype not in dtypes.FLOATS:
                raise InputError(f"{label} must be a NumPy array of floats, for the encoder's {self._info.name!r}.")
            array = np.array(array[0] if array.shape[: -len(self._declared)] == (1,) else array, self._dtype, order="C")
        pairs = zip(array.shape, self._declared, strict=False)
        if array.ndim != len(self._declared) or any(not n or (isinstance(m, int) and n != m) for n, m in pairs):
            raise InputError(
                f"{label} has the shape {list(array.shape)}, where the encoder's {self._info.name!r} is "
                f"{list(self._declared)} for each source. For several sources, use generate_batch."
            )
        return array

    def nominal(self) -> tuple[int, ...]:
        return tuple(size if isinstance(size, int) else _NOMINAL_SIZE for size in self._declared)

    def varying(self, shape: tuple[int, ...]) -> list[int]:
        return [size for size, declared in zip(shape, self._declared, strict=True) if not isinstance(declared, int)]

    def plan(self, shape: tuple[int, ...], finisher: Planner) -> Plan:
        """Its input is the source, and its outputs are `decoder.memories`. `finisher` knows the faults' nodes."""
        trace = Trace()
        sizes: list[Dim] = [
            size if isinstance(declared, int) else trace.symbol(f"source axis {axis}", size)
            for axis, (size, declared) in enumerate(zip(shape, self._declared, strict=True))
        ]
        source = Input(self._dtype, (1, *sizes), (), "source")
        inputs = {info.name: _ones(info, sizes[0]) if _is_mask(info) else source for info in self._model.inputs}
        states = lower(self._planners[0], inputs)[0]

        def fed(info: TensorInfo) -> Value:
            return _ones(info, states.shape[1]) if _is_mask(info) else _ones(info, 1) if _is_ids(info) else states

        values = {info.name: fed(info) for info in self._first_step.inputs}
        outputs = lower(self._planners[1], values)
        for info, value in zip(self._first_step.outputs, outputs, strict=True):
            values[info.name.replace("present", "past_key_values", 1)] = value
        for memory in self._decoder.memories:
            if memory.name not in values or values[memory.name].dtype != memory.dtype:
                raise _refusal(f"the decoder's first step gives nothing for its {memory.dtype} input {memory.name!r}")
        symbols = [size for size in sizes if not isinstance(size, int)]
        return finisher.finish([values[each.name] for each in self._decoder.memories], ["source"], trace, symbols)


def _is_ids(info: TensorInfo) -> bool:
    return info.dtype in dtypes.INTEGERS


def _ones(info: TensorInfo, length: Dim) -> Value:
    assert info.dtype is not None
    return views.full((1, length) if len(info.shape or ()) != 1 else (length,), 1, info.dtype)
