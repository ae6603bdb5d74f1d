"""Finds the compiler. NVRTC is known by its file names, so that a cache hit never loads it."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from . import driver, settings
from .compilers import Compiler, Nvcc, Nvrtc, NvrtcWithPtxas
from .errors import CompilerNotFoundError

_CUDA_MAJORS = (13, 12)
# For each major version: the pip distribution, and where it puts the library.
_NVRTC_WHEELS = {
    13: ("nvidia_cuda_nvrtc", "nvidia/cu13/lib/libnvrtc.so.13"),
    12: ("nvidia_cuda_nvrtc_cu12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
}
_PTXAS_WHEEL = ("nvidia_cuda_nvcc_cu12", "nvidia/cuda_nvcc/bin/ptxas")
_CHOICES = "auto, nvrtc13, nvrtc12, cu13, cu12, nvcc, or the path of an nvcc or a libnvrtc.so"


def find_compiler() -> Compiler:
    """The compiler that FLASHINFER_MOE_COMPILER names; by default, the newest usable NVRTC."""
    compiler = _find(settings.compiler())
    if not driver.can_load(compiler.cuda_major):
        raise CompilerNotFoundError(
            f"FLASHINFER_MOE_COMPILER names {compiler.identity}, whose kernels this driver is too "
            f"old to load. Unset it and run {_install_command()}, or update the driver."
        )
    return compiler


@functools.cache
def _find(choice: str) -> Compiler:
    compiler: Compiler | None
    fix = _install_command(12 if choice.endswith("12") else 13 if choice.endswith("13") else None)
    match choice:
        case "auto":
            compiler = next(_default_candidates(), None)
        case "nvrtc13" | "cu13":
            compiler = _nvrtc(13)
        case "nvrtc12":
            compiler = _nvrtc(12)
        case "cu12":
            compiler = _nvrtc12_with_ptxas()
        case "nvcc":
            folders = [
                *(str(home / "bin") for home in settings.cuda_homes()[:-1]),
                *os.get_exec_path(),
            ]
            found = shutil.which("nvcc", path=os.pathsep.join([*folders, "/usr/local/cuda/bin"]))
            compiler = _nvcc(Path(found)) if found else None
            fix = "a CUDA toolkit's installer, and set CUDA_HOME"
        case _ if os.path.isfile(choice):
            path = Path(choice).absolute()
            return _nvrtc_at(path) if path.name.startswith("libnvrtc") else _nvcc(path)
        case _:
            raise CompilerNotFoundError(
                f"FLASHINFER_MOE_COMPILER must be {_CHOICES}; got {choice!r}"
            )
    if compiler is None:
        wanted = "NVRTC that suits the driver" if choice == "auto" else choice
        raise CompilerNotFoundError(f"found no {wanted} to compile kernels with. Run {fix}.")
    return compiler


def _install_command(major: int | None = None) -> str:
    major = major or (13 if driver.can_load(13) else 12)
    return f"`pip install 'flashinfer-moe[cu{major}]'`"


def _default_candidates() -> Iterator[Compiler]:
    for major in filter(driver.can_load, _CUDA_MAJORS):
        if compiler := (major == 12 and _nvrtc12_with_ptxas()) or _nvrtc(major):
            yield compiler


def _nvrtc(major: int) -> Nvrtc | None:
    if wheel := _in_wheel(*_NVRTC_WHEELS[major]):
        return Nvrtc(*wheel)
    folders = [home / lib for home in settings.cuda_homes() for lib in ("lib64", "lib")]
    folders += map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    folders += Path("/usr/lib").glob("*-linux-gnu")
    libraries = (folder.absolute() / f"libnvrtc.so.{major}" for folder in folders)
    return next(map(_nvrtc_at, filter(os.path.isfile, libraries)), None)


def _nvrtc_at(library: Path) -> Nvrtc:
    library = library.resolve()
    version = library.name.partition(".so.")[2]
    if not re.fullmatch(r"\d+(\.\d+)*", version):
        raise CompilerNotFoundError(f"{library} must have its version in its name: libnvrtc.so.13")
    if version.count(".") < 2:  # No full version in the name: let the size tell releases apart.
        version += f".size{library.stat().st_size}"
    return Nvrtc(library, version)


def _nvrtc12_with_ptxas() -> NvrtcWithPtxas | None:
    nvrtc, ptxas = _nvrtc(12), _in_wheel(*_PTXAS_WHEEL)
    if not nvrtc or not ptxas or _release(ptxas[1]) < _release(nvrtc.version):
        return None  # ptxas refuses the PTX of a later release.
    return NvrtcWithPtxas(nvrtc.path, nvrtc.version, *ptxas)


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2] if part.isdecimal()]


def _in_wheel(distribution: str, file: str) -> tuple[Path, str] | None:
    """A file of an installed wheel, and that wheel's version."""
    for site in map(Path, sys.path):
        if os.path.isfile(site / file):
            for record in site.glob(f"{distribution}-*.dist-info"):
                return (site / file).absolute(), record.stem.removeprefix(f"{distribution}-")
    return None


def _nvcc(path: Path) -> Nvcc:
    try:
        banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    except OSError as error:
        raise CompilerNotFoundError(f"cannot run {path}: {error.strerror}") from error
    if not (version := re.search(r"\bV(\d+\.\d+\.\d+)", banner)):
        raise CompilerNotFoundError(f"{path} is not nvcc: its --version printed {banner!r}")
    return Nvcc(path, version[1])
