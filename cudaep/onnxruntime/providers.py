"""Which engine a list of providers asks for, and what the CUDA provider's options mean to cudaep."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from cudaep.errors import OptionError, did_you_mean
from cudaep.options import default_device

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"

Providers: TypeAlias = dict[str, dict[str, str]]  # the options of each, in order of preference
ProviderList: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None
OptionList: TypeAlias = Sequence[Mapping[str, Any]] | None

_NO_LIMIT = 2**63 - 1  # ONNX Runtime's default is the largest size_t, and 0 stands for that
_HEEDED = "device_id", "gpu_mem_limit", "use_tf32", "user_compute_stream"
# They tune what cudaep decides by itself.
_WITHOUT_EFFECT = (
    *("arena_extend_strategy", "do_copy_in_default_stream", "enable_cuda_graph", "enable_cudnn", "fuse_conv_bias"),
    *("cudnn_conv_algo_search", "cudnn_conv_use_max_workspace", "cudnn_conv1d_pad_to_nc1d", "prefer_nhwc"),
    *("enable_skip_layer_norm_strict_mode", "has_user_compute_stream", "sdpa_kernel", "use_ep_level_unified_stream"),
    *("gpu_external_alloc", "gpu_external_free", "gpu_external_empty_cache"),
    *("tunable_op_enable", "tunable_op_tuning_enable", "tunable_op_max_tuning_duration_ms"),
)


def normalized(providers: ProviderList, provider_options: OptionList) -> Providers:
    """With no providers named, the GPU is meant."""
    if isinstance(providers, str):
        raise OptionError(f"providers={providers!r} is not accepted: put it in a list.")
    entries: Sequence[Any] = providers or [CUDA]
    if providers and provider_options is not None:
        if isinstance(provider_options, Mapping) or len(provider_options) != len(providers):
            raise OptionError("provider_options must be a list with a dict for each of providers.")
        entries = list(zip(providers, provider_options, strict=True))
    found: Providers = {}
    for entry in entries:
        match (entry, {}) if isinstance(entry, str) else entry:
            case (str(name), Mapping() as options):
                found.setdefault(name, {str(key): str(value) for key, value in options.items()})
            case _:
                raise OptionError(f"the provider {entry!r} is not accepted: use a name, or a name and a dict.")
    return found


def asks_for_cuda(providers: Providers) -> bool:
    """The CPU provider takes every node, so none that follows it gets any."""
    return next((name for name in providers if name in (CUDA, CPU)), None) == CUDA


def device_of(device_id: int) -> str:
    """As the `device` option spells it. The emulator stands in for every GPU, where it is the default."""
    return "emulator" if default_device().strip().lower() == "emulator" else f"cuda:{device_id}"


def whole_number(given: Mapping[str, str], key: str) -> int:
    """0 where the option is not given."""
    text = {"true": "1", "false": "0"}.get(given.get(key, "0").lower(), given.get(key, "0"))
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise OptionError(f"the provider option {key}={text!r} is not accepted: use a whole number.")
    return int(text)


def session_options(given: Mapping[str, str]) -> dict[str, Any]:
    """Those of a `Session` that the CUDA provider's options set."""
    for key in given:
        if key not in _HEEDED + _WITHOUT_EFFECT:
            raise OptionError(f"{CUDA} has no option {key!r}.{did_you_mean(key, _HEEDED + _WITHOUT_EFFECT)}")
    options: dict[str, Any] = {}
    if "device_id" in given:
        options["device"] = device_of(whole_number(given, "device_id"))
    if "use_tf32" in given:
        options["allow_tf32"] = bool(whole_number(given, "use_tf32"))
    limit = given.get("gpu_mem_limit", "")
    if limit and (not limit.isdigit() or 0 < whole_number(given, "gpu_mem_limit") < _NO_LIMIT):
        options["memory_limit"] = limit
    return options
