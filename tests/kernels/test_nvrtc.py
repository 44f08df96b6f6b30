import sys
import threading

import pytest

from cudaep.errors import CompileError, DeviceError
from cudaep.kernels import nvrtc
from cudaep.kernels.nvrtc import compile_kernels
from cudaep.plan.steps import Kernel


def narrowing(name, to):
    source = f"""#include "primitives.cuh"
        extern "C" __global__ void {name}({to}* out, const f32* x) {{
            start_next_kernel();
            wait_for_inputs();
            *(f32*)dynamic_shared() = shuffle_xor(*x, 1);
            store<8>(out, narrow<{to}>(load<8>(x).v));
        }}"""
    return Kernel(name, source)


@pytest.mark.parametrize("arch", [75, 80, 89, 90, 120])
def test_kernels_compile_once_for_each_gpu(arch, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAEP_CACHE_DIR", str(tmp_path))
    kernels = [narrowing("to_half", "f16"), narrowing("to_brain", "bf16")]
    cubins, compiled = compile_kernels(kernels, arch)
    assert compiled == 2
    for kernel, cubin in zip(kernels, cubins, strict=True):
        assert cubin.startswith(b"\x7fELF") and kernel.name.encode() in cubin
    assert compile_kernels(kernels, arch) == (cubins, 0)
    assert compile_kernels(kernels[:1], 86)[1] == 1


@pytest.mark.parametrize("executable", [sys.executable, "/missing/python", "/bin/false", None])
def test_another_process_gives_the_same_cubin_or_else_this_one_does(executable, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAEP_CACHE_DIR", str(tmp_path / "here"))
    expected = compile_kernels(kernels := [narrowing("to_half", "f16")], 90)
    monkeypatch.setenv("CUDAEP_CACHE_DIR", str(tmp_path / "apart"))
    monkeypatch.setattr(nvrtc, "_in_process", threading.Semaphore(0))
    if executable == sys.executable:
        monkeypatch.delattr(nvrtc.nvrtc_program, "build")
    monkeypatch.setattr(sys, "executable", executable)
    assert compile_kernels(kernels, 90) == expected


def test_a_failure_keeps_the_log():
    with pytest.raises(CompileError, match=r"(?s)kernel 'broken'.*sm_90.*broken.cu\(2\).*misspelt"):
        compile_kernels([narrowing("broken", "misspelt")], 90)


def test_an_unknown_gpu_is_named():
    with pytest.raises(CompileError, match="sm_999"):
        compile_kernels([narrowing("early", "f16")], 999)


def test_a_missing_library_names_its_package(monkeypatch):
    def missing(_):
        raise RuntimeError("libnvrtc.so not found")

    monkeypatch.setattr(nvrtc, "load_nvidia_dynamic_lib", missing)
    nvrtc.library.cache_clear()
    with pytest.raises(DeviceError, match="install nvidia-cuda-nvrtc"):
        compile_kernels([], 90)
