import subprocess
import sys

import pytest

import cudaep


def test_importing_loads_no_library():
    script = "import sys, cudaep; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "onnx", "cuda.bindings", "nvmath", "cudnn", "cudaep.device"} & set(loaded)


def test_every_public_name_exists_and_every_error_is_ours():
    public = {name: getattr(cudaep, name) for name in dir(cudaep)}
    assert all(issubclass(value, cudaep.Error) for name, value in public.items() if name.endswith("Error"))
    with pytest.raises(AttributeError, match="InferenceSession"):
        _ = cudaep.InferenceSession


def test_numpy_is_imported_only_once_the_driver_is_starting():
    script = "import sys, cudaep; cudaep.Session, cudaep.Generator; print(*sys.modules)"
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
