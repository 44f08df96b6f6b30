"""One compile by NVRTC. Run as a script, it reads the arguments of `build` and writes its result, by `marshal`.

It imports only from the standard library: cuda.bindings would take longer to import than a small kernel to compile.
"""

import ctypes
import marshal
import sys


def _strings(texts: list[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def build(library: str, file: str, source: str, headers: dict[str, str], options: list[str]) -> bytes | str:
    """The cubin, or what went wrong."""
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{part}Size"](program, ctypes.byref(size))
        nvrtc[f"nvrtcGet{part}"](program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    included = len(headers), _strings(list(headers.values())), _strings(list(headers))
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), file.encode(), *included)
    try:
        if not (status := status or nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))):
            return fetch("CUBIN")
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        return f"{nvrtc.nvrtcGetErrorString(status).decode()}:\n{log}"
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


if __name__ == "__main__":
    marshal.dump(build(*marshal.loads(sys.stdin.buffer.read())), sys.stdout.buffer)
