"""From the path that a user gives to the .onnx file that it means."""

import glob
import os

from cudaep.errors import ModelError

USUAL_NAMES = ("model.onnx", "onnx/model.onnx")


def absolute(path: str | os.PathLike[str]) -> str:
    """Leaves `..` in place: after a symbolic link, removing it would name another file."""
    name = os.fsdecode(path)
    if name.startswith("~"):
        name = os.path.expanduser(name)
    return name if name.startswith("/") else f"{os.getcwd()}/{name}"


def model_in(folder: str) -> str:
    for name in USUAL_NAMES:
        if os.path.lexists(path := os.path.join(folder, name)):
            return path
    names = sorted(name for pattern in ("*.onnx", "onnx/*.onnx") for name in glob.glob(pattern, root_dir=folder))
    if not names:
        raise ModelError(f"the folder {folder} holds no .onnx file. Pass the path of the model's file.")
    if len(names) > 1:
        raise ModelError(f"the folder {folder} holds several models: {', '.join(names)}. Pass the path of one.")
    return os.path.join(folder, names[0])
