"""Results go to stdout, and progress to stderr."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from rich import progress
from rich.console import Console
from rich.table import Column, Table

from flashinfer_moe.jit import CudaError, JitError, JitSpec, Progress, build_jit_specs


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_table(headers: Sequence[str | Column], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a pipe has no edge to cut names at
    console.print(table)


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Faults that the user can mend get a message instead of a traceback."""
    try:
        yield
    except (ValueError, OSError, JitError, CudaError, torch.OutOfMemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """It appears with the first report. Where there is no terminal, each report is a line."""
    bar = progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
    )
    task = bar.add_task("", total=0)

    def report(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if bar.console.is_terminal:
            bar.start()
        else:
            bar.console.print(f"{label} {done}/{total}", highlight=False)

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()


def build_with_progress(specs: Sequence[JitSpec]) -> int:
    """Compile those of the specs that are missing, and return how many they were."""
    missing = sum(not spec.is_compiled for spec in dict.fromkeys(specs))
    with progress_bar("Compiling") as report:
        build_jit_specs(specs, progress=report)
    return missing


def build_ahead_of_time(specs: Sequence[JitSpec]) -> int:
    """For the commands that a disabled JIT recommends, which must work where it is disabled."""
    os.environ.pop("FLASHINFER_MOE_DISABLE_JIT", None)
    return build_with_progress(specs)
