"""Opens a model in this process, which the caller has just started, calls it once, and prints what it found as JSON.

Imports are inside the functions, since they are part of what is timed.
"""

import json
import os
import pickle
import resource
import sys
import time
from typing import Any, TypeAlias

# The name of an output; each input's ONNX type, NumPy type, shape and bytes; and for each windowed cache, which ONNX
# Runtime only updates in place, its input and output. Reading one imports nothing.
Call: TypeAlias = tuple[str, dict[str, tuple[int, str, tuple[int, ...], bytes]], dict[str, str]]

PROMPT = list(range(1000, 1008))
SAMPLES = 256  # of an output
COUNTS = ("captures", "fallbacks", "kernels_compiled", "loaded_bytes")


def _arrays(call: Call) -> dict[str, Any]:
    import numpy as np

    return {name: np.frombuffer(data, dtype).reshape(shape) for name, (_, dtype, shape, data) in call[1].items()}


def _cudaep(path: str, compression: str = "auto") -> Any:
    import cudaep

    return cudaep.Session(path, weight_load="required", weight_compression=compression)


def _unplanned(path: str) -> Any:
    import shutil

    shutil.rmtree(os.path.join(os.environ["CUDAEP_CACHE_DIR"], "plans"), ignore_errors=True)
    return _cudaep(path, "off")


def _cudaep_result(session: Any, call: Call) -> Any:
    arrays = _arrays(call)
    return session.run({info.name: arrays[info.name].view(info.dtype) for info in session.inputs}, [call[0]])[call[0]]


def _generator(path: str) -> Any:
    import cudaep

    return cudaep.Generator(path, weight_load="required")


def _generator_result(generator: Any, _: Call) -> int:
    return int(next(generator.generate(PROMPT, 1)))


def _ort(path: str) -> Any:
    import onnxruntime as ort

    ort.set_default_logger_severity(3)
    provider = "CUDAExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"}
    session = ort.InferenceSession(path, providers=[provider])
    if session.get_providers()[0] != provider[0]:
        raise RuntimeError("the CUDA provider did not load: install onnxruntime-gpu")
    return session


def _ort_result(session: Any, call: Call) -> Any:
    from onnxruntime import OrtValue

    values = {
        name: OrtValue.ortvalue_from_numpy_with_onnx_type(array, call[1][name][0])
        for name, array in _arrays(call).items()
    }
    if not call[2]:
        return session.run_with_ort_values([call[0]], values)[0].numpy()
    binding = session.io_binding()
    binding.bind_output(call[0])
    for past, present in call[2].items():
        values[past] = OrtValue.ortvalue_from_shape_and_type(call[1][past][2], call[1][past][0], "cuda")
        binding.bind_ortvalue_output(present, values[past])
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy()


ENGINES = {
    "cudaep": (lambda path: _cudaep(path, "off"), _cudaep_result),
    "cudaep-packed": (_cudaep, _cudaep_result),
    "cudaep-unplanned": (_unplanned, _cudaep_result),
    "cudaep-generator": (_generator, _generator_result),
    "ort": (_ort, _ort_result),
}


def summary(result: Any) -> tuple[int, list[float]]:
    """Where the last row is largest, which of logits is the next token, and values from all over the output."""
    if isinstance(result, int):
        return result, []
    values = result.astype("f4")
    return int(values.ravel()[-values.shape[-1] :].argmax()), values.ravel()[:: values.size // SAMPLES | 1].tolist()


def measure(
    engine: str, path: str, call_file: str, reopenings: int = 0, cold: bool = False, fill_cache: bool = False
) -> dict[str, Any]:
    """`fill_cache` stays until the kernels for other sizes are compiled too."""
    open_model, first_result = ENGINES[engine]
    with open(call_file, "rb") as file:
        call = pickle.load(file)
    opened = open_model(path)
    found: dict[str, Any] = {"opened_at": time.time()}
    result = first_result(opened, call)
    found |= {"result_at": time.time(), "peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10}
    found["token"], found["values"] = summary(result)
    if engine != "ort":
        metrics = opened.metrics()
        found["metrics"] = {name: getattr(metrics, name) for name in COUNTS}
    if fill_cache and engine != "ort":
        from cudaep.kernels.compilers import compilers

        compilers.wait()
    found["ready_ms"] = []
    for _ in range(reopenings):
        del opened
        if cold:
            from benchmarks.loading.disk import evict

            evict(f"{path}.data")
        start = time.perf_counter()
        opened = open_model(path)
        found["ready_ms"].append((time.perf_counter() - start) * 1e3)
    if reopenings and summary(first_result(opened, call)) != summary(result):
        raise ArithmeticError("the model gave another answer after it was opened again")
    return found


if __name__ == "__main__":
    print(json.dumps(results := measure(**json.loads(sys.argv[1]))), flush=True)
    if not results.get("metrics", {}).get("kernels_compiled"):  # or its compilers would outlive it
        os._exit(0)  # unloading takes a tenth of a second, which adds up over the models
