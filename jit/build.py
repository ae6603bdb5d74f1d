"""Compiles recipes into cache entries."""

import errno
import os
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from . import cache, entry, locks, ninja_run
from .compilers import CUBIN, SOURCE_FOLDER, Compiler
from .errors import BuildError, say
from .recipe import Recipe

Progress = Callable[[int, int], None]
"""Told how many of the missing kernels are done, and how many there are; first with none done."""

_MOST_LOCKS_HELD = 512  # Each is an open file, and 1,024 of those is a common limit.
_MOST_NAMES_SHOWN = 8
_NEARLY_FULL_BYTES = 1 << 20
_SHELL_SIGNAL_BASE = 128


def build(
    recipes: Sequence[Recipe], compiler: Compiler, verbose: bool, progress: Progress | None
) -> None:
    """Put every recipe in the cache, sharing the work with other processes that want the same."""
    report = progress or (lambda done, total: None)
    pending = list(recipes)

    def finish(recipe: Recipe) -> None:
        pending.remove(recipe)
        report(len(recipes) - len(pending), len(recipes))

    report(0, len(recipes))
    with cache.explaining_full_disk():
        root = cache.writable_root()
        while pending:
            with ExitStack() as held:
                ours = []
                for recipe in _claim(pending, root, compiler, held):
                    if cache.find(recipe, compiler.identity):  # Another process got there first.
                        finish(recipe)
                    else:
                        ours.append(recipe)
                if ours and not progress:
                    say(f"compiling {_names(ours)} with {compiler.identity}")
                if ours:
                    _compile(ours, root, compiler, verbose, finish)


def _claim(
    recipes: Sequence[Recipe], root: Path, compiler: Compiler, held: ExitStack
) -> list[Recipe]:
    """Lock the recipes that nobody is building. Waits only while holding none: no deadlock."""
    claimed = []
    for recipe in recipes[:_MOST_LOCKS_HELD]:
        if locks.claim(cache.lock_path(root, recipe, compiler.identity), held):
            claimed.append(recipe)
    if claimed:
        return claimed
    lock = cache.lock_path(root, recipes[0], compiler.identity)
    say(f"waiting for another process to compile {recipes[0].name} (it holds {lock})")
    if locks.claim(lock, held, wait=True):
        return [recipes[0]]
    say(f"gave up waiting after {locks.PATIENCE_SECONDS} s")
    return list(recipes)


def _compile(
    recipes: Sequence[Recipe],
    root: Path,
    compiler: Compiler,
    verbose: bool,
    finish: Callable[[Recipe], None],
) -> None:
    """One ninja run. Each entry is published as it ends, so an interrupted run keeps its work."""
    jobs = {f"{recipe.name}.{recipe.digest}": recipe for recipe in recipes}
    with cache.build_folder(root) as folder, _blaming_full_disk(folder):
        for job, recipe in jobs.items():
            recipe.write_files(folder / job / SOURCE_FOLDER)
        commands = {job: compiler.commands(recipe) for job, recipe in jobs.items()}
        with closing(ninja_run.run(folder, commands)) as endings:
            for job, status in endings:
                recipe, log = jobs[job], _read_log(folder / job)
                if status:
                    raise BuildError(_failure(recipe, compiler, status, log))
                if verbose:
                    say(f"compiled {recipe.name}:\n{log}")
                path = cache.entry_path(root, recipe, compiler.identity)
                cubin = (folder / job / CUBIN).read_bytes()
                built = entry.Entry(
                    path, cubin, recipe.digest, compiler.identity, compiler.cuda_major, log
                )
                entry.write(built, draft=folder / job / path.name)
                finish(recipe)


@contextmanager
def _blaming_full_disk(folder: Path) -> Iterator[None]:
    """A compiler that runs out of space has no room to say so in its log."""
    try:
        yield
    except BuildError as error:
        if shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        raise


def _read_log(folder: Path) -> str:
    path = folder / ninja_run.LOG
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def _failure(recipe: Recipe, compiler: Compiler, status: int, log: str) -> str:
    what = "failed"
    if status - _SHELL_SIGNAL_BASE in signal.valid_signals():
        what = f"was killed ({signal.strsignal(status - _SHELL_SIGNAL_BASE)})"
    message = f"{compiler.identity} {what} while compiling {recipe.name} for {recipe.arch}."
    if status == _SHELL_SIGNAL_BASE + signal.SIGKILL:
        message += " Memory has probably run out: free some, or lower MAX_JOBS."
    else:
        message += " FLASHINFER_MOE_COMPILER chooses another compiler."
    return f"{message} Its log:\n{log}"


def _names(recipes: Sequence[Recipe]) -> str:
    names = ", ".join(recipe.name for recipe in recipes[:_MOST_NAMES_SHOWN])
    hidden = len(recipes) - _MOST_NAMES_SHOWN
    return f"{names} and {hidden} more" if hidden > 0 else names
