import os
import subprocess
import sys

import pytest

from cudaep.device import open_device
from cudaep.errors import DeviceError


def last_line_of_error(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | environment
    )
    return result.stderr.splitlines()[-1]


def test_no_driver_or_no_gpu_names_the_remedy():
    line = last_line_of_error("import cudaep.device as d; d.open_device('cuda')", CUDA_VISIBLE_DEVICES="")
    assert line.startswith("cudaep.errors.DeviceError: The NVIDIA driver")
    assert 'device="emulator"' in line
    assert "CUDAEP_DEVICE=emulator" in line


def test_bindings_of_another_cuda_are_refused():
    line = last_line_of_error(
        "import cuda.bindings as b; b.__version__ = '11.8.0'; import cudaep.device as d; d.open_device('cuda')"
    )
    assert line.startswith("cudaep.errors.DeviceError")
    assert "cuda-bindings 11.8.0 is installed" in line


@pytest.mark.gpu
def test_absent_ordinal():
    with pytest.raises(DeviceError, match="There is no cuda:999"):
        open_device("cuda:999")


@pytest.mark.gpu
def test_forked_child_is_told_to_spawn():
    line = last_line_of_error(
        "import os, cudaep.device as d; stream = d.open_device('cuda').stream()\n"
        "os.wait() if os.fork() else stream.wait()",
        PYTHONWARNINGS="ignore",  # the parent's warning about the fork can come after the child's error
    )
    assert "spawn" in line
