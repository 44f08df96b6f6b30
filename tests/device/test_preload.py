import subprocess
import sys

SCRIPT = """
from cuda.pathfinder import load_nvidia_dynamic_lib
from cudaep.device.cuda.preload import preload
{}
library = load_nvidia_dynamic_lib("cublasLt")
print(library.found_via, library.abs_path, sep="\\n")
"""


def test_the_library_that_is_preloaded_is_the_one_that_the_bindings_would_load():
    (way, path), (new_way, new_path) = (
        subprocess.check_output([sys.executable, "-c", SCRIPT.format(call)], text=True).splitlines()
        for call in ("", "preload()")
    )
    assert new_path == path and (new_way != way) == (way == "site-packages")
