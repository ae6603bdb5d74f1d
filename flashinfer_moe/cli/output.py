"""Results go to stdout, and progress to stderr."""

import json
from collections.abc import Iterable, Sequence

from rich import progress
from rich.console import Console
from rich.table import Column, Table

from flashinfer_moe.jit import JitSpec, build_jit_specs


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


def build_with_progress(specs: Sequence[JitSpec]) -> int:
    """Compile those of the specs that are missing, and return how many they were."""
    bar = progress.Progress(
        progress.TextColumn("Compiling"),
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
            bar.console.print(f"Compiling {done}/{total}", highlight=False)

    try:
        build_jit_specs(specs, progress=report)
    finally:
        if bar.live.is_started:
            bar.stop()
    return int(bar.tasks[0].completed)
