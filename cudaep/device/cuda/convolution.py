"""Convolution steps, through cuDNN's frontend. Callers make the device's context current."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from cudaep import dtypes
from cudaep.device.interface import Registers
from cudaep.dtypes import DType
from cudaep.errors import DeviceError
from cudaep.plan.layout import channels_last
from cudaep.plan.steps import Convolution, Operand

CACHED_PLANS = 4096
_X, _W, _OUT, _BIAS, _RESIDUAL = range(1, 6)
_TYPES = {dtypes.FLOAT16: "HALF", dtypes.BFLOAT16: "BFLOAT16", dtypes.FLOAT32: "FLOAT", dtypes.FLOAT64: "DOUBLE"}


@dataclass(frozen=True)
class _Form:
    """What all shapes of one step have in common."""

    dtype: DType
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    bias: bool
    residual: bool
    relu: bool
    tf32: bool


class Convolutions:
    """One handle for the device. It holds the stream, so a lock covers each use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cudnn: Any = None
        self._handle: Any = None
        self.plan = functools.lru_cache(CACHED_PLANS)(self._build)

    def _start(self) -> None:
        """That takes long, so it waits for the first step that is not skipped."""
        try:
            load_nvidia_dynamic_lib("cudnn")
            import cudnn
        except (DynamicLibNotFoundError, ImportError, OSError) as error:
            raise DeviceError(
                f"convolution needs cuDNN, which did not load: {error}\nReinstall cudaep with its dependencies."
            ) from error
        self._cudnn = cudnn
        with self._calling("starting"):
            self._handle = self._handle or cudnn.create_handle()

    def prepare(self, step: Convolution, register: Callable[[Operand], int]) -> "PreparedConvolution":
        return PreparedConvolution(self, step, register)

    @contextmanager
    def _calling(self, task: str) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (self._cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
            raise DeviceError(f"cuDNN failed in {task}: {error}") from error

    def execute(self, plan: Any, stream: int, addresses: dict[int, int], workspace: int) -> None:
        with self._calling("a convolution"):
            self._cudnn.set_stream(self._handle, stream)
            plan.execute(addresses, workspace, self._handle)

    def _build(self, form: _Form, sizes: tuple[int, ...]) -> Any:
        """The heuristic's first choice. Timing the candidates would let the bits differ between processes."""
        if self._handle is None:
            self._start()
        cudnn, spatial = self._cudnn, len(form.strides)
        rank = spatial + 2
        x, w, out = (list(sizes[i * rank : (i + 1) * rank]) for i in range(3))
        *pads, workspace_bytes = sizes[3 * rank :]
        wide = getattr(cudnn.data_type, _TYPES[dtypes.widened(form.dtype)])
        with self._calling(f"planning a {form.dtype} convolution of {x} by {w}"):
            graph = cudnn.pygraph(
                io_data_type=getattr(cudnn.data_type, _TYPES[form.dtype]),
                intermediate_data_type=wide,
                compute_data_type=wide,
                handle=self._handle,
            )

            def tensor(uid: int, shape: list[int]) -> Any:
                return graph.tensor(dim=shape, stride=_strides(shape), uid=uid)

            result = graph.conv_fprop(
                tensor(_X, x),
                tensor(_W, w),
                pre_padding=pads[:spatial],
                post_padding=pads[spatial:],
                stride=list(form.strides),
                dilation=list(form.dilations),
            )
            # Residual, bias, activation: the order that the precompiled engines match.
            if form.residual:
                result = graph.add(result, tensor(_RESIDUAL, out))
            if form.bias:
                result = graph.bias(result, tensor(_BIAS, [1, out[1], *[1] * spatial]))
            if form.relu:
                result = graph.relu(result)
            result.set_output(True).set_dim(out).set_stride(_strides(out)).set_uid(_OUT)
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            # Transforms spread one NaN over its neighbours, and are less exact.
            unwanted = ["NONDETERMINISTIC", "DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "FFT", "WINOGRAD"]
            if form.dtype == dtypes.FLOAT32 and not form.tf32:
                unwanted.append("TENSOR_CORE")
            graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in unwanted])
            graph.deselect_workspace_greater_than(workspace_bytes)
            graph.check_support()
            graph.build_plans()
        return graph


def _strides(shape: list[int]) -> list[int]:
    """Channels last. cuDNN tells the layout from the strides, so axes of size 1 have one too."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(channels_last(len(shape))):
        strides[axis], step = step, step * shape[axis]
    return strides


class PreparedConvolution:
    def __init__(self, owner: Convolutions, step: Convolution, register: Callable[[Operand], int]) -> None:
        self._owner = owner
        self._form = _Form(
            step.dtype, step.strides, step.dilations, bool(step.bias), bool(step.residual), step.relu, step.tf32
        )
        sizes = (*step.x_shape, *step.w_shape, *step.out_shape, *step.pads_before, *step.pads_after)
        self._sizes = [register(size) for size in (*sizes, step.workspace_bytes)]
        tensors = {_X: step.x, _W: step.w, _OUT: step.out, _BIAS: step.bias, _RESIDUAL: step.residual}
        self._addresses = {uid: register(address) for uid, address in tensors.items() if address}
        self._workspace = register(step.workspace)

    def build(self, registers: Registers) -> object:
        """None where the step is skipped."""
        if not registers.item(self._sizes[0]):
            return None
        return self._owner.plan(self._form, tuple(registers[self._sizes].tolist()))

    def launch(self, stream: int, registers: Registers) -> None:
        if (plan := self.build(registers)) is not None:
            addresses = {uid: registers.item(index) for uid, index in self._addresses.items()}
            self._owner.execute(plan, stream, addresses, registers.item(self._workspace))
