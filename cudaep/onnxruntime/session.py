"""`InferenceSession`: a `Session` under ONNX Runtime's names, or the real package's where that is asked for."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cudaep.device.dlpack import Borrowed
from cudaep.device.interface import Device
from cudaep.errors import Error, InputError, ModelError, OptionError, UnsupportedError
from cudaep.graph.model import MemorySource
from cudaep.onnxruntime import native
from cudaep.onnxruntime.binding import IOBinding, value_of
from cudaep.onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
from cudaep.onnxruntime.description import ModelMetadata, NodeArg, metadata_of, node_args
from cudaep.onnxruntime.providers import (
    CPU,
    CUDA,
    OptionList,
    ProviderList,
    Providers,
    asks_for_cuda,
    normalized,
    session_options,
    whole_number,
)
from cudaep.onnxruntime.settings import RunOptions, SessionOptions
from cudaep.onnxruntime.values import OrtValue
from cudaep.options import Options
from cudaep.runtime.arrays import DeviceArray
from cudaep.session import Session

default_options: dict[str, Any] = {}  # from `install`

_NATIVE_KEYWORDS = "disabled_optimizers", "enable_fallback", "read_config_from_model"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def _on_host(array: Any) -> Any:
    if isinstance(array, list):
        return list(map(_on_host, array))
    if isinstance(array, Borrowed | DeviceArray):
        array = value_of(array)
    return array.numpy() if isinstance(array, OrtValue) else array


def _without_unused_nones(feed: object, session: Session) -> dict[str, Any] | None:
    """ONNX Runtime skips them, so programs pass None for inputs that only some models have. None if there are none."""
    if not isinstance(feed, Mapping):
        return None
    names = {info.name for info in session.inputs}
    kept = {name: array for name, array in feed.items() if array is not None or name in names}
    return kept if len(kept) < len(feed) else None


def _refuse_if_terminated(run_options: RunOptions) -> None:
    if run_options.terminate:
        raise native.translated(Error("the run was not started, since its RunOptions has terminate set."))


class InferenceSession:
    """Keywords that are not ONNX Runtime's are options of a `cudaep.Session`, which is then `cudaep_session`."""

    cudaep_session: Session | None = None
    _device: Device | None = None
    _real: Any = None  # the real package's session, and then there is none of cudaep's

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: ProviderList = None,
        provider_options: OptionList = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model cannot be read from a {type(path_or_bytes).__name__}. Pass a path, or bytes.")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(
                f"sess_options is a {type(sess_options).__module__}.{type(sess_options).__name__}, whose settings "
                "cudaep cannot read. Use cudaep.onnxruntime.SessionOptions, and call install() before other imports."
            )
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = sess_options or SessionOptions()
        self._native_keywords = {name: kwargs.pop(name) for name in _NATIVE_KEYWORDS if name in kwargs}
        self._cudaep_defaults, self._cudaep_options = dict(default_options), kwargs
        Options.of(kwargs)
        self.set_providers(providers, provider_options)

    def set_providers(self, providers: ProviderList = None, provider_options: OptionList = None) -> None:
        """Opens the model again. If that fails, the session stays as it was."""
        asked = normalized(providers, provider_options)
        if not asks_for_cuda(asked):
            if not native.is_installed():
                raise OptionError(
                    f"the providers {list(asked)} are for the onnxruntime package, which is not installed. "
                    f"Install it, or put {CUDA!r} first."
                )
            return self._open_native(asked)
        try:
            self._open_cudaep(asked)
        except UnsupportedError as error:
            forbidden = self._sess_options._entries.get("session.disable_cpu_ep_fallback") == "1"
            if forbidden or not int(self._native_keywords.get("enable_fallback", 1)) or not native.is_installed():
                raise native.translated(error) from None
            warnings.warn(f"ONNX Runtime runs this model, since cudaep cannot: {error}", RuntimeWarning, stacklevel=3)
            available = native.original("get_available_providers")()
            self._open_native({name: options for name, options in asked.items() if name in available} or {CPU: {}})
        except Error as error:
            is_missing = isinstance(error, ModelError) and self._model_path and not os.path.exists(self._model_path)
            raise native.translated(error, NoSuchFile if is_missing else None) from error.__cause__

    def _open_cudaep(self, asked: Providers) -> None:
        settings = self._sess_options
        if (self._model_path or "").endswith(".ort") or (self._model_bytes or b"")[4:8] == b"ORTM":
            raise UnsupportedError("the model is in the ORT format. Use the .onnx file that it was converted from.")
        if beyond := settings._beyond_cudaep():
            raise UnsupportedError(f"the session options use {' and '.join(beyond)}.")
        if settings.enable_profiling:
            warnings.warn("enable_profiling has no effect: use cudaep.Trace.", RuntimeWarning, stacklevel=4)
        of_settings = {"initializers": settings._arrays(), "data_folder": settings._entries.get(_DATA_FOLDER)}
        options = self._cudaep_defaults | {name: value for name, value in of_settings.items() if value}
        options |= session_options(asked[CUDA]) | self._cudaep_options
        stream = whole_number(asked[CUDA], "user_compute_stream") or None
        session = Session(self._model_path or self._model_bytes or b"", **options)
        self._providers, self._stream, self._real = asked, stream, None
        self._adopt(session)

    def _adopt(self, session: Session) -> None:
        self.cudaep_session, self._device = session, session._holder.device
        names = [info.name for info in session.outputs]
        self._repeating = names if len(set(names)) < len(names) else None  # a model may list an output twice

    def _open_native(self, asked: Providers) -> None:
        settings, kept = self._sess_options._native()
        model = self._model_path or self._model_bytes
        self._real = native.original("InferenceSession")(model, settings, list(asked.items()), **self._native_keywords)
        self._providers, self._stream, self._kept = asked, None, kept
        self.cudaep_session = self._device = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_real", "_device", "_kept")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _stream=None)  # a stream belongs to its process
        if self.cudaep_session is None:
            self._open_native(self._providers)
        else:
            self._adopt(self.cudaep_session)

    def __getattr__(self, name: str) -> Any:
        """What only the real package's sessions have."""
        if self._real is None or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._real, name)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """NumPy arrays, in the order of `output_names`, or of the model's outputs."""
        if output_names is not None and type(output_names) is not list:
            if isinstance(output_names, str) or not isinstance(output_names, Iterable):
                raise native.invalid(f"output_names must be a list, as in [{output_names!r}], or None for all.")
            output_names = list(output_names)
        if run_options is not None:
            _refuse_if_terminated(run_options)
        if (session := self.cudaep_session) is None:
            feed = {name: _on_host(array) for name, array in input_feed.items()}
            return list(self._real.run(output_names, feed, run_options and run_options._native()))
        try:
            output_names = output_names or self._repeating
            outputs = session.run(input_feed, output_names, None, self._stream)
            arrays = [outputs[name] for name in output_names] if output_names else list(outputs.values())
            if type(arrays[0]) is not np.ndarray:
                session.synchronize()
                arrays = list(map(_on_host, arrays))
        except Error as error:
            if isinstance(error, InputError) and (given := _without_unused_nones(input_feed, session)) is not None:
                return self.run(output_names, given, run_options)
            raise native.translated(error) from error.__cause__
        return arrays

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback` with the outputs, `user_data`, and the error's text or ""."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                outputs, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, problem = [], str(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work, args=(dict(input_feed),), name="cudaep-run").start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """The outputs are on the host."""
        return [OrtValue(array) for array in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise native.invalid("an IOBinding serves only the session that it was made for.")
        if (session := self.cudaep_session) is None:
            return iobinding._run(
                lambda inputs, names, _: dict(zip(names, self.run(names, inputs, run_options), strict=True))
            )
        waits = self._stream is not None
        if run_options is not None:
            _refuse_if_terminated(run_options)
            waits &= run_options._entries.get("disable_synchronize_execution_providers") != "1"
        try:
            iobinding._run(lambda inputs, names, out: session.run(inputs, names, out or None, self._stream))
            if waits:
                session.synchronize()
        except Error as error:
            raise native.translated(error) from error.__cause__

    def _synchronize(self) -> None:
        if self._stream and self.cudaep_session:
            try:
                self.cudaep_session.synchronize()
            except Error as error:
                raise native.translated(error) from error.__cause__

    def get_inputs(self) -> list[NodeArg]:
        if self.cudaep_session is None:
            return list(self._real.get_inputs())
        return node_args(self.cudaep_session.inputs, self._sess_options._dimensions)

    def get_outputs(self) -> list[NodeArg]:
        if self.cudaep_session is None:
            return list(self._real.get_outputs())
        return node_args(self.cudaep_session.outputs, self._sess_options._dimensions)

    def get_overridable_initializers(self) -> list[NodeArg]:
        if self.cudaep_session is None:
            return list(self._real.get_overridable_initializers())
        return node_args(self.cudaep_session._source.model.optional_inputs, {})

    def get_modelmeta(self) -> ModelMetadata:
        if self.cudaep_session is None:
            return self._real.get_modelmeta()  # type: ignore[no-any-return]
        if self._model_bytes is not None:
            return metadata_of(MemorySource(self._model_bytes), len(self._model_bytes))
        file = self.cudaep_session._source.files[0]
        return metadata_of(file, file.size)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options()) if self.cudaep_session else list(self._real.get_providers())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        if self._device is None:
            return dict(self._real.get_provider_options())
        return {CUDA: self._providers[CUDA] | {"device_id": str(self._device.dlpack_device[1])}, CPU: {}}

    def end_profiling(self) -> str:
        return "" if self.cudaep_session else str(self._real.end_profiling())

    def disable_fallback(self) -> None:
        """A session of cudaep's never changes its engine after it has opened."""
        if self._real is not None:
            self._real.disable_fallback()

    def enable_fallback(self) -> None:
        if self._real is not None:
            self._real.enable_fallback()
