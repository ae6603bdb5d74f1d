"""Packs cache entries into a wheel that `prebuilt` finds once it is installed."""

import base64
import hashlib
import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from .errors import JitError
from .prebuilt import PACKAGE, release
from .spec import JitSpec, build_jit_specs, distinct
from .toolchain import find_compiler

_TAG = "py3-none-any"  # Cubins depend on no Python, torch or host processor.
_MODULE = '''\
"""Prebuilt kernels, which flashinfer_moe finds by itself."""

from pathlib import Path

__version__ = "{version}"


def get_jit_cache_dir() -> str:
    return str(Path(__file__).with_name("cubins"))
'''


def build_kernel_wheel(specs: Iterable[JitSpec], out_dir: Path) -> Path:
    """Compile what the cache lacks, and write a wheel of all the specs into `out_dir`."""
    if not (specs := distinct(specs)):
        raise ValueError("specs must hold at least one JitSpec")
    compiler = find_compiler()
    build_jit_specs(specs, skip_prebuilt=False)

    version = f"{release()}+cu{compiler.cuda_major}"
    files = {f"{PACKAGE}/__init__.py": _MODULE.format(version=version).encode()}
    for spec in specs:
        if not (entry := spec.find_cached()):
            raise JitError(f"{spec.name} was deleted from the cache before it could be packed")
        files[f"{PACKAGE}/cubins/{entry.path.name}"] = entry.path.read_bytes()
    archs = ", ".join(sorted({spec.arch for spec in specs}))
    summary = f"{len(specs)} kernels for {archs}, built by {compiler.identity}"

    out_dir.mkdir(parents=True, exist_ok=True)
    wheel = out_dir / f"{PACKAGE}-{version}-{_TAG}.whl"
    _write_zip(wheel, files | _dist_info(files, version, summary))
    return wheel


def _dist_info(files: Mapping[str, bytes], version: str, summary: str) -> dict[str, bytes]:
    folder = f"{PACKAGE}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {version}\nSummary: {summary}\n"
    wheel = f"Wheel-Version: 1.0\nGenerator: flashinfer-moe\nRoot-Is-Purelib: true\nTag: {_TAG}\n"
    info = {f"{folder}/METADATA": metadata.encode(), f"{folder}/WHEEL": wheel.encode()}
    record = ""
    for path, content in {**files, **info}.items():
        checksum = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
        record += f"{path},sha256={checksum.decode()},{len(content)}\n"
    return info | {f"{folder}/RECORD": f"{record}{folder}/RECORD,,\n".encode()}


def _write_zip(path: Path, files: Mapping[str, bytes]) -> None:
    draft = path.with_suffix(f".{os.getpid()}.part")
    try:
        with zipfile.ZipFile(draft, "w") as archive:
            for name, content in files.items():
                member = zipfile.ZipInfo(name)
                member.external_attr = 0o100644 << 16  # A plain file that every user can read.
                archive.writestr(member, content, zipfile.ZIP_DEFLATED)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
