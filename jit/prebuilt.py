"""Finds entries in an installed kernel wheel, by digest alone: no compiler is needed."""

import functools
import importlib
import importlib.util
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from . import entry
from .entry import Entry
from .errors import warn_once
from .recipe import Recipe

PACKAGE = "flashinfer_moe_kernels"


@dataclass(frozen=True)
class KernelWheel:
    folder: Path
    version: str  # The release that built it, then "+cu13" or the like.
    files: dict[str, list[Path]]  # By the name of the variant.


def release() -> str:
    """The version of the package that this JIT is part of."""
    return str(sys.modules[__name__.partition(".")[0]].__version__).partition("+")[0]


@functools.cache
def installed_wheel() -> KernelWheel | None:
    if not importlib.util.find_spec(PACKAGE):
        return None
    package = importlib.import_module(PACKAGE)
    if not hasattr(package, "get_jit_cache_dir"):  # An empty folder that an uninstall left behind.
        return None
    folder = Path(package.get_jit_cache_dir())
    files = defaultdict(list)
    for path in sorted(folder.glob("*.cubin"), reverse=True):
        files[path.name.partition(".")[0]].append(path)
    return KernelWheel(folder, package.__version__, dict(files))


def find(recipe: Recipe) -> Entry | None:
    """The wheel's entry for `recipe`. Warns, once, if the wheel cannot be trusted with it."""
    if not (wheel := installed_wheel()):
        return None
    if wheel.version.partition("+")[0] != release():
        problem = f"belongs to another release than flashinfer-moe {release()}"
    elif recipe.name not in wheel.files:
        return None
    elif found := entry.first_usable(wheel.files[recipe.name], recipe):
        return found
    else:
        problem = "was built from other sources or for a newer driver, or is damaged"
    warn_once(
        f"the kernel wheel {wheel.version} in {wheel.folder} {problem}. Kernels that do not match "
        "are compiled instead. Rebuild it with `python -m flashinfer_moe.aot`, or uninstall it."
    )
    return None
