"""NVRTC as a command: `python nvrtc_worker.py LIBRARY SOURCE OUTPUT [FLAG ...]`.

ninja starts this file by its path, and it imports the standard library alone. It opens the library
itself, because `cuda.bindings.nvrtc` always takes the newest that is installed.
"""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

FIRST_VERSION_WITH_CACHE = (12, 9)


def load(path: Path) -> ctypes.CDLL:
    """Open NVRTC, after the builtins beside it: it looks for those on the loader's path only."""
    major = path.name.partition(".so.")[2].partition(".")[0]
    for builtins in path.parent.glob(f"libnvrtc-builtins.so.{major}.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(path))


def version(nvrtc: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def fetch(nvrtc: ctypes.CDLL, program: Any, what: str) -> bytes:
    """Read one of a program's results: "ProgramLog", "PTX" or "CUBIN"."""
    size = ctypes.c_size_t()
    status = nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
    result = ctypes.create_string_buffer(size.value)
    if status or nvrtc[f"nvrtcGet{what}"](program, result):
        sys.exit(f"NVRTC gave no {what}")
    return result.raw if what == "CUBIN" else result.value


def main(library: str, source: str, output: str, *flags: str) -> None:
    nvrtc = load(Path(library))
    print("NVRTC {}.{}".format(*version(nvrtc)), flush=True)
    if version(nvrtc) >= FIRST_VERSION_WITH_CACHE:
        # That cache starts the driver, writes to the home folder and skips the ptxas report.
        flags = (*flags, "--no-cache")

    program, text = ctypes.c_void_p(), Path(source).read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, os.fsencode(source), 0, None, None)
    options = (ctypes.c_char_p * len(flags))(*map(os.fsencode, flags))
    status = nvrtc.nvrtcCompileProgram(program, len(flags), options)
    sys.stdout.buffer.write(fetch(nvrtc, program, "ProgramLog"))
    sys.stdout.flush()
    if status:
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        sys.exit(nvrtc.nvrtcGetErrorString(status).decode())
    Path(output).write_bytes(fetch(nvrtc, program, "PTX" if output.endswith(".ptx") else "CUBIN"))


if __name__ == "__main__":
    main(*sys.argv[1:])
