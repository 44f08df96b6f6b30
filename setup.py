"""What depends on the CUDA major version: the requirements and the compiled modules."""

import importlib.metadata
import os
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CUDA = os.environ.get("CUDAEP_CUDA") or "13"
if CUDA not in ("12", "13"):
    sys.exit(f"CUDAEP_CUDA={CUDA} is not accepted: use 12 or 13.")

BINDINGS = [{"12": "cuda-bindings>=12.9.2,<13", "13": "cuda-bindings>=13.0.1,<14"}[CUDA], "nvmath-python>=1.1,<2"]
# CUDA 12 ships the crt/ headers in the wheel that is named nvcc, which holds no nvcc.
HEADERS = {"12": "cuda-toolkit[cudart,nvcc,profiler]==12.*", "13": "cuda-toolkit[cudart,crt,profiler]==13.*"}[CUDA]
LIBRARIES = {
    "12": ["nvidia-cuda-nvrtc-cu12>=12.8", "nvidia-cublas-cu12>=12.8", "nvidia-cuda-runtime-cu12>=12.8"],
    "13": ["nvidia-cuda-nvrtc>=13,<14", "nvidia-cublas>=13,<14", "nvidia-cuda-runtime>=13,<14"],
}[CUDA]


def cuda_headers() -> list[str]:
    """The header wheels' folders, or an installed toolkit's where there are no such wheels."""
    pattern = "nvidia/cu13/include" if CUDA == "13" else "nvidia/cuda_*/include"
    folders = [folder for root in sys.path for folder in sorted(Path(root).glob(pattern))]
    if not any((folder / "cuda.h").exists() for folder in folders):
        folders = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")]
        if not (folders[0] / "cuda.h").exists():
            sys.exit(f"The CUDA headers are missing: pip install '{HEADERS}'")
    return [str(folder) for folder in folders]


class BuildExtensions(build_ext):
    """Translates late, because pip runs this file once before it has installed `setup_requires`."""

    def run(self) -> None:
        installed = importlib.metadata.version("cuda-bindings")
        if installed.split(".")[0] != CUDA:
            sys.exit(
                f"Building for CUDA {CUDA}, but cuda-bindings {installed} is installed. "
                f"Set CUDAEP_CUDA to its major version, or pip install '{BINDINGS[0]}'."
            )
        for extension in self.extensions:
            [translated] = cythonize(
                [extension],
                build_dir=f"build/cuda{CUDA}",
                compiler_directives={"language_level": 3},
            )
            extension.sources = translated.sources
            extension.depends = translated.depends
            if extension.name.startswith("cudaep.device.cuda."):
                extension.include_dirs += cuda_headers()
        super().run()


setup(
    setup_requires=[*BINDINGS, HEADERS],
    install_requires=[
        "ml_dtypes>=0.5",
        "numpy>=2.1",
        "nvidia-ml-py>=12",
        "onnx>=1.19",
        "platformdirs>=4",
        "tqdm>=4.60",
        "cuda-pathfinder>=1.8.4,<2",
        *BINDINGS,
        *LIBRARIES,
        f"nvidia-cudnn-cu{CUDA}>=9.19,<10",
        "nvidia-cudnn-frontend>=1.27,<1.28",  # later releases depend on hundreds of megabytes of compilers
    ],
    ext_modules=[
        Extension(
            ".".join(source.with_suffix("").parts),
            [str(source)],
            language="c++",
            extra_compile_args=["-std=c++17", "-O2", "-g0"],
        )
        for source in sorted(Path("cudaep").rglob("*.pyx"))
    ],
    cmdclass={"build_ext": BuildExtensions},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
