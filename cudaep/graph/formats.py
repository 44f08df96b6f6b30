"""Names the files that are mistaken for ONNX models, by their first bytes."""

import re

from cudaep.errors import ModelError
from cudaep.graph.model import Source

_EXPORT = "Export the model to ONNX."
_LOOKALIKES = (
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", "an HTML or XML page", "Download the raw file."),
    (rb"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint", "Unpack it, or export the model to ONNX."),
    (rb"\x80[\x02-\x05]", "a pickle, such as a PyTorch checkpoint", _EXPORT),
    (rb"\x1f\x8b", "a gzip archive", "Unpack it."),
    (rb".{4}\0{4}\{", "a safetensors file, which holds weights and no graph", _EXPORT),
    (rb".{4}ORTM", "ONNX Runtime's ORT format", "Use the .onnx file that it was converted from."),
    (rb".{4}TFL3", "a TensorFlow Lite model", _EXPORT),
    (rb"GGUF", "a GGUF file", _EXPORT),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", _EXPORT),
    (rb'\s*\{\s*"', "JSON", "Pass the .onnx file."),
)


def _head(source: Source, size: int) -> bytes:
    head = bytearray(min(size, 64))
    source.read_into(memoryview(head), 0)
    return bytes(head)


def refuse_lfs_pointer(source: Source, size: int, label: str) -> None:
    if _head(source, size).startswith(b"version https://git-lfs"):
        raise ModelError(f"{label} is a Git LFS pointer, and not the file itself. Run `git lfs pull` to fetch it.")


def not_onnx(source: Source, size: int, label: str) -> ModelError:
    """The error for bytes that did not parse as a model."""
    head = _head(source, size)
    if not head:
        return ModelError(f"{label} is empty. Download or export the model again.")
    for pattern, kind, remedy in _LOOKALIKES:
        if re.match(pattern, head, re.DOTALL):
            return ModelError(f"{label} is not an ONNX model: it looks like {kind}. {remedy}")
    if re.match(rb"\x08[\x01-\x1f]", head):  # a model begins with its IR version
        return ModelError(f"{label} begins as an ONNX model, but is truncated or damaged. Download or export it again.")
    return ModelError(f"{label} is not an ONNX model. Pass a binary .onnx file.")
