"""`SessionOptions` and `RunOptions`. They remember what they were told, for cudaep or for the real package."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

from cudaep.dtypes import Array
from cudaep.onnxruntime import native
from cudaep.onnxruntime.values import OrtValue


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class _Settings:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"no configuration entry has the key {key!r}.")
        return self._entries[key]

    def _copied_to(self, real: Any) -> Any:
        for setting in fields(self):
            if not setting.name.startswith("_") and (value := getattr(self, setting.name)) != setting.default:
                is_enum = isinstance(setting.default, IntEnum)
                setattr(real, setting.name, type(getattr(real, setting.name))(int(value)) if is_enum else value)
        return real


@dataclass(slots=True, eq=False)
class RunOptions(_Settings):
    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

    def _native(self) -> Any:
        real = self._copied_to(native.original("RunOptions")())
        for entry in self._entries.items():
            real.add_run_config_entry(*entry)
        return real


@dataclass(slots=True, eq=False)
class SessionOptions(_Settings):
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _initializers: dict[str, OrtValue] = field(default_factory=dict)
    _external_initializers: dict[str, OrtValue] = field(default_factory=dict)
    _dimensions: dict[str, int] = field(default_factory=dict)
    _native_calls: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._initializers[name] = value

    def add_external_initializers(self, names: Iterable[str], values: Iterable[OrtValue]) -> None:
        self._external_initializers.update(zip(names, values, strict=True))

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dimensions[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._native_calls.append(("add_free_dimension_override_by_denotation", (denotation, size)))

    def register_custom_ops_library(self, path: str) -> None:
        self._native_calls.append(("register_custom_ops_library", (path,)))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        self._native_calls.append(("add_external_initializers_from_files_in_memory", (names, buffers, lengths)))

    def _arrays(self) -> dict[str, Array]:
        return {name: value.numpy() for name, value in (self._external_initializers | self._initializers).items()}

    def _beyond_cudaep(self) -> list[str]:
        """What a program may rely on, and only the real package does."""
        return [name for name, _ in self._native_calls] + ["optimized_model_filepath"] * bool(
            self.optimized_model_filepath
        )

    def _native(self) -> tuple[Any, object]:
        """And what must outlive its session."""
        real = self._copied_to(native.original("SessionOptions")())
        values = {name: native.original("OrtValue").ortvalue_from_numpy(each) for name, each in self._arrays().items()}
        for entry in self._entries.items():
            real.add_session_config_entry(*entry)
        for name in self._initializers:
            real.add_initializer(name, values[name])
        if external := list(self._external_initializers):
            real.add_external_initializers(external, [values[name] for name in external])
        for dimension in self._dimensions.items():
            real.add_free_dimension_override_by_name(*dimension)
        for method, arguments in self._native_calls:
            getattr(real, method)(*arguments)
        return real, values
