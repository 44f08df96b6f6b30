"""Distinct models of one architecture."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

SIGN = 0x8000


def _write(source: Path, folder: Path, seed: int) -> Path:
    folder.mkdir()
    path = Path(shutil.copyfile(source, folder / source.name))
    rng = np.random.default_rng(seed)
    for tensor in filter(uses_external_data, onnx.load(source, load_external_data=False).graph.initializer):
        place = ExternalDataInfo(tensor)
        data = np.fromfile(source.with_name(place.location), np.uint8, place.length, offset=place.offset or 0)
        if tensor.data_type == onnx.TensorProto.FLOAT16 and len(tensor.dims) == 2 and "cache" not in tensor.name:
            matrix = data.view(np.uint16).reshape(tensor.dims)
            matrix ^= rng.integers(2, size=tensor.dims[1], dtype=np.uint16) * SIGN
        (folder / place.location).touch()
        with (folder / place.location).open("r+b") as file:
            file.seek(place.offset or 0)
            file.write(data.data)
    return path


def variants(source: Path, folder: Path, count: int) -> list[Path]:
    """Each has files of its own, in which half of the columns of every float16 matrix have the other sign."""
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda seed: _write(source, folder / str(seed), seed), range(count)))
