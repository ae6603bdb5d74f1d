"""Reports for people: how the JIT is set up, and what ptxas thought of a kernel."""

import re
from typing import Any

from . import cache, driver, ninja_run, prebuilt, settings
from .arch import target_archs
from .errors import CompilerNotFoundError
from .toolchain import find_compiler

_SPILL = re.compile(r"\b[1-9]\d* bytes spill (stores|loads)")
# ptxas reports a serialised MMA pipeline or an ignored setmaxnreg as mere information.
_PERFORMANCE_NOTE = re.compile(r"\bC75\d\d\b|Potential Performance Loss")


def performance_problems(log: str) -> list[str]:
    """The lines of a build log that report register spills or a ruined pipeline."""
    lines = map(str.strip, log.splitlines())
    return [line for line in lines if _SPILL.search(line) or _PERFORMANCE_NOTE.search(line)]


def describe() -> dict[str, Any]:
    """The JIT's state, as flat JSON values. Writes nothing, and needs no compiler and no GPU."""
    compiler, compiler_problem = None, None
    try:
        compiler = find_compiler()
    except CompilerNotFoundError as error:
        compiler_problem = str(error)
    entries, wheel, cuda = cache.cached_entries(), prebuilt.installed_wheel(), driver.version()
    return {
        "cache_dir": str(settings.cache_dir()),
        "cache_entries": len(entries),
        "cache_bytes": sum(path.stat().st_size for path in entries),
        "jit_disabled": settings.jit_disabled(),
        "compiler": compiler and compiler.identity,
        "compiler_path": compiler and str(compiler.path),
        "compiler_problem": compiler_problem,
        "max_jobs": ninja_run.job_limit(),
        "driver_cuda": cuda and "{}.{}".format(*cuda),
        "target_archs": target_archs(),
        "kernel_wheel": wheel and wheel.version,
        "kernel_wheel_dir": wheel and str(wheel.folder),
        "kernel_wheel_entries": len(wheel.files) if wheel else 0,
    }
