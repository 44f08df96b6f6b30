"""Opens a decoder in this process, which the caller has just started, and prints what it found as JSON.

Imports are inside the functions, since they are part of what is timed.
"""

import json
import resource
import sys
import time
from typing import Any

PROMPT = list(range(1000, 1008))
ONNX_TYPES = {"tensor(float16)": 10, "tensor(bfloat16)": 16}


def _feeds(pasts: dict[str, tuple[int, Any]], head_size: int) -> dict[str, Any]:
    import numpy as np

    ids = np.array([PROMPT])
    empty = {name: np.zeros((1, heads, 0, head_size), dtype) for name, (heads, dtype) in pasts.items()}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **empty}


def _cudaep(path: str, compression: str = "auto") -> Any:
    import cudaep

    return cudaep.Session(path, weight_load="required", weight_compression=compression)


def _cudaep_token(session: Any, head_size: int) -> tuple[int, list[float]]:
    feeds = _feeds({info.name: (info.shape[1], info.dtype) for info in session.inputs[2:]}, head_size)
    logits = session.run(feeds, ["logits"])["logits"][0, -1].astype("f4")
    return int(logits.argmax()), logits[:256].tolist()


def _generator(path: str) -> Any:
    import cudaep

    return cudaep.Generator(path, weight_load="required")


def _generator_token(generator: Any, _: int) -> tuple[int, list[float]]:
    return next(generator.generate(PROMPT, 1)), []


def _ort(path: str) -> Any:
    import onnxruntime as ort

    ort.preload_dlls()
    ort.set_default_logger_severity(3)
    provider = "CUDAExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"}
    session = ort.InferenceSession(path, providers=[provider])
    if session.get_providers()[0] != provider[0]:
        raise RuntimeError("the CUDA provider did not load: install onnxruntime-gpu")
    return session


def _ort_token(session: Any, head_size: int) -> tuple[int, list[float]]:
    from onnxruntime import OrtValue

    kind = ONNX_TYPES[session.get_inputs()[2].type]
    feeds = _feeds({info.name: (info.shape[1], "u2") for info in session.get_inputs()[2:]}, head_size)
    values = {
        name: OrtValue.ortvalue_from_numpy_with_onnx_type(array, kind if array.ndim == 4 else 7)
        for name, array in feeds.items()
    }
    [logits] = session.run_with_ort_values(["logits"], values)
    last = logits.numpy()[0, -1].astype("f4")
    return int(last.argmax()), last[:256].tolist()


ENGINES = {
    "cudaep": (lambda path: _cudaep(path, "off"), _cudaep_token),
    "cudaep-packed": (_cudaep, _cudaep_token),
    "cudaep-generator": (_generator, _generator_token),
    "ort": (_ort, _ort_token),
}


def measure(engine: str, path: str, head_size: int, reopenings: int, cold: bool) -> dict[str, Any]:
    open_model, first_token = ENGINES[engine]
    opened = open_model(path)
    found: dict[str, Any] = {"opened_at": time.time()}
    found["token"], found["logits"] = first_token(opened, head_size)
    found |= {"token_at": time.time(), "peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10}
    found["ready_ms"] = []
    for _ in range(reopenings):
        del opened
        if cold:
            from benchmarks.loading.disk import evict

            evict(f"{path}.data")
        start = time.perf_counter()
        opened = open_model(path)
        found["ready_ms"].append((time.perf_counter() - start) * 1e3)
    if reopenings and first_token(opened, head_size) != (found["token"], found["logits"]):
        raise ArithmeticError("the model gave another answer after it was opened again")
    return found


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))), flush=True)
