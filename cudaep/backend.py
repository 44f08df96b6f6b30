"""ONNX's standard backend interface. The module itself serves as the backend, as ONNX's test runner expects."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from cudaep.device import open_device
from cudaep.errors import DeviceError, InputError, ModelError, OptionError, UnsupportedError, not_accepted
from cudaep.options import default_device
from cudaep.session import Session


def _device_named(name: str) -> str:
    """Plain "CUDA" is the default device, so that $CUDAEP_DEVICE steers ONNX's tools too."""
    if not re.fullmatch(r"cuda(:[0-9]+)?|emulator", name.lower()):
        raise not_accepted("device", name, "'CUDA', 'CUDA:N' or 'emulator'")
    return default_device() if name.lower() == "cuda" else name.lower()


def _fed(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _named(inputs: Any, names: Sequence[str]) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        return {name: _fed(value) for name, value in inputs.items()}
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"{len(values)} inputs were given, where the model has {len(names)}: {list(names)}.")
    return dict(zip(names, map(_fed, values), strict=True))


class Prepared(base.BackendRep):
    """A loaded model. Closing its `session` frees the device's memory at once."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._outputs: Callable[..., tuple[Any, ...]] = base.namedtupledict(
            "Outputs", [info.name for info in session.outputs]
        )

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Inputs are a list in the model's order, a dict, or one array. Outputs are indexed by position or name."""
        results = self.session.run(_named(inputs, [info.name for info in self.session.inputs]), **kwargs)
        return self._outputs(*(results.get(info.name) for info in self.session.outputs))


class Backend(base.Backend):
    """Keywords are a session's options."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            open_device(_device_named(device))
        except (DeviceError, OptionError):
            return False
        return True

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CUDA", **options: Any) -> bool:
        """Whether the model loads."""
        if not cls.supports_device(device):
            return False
        try:
            cls.prepare(model, device, **options).session.close()
        except (UnsupportedError, ModelError):
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CUDA", **options: Any) -> Prepared:
        # ONNX's runner passes a case's tolerances along.
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return Prepared(Session(model, device=_device_named(device), **options))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CUDA", **options: Any) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **options)
        with prepared.session:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CUDA", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """`opset_version` is that of the default domain, and the newest unless given."""
        feeds = {name: np.asarray(x) for name, x in _named(inputs, [name for name in node.input if name]).items()}
        helper = onnx.helper
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for k, x in feeds.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opsets = {node.domain: 1, "": options.pop("opset_version", onnx.defs.onnx_opset_version())}
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()])
        return cls.run_model(model, feeds, device, **options)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
