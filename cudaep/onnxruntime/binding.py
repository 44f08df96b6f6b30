"""`IOBinding`: a call's arrays, named ahead of it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cudaep.device import open_device
from cudaep.device.dlpack import Borrowed, view
from cudaep.device.interface import Device
from cudaep.dtypes import Array
from cudaep.onnxruntime.native import invalid
from cudaep.onnxruntime.providers import device_of
from cudaep.onnxruntime.values import Foreign, OrtValue, dtype_of, host_array, is_cuda
from cudaep.runtime.arrays import DeviceArray, checked_shape
from cudaep.runtime.feeds import unknown_name

if TYPE_CHECKING:
    from cudaep.onnxruntime.session import InferenceSession

UPLOADED_BYTES = 256 << 10  # a smaller host input costs a call less than its upload would, and may decide shapes


def value_of(array: Array | DeviceArray | Borrowed) -> OrtValue:
    if not isinstance(array, Borrowed):
        return OrtValue(array)
    device = open_device(device_of(array.device[1]))
    return OrtValue(DeviceArray(device, Foreign(array.address, array), array.shape, array.dtype))


def _array_of(value: OrtValue) -> Array | Borrowed:
    """As a call takes it at the least cost."""
    if not isinstance(value, OrtValue):
        raise invalid(f"a {type(value).__module__}.{type(value).__name__} is not an OrtValue of cudaep.onnxruntime.")
    if not isinstance(array := value._array, DeviceArray):
        return array
    return view(array, array.address, array.shape, array.dtype, array.__dlpack_device__())


class IOBinding:
    """Bindings last until they are replaced or cleared. Host inputs are copied when they are bound."""

    def __init__(self, session: "InferenceSession") -> None:
        self._session = session
        self._input_names = {arg.name for arg in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._output_names = {arg.name for arg in session.get_outputs()}
        self._devices: dict[int, Device] = {}
        self._inputs: dict[str, Array | Borrowed] = {}
        self._outputs: dict[str, Array | Borrowed | str] = {}  # where each goes; or for a new one, "cpu" or a device
        self._results: dict[str, Any] = {}

    def _device(self, device_id: int) -> Device:
        if device_id not in self._devices:
            self._devices[device_id] = open_device(device_of(device_id))
        return self._devices[device_id]

    def _at(
        self, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], address: int
    ) -> Array | Borrowed:
        if is_cuda(device_type):
            place = self._device(device_id).dlpack_device
            return view(None, address, checked_shape(shape), dtype_of(element_type), place)
        return host_array(address, checked_shape(shape), dtype_of(element_type))

    def _bind_input(self, name: str, array: Array | Borrowed) -> None:
        if name not in self._input_names:
            raise invalid(unknown_name("input", name, sorted(self._input_names)))
        if not isinstance(array, Borrowed) and (device := self._session._device):
            large = array.nbytes >= UPLOADED_BYTES
            array = _array_of(OrtValue(DeviceArray.from_numpy(array, device.name))) if large else array.copy()
        self._inputs[name] = array

    def _bind_output(self, name: str, target: Array | Borrowed | str) -> None:
        if name not in self._output_names:
            raise invalid(unknown_name("output", name, sorted(self._output_names)))
        self._outputs[name] = target
        self._results.pop(name, None)

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._bind_input(name, np.asarray(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._bind_input(name, self._at(device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, _array_of(ortvalue))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._bind_output(name, self._device(device_id).name if is_cuda(device_type) else "cpu")
        elif element_type is None or shape is None:
            raise invalid(f"output {name!r} is bound to an address, so it needs an element_type and a shape.")
        else:
            self._bind_output(name, self._at(device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_output(name, _array_of(ortvalue))

    def synchronize_inputs(self) -> None:
        """Waits for all work on the device, whichever stream writes the inputs."""
        if device := self._session._device:
            device.wait()

    def synchronize_outputs(self) -> None:
        self._session._synchronize()

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        arrays: dict[str, Any] = self._outputs | self._results
        if missing := [name for name, array in arrays.items() if isinstance(array, str)]:
            raise invalid(f"output {missing[0]!r} has no value yet. Call run_with_iobinding first.")
        return [value_of(array) for array in arrays.values()]

    def copy_outputs_to_cpu(self) -> list[Array]:
        values = self.get_outputs()
        return [value.numpy().copy() if value.device_name() == "cpu" else value.numpy() for value in values]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, {}

    def _run(self, run: Callable[[dict[str, Any], list[str], dict[str, Borrowed]], dict[str, Any]]) -> None:
        """`run` takes the inputs, the outputs' names and the arrays to write. It may leave those to this."""
        if not self._outputs:
            raise invalid("no output is bound. Call bind_output first.")
        out = {name: target for name, target in self._outputs.items() if type(target) is Borrowed}
        self._results = {}
        results = run(self._inputs, list(self._outputs), out)
        for name, target in self._outputs.items():
            if (result := results[name]) is not target:
                self._results[name] = self._delivered(name, result, target)

    @staticmethod
    def _delivered(name: str, result: Array | DeviceArray, target: Array | Borrowed | str) -> Any:
        if isinstance(target, str):
            if target == "cpu":
                return OrtValue(result).numpy()
            return result if isinstance(result, DeviceArray) else DeviceArray.from_numpy(result, target)
        if (result.dtype, result.shape) != (target.dtype, target.shape):
            raise invalid(
                f"output {name!r} is bound to {target.dtype} {list(target.shape)}, "
                f"but it is {result.dtype} {list(result.shape)}."
            )
        value_of(target).update_inplace(OrtValue(result))
        return target
