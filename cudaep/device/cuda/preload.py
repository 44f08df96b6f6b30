"""Maps cuBLASLt while the model is being planned.

Its bindings load it through ctypes, which holds the GIL for those 60 ms. Called as a foreign function, dlopen runs
without the GIL, and the bindings then find the library loaded. NVRTC is left to them, as they load its builtins too.
"""

import ctypes
import importlib.util
import os
from pathlib import Path

import cuda.bindings


def preload() -> None:
    """Only NVIDIA's wheels are looked in, as the bindings look there first. They find any other copy by themselves."""
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.argtypes, dlopen.restype = (ctypes.c_char_p, ctypes.c_int), ctypes.c_void_p
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or ()
    name = f"libcublasLt.so.{cuda.bindings.__version__.partition('.')[0]}"
    found = next((path for folder in folders for path in Path(folder).glob(f"*/lib/{name}")), None)
    if found and not dlopen(name.encode(), os.RTLD_NOW | os.RTLD_NOLOAD):
        dlopen(bytes(found), os.RTLD_NOW | os.RTLD_GLOBAL)
