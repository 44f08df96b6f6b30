"""What depends on the CUDA major version: the requirements and the compiled modules."""

import importlib.metadata
import os
import sys
import tomllib
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CUDA = os.environ.get("CUDAEP_CUDA") or "13"
if CUDA not in ("12", "13"):
    sys.exit(f"CUDAEP_CUDA={CUDA} is not accepted: use 12 or 13.")

EXTRA = tomllib.loads(Path("pyproject.toml").read_text())["project"]["optional-dependencies"][f"cu{CUDA}"]
BINDINGS = [*(each for each in EXTRA if each.startswith("cuda-bindings")), "nvmath-python>=1.1,<2"]
LIBRARIES = [each for each in EXTRA if each.startswith("nvidia-")]
# CUDA 12 ships the crt/ headers in the wheel that is named nvcc, which holds no nvcc.
HEADERS = {"12": "cuda-toolkit[cudart,nvcc,profiler]==12.*", "13": "cuda-toolkit[cudart,crt,profiler]==13.*"}[CUDA]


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
        "huggingface_hub>=0.34",
        "jinja2>=3.1.6",
        "ml_dtypes>=0.5",
        "numpy>=2.1",
        "nvidia-ml-py>=12",
        "onnx>=1.19",
        "platformdirs>=4",
        "tqdm>=4.60",
        "cuda-pathfinder>=1.8.4,<2",
        *BINDINGS,
        *LIBRARIES,
        "nvidia-cudnn-frontend>=1.27,<1.28",  # later releases depend on hundreds of megabytes of compilers
    ],
    ext_modules=[
        Extension(
            ".".join(source.with_suffix("").parts),
            [str(source)],
            language="c++",
            extra_compile_args=["-std=c++17", "-O2", "-g0", *os.environ.get("CXXFLAGS", "").split()],  # the last wins
        )
        for source in sorted(Path("cudaep").rglob("*.pyx"))
    ],
    cmdclass={"build_ext": BuildExtensions},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
