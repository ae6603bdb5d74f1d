"""Picks the tiles of a layer's two GEMMs from its family's table."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from flashinfer_moe.kernels.gemm import DEQUANT_COLUMNS, Tile
from flashinfer_moe.kernels.hardware import Hardware, hardware
from flashinfer_moe.runtime.cuda.shape import LayerShape
from flashinfer_moe.runtime.cuda.tiles import hopper, mma
from flashinfer_moe.runtime.cuda.tiles.problem import Kind, Problem, Row, Tactic, problems

__all__ = ["Tactic", "Tactics", "all_tactics", "candidates", "choose_tactics", "problems"]

Tactics = tuple[Tactic, Tactic]
Allows = Callable[[Tile], bool]

_TABLES: dict[str, Callable[[Hardware], list[Row]]] = {
    "hopper": lambda card: hopper.ROWS,
    "mma": mma.rows,
}
_MEDIUM = 64  # where no wide tile suits a popular expert, it takes those of this many tokens
_GATHERED_ROWS = 256  # that a multiprocessor has room for, if their scales are gathered


def choose_tactics(
    shape: LayerShape, tokens: int, allows: Allows = lambda tile: True, batched: bool = False
) -> Tactics:
    """The defaults for the up and for the down GEMM."""
    up, down = (each.tactic(_default(each, allows)) for each in problems(shape, tokens, batched))
    return up, down


def candidates(shape: LayerShape, tokens: int) -> tuple[list[Tactic], list[Tactic]]:
    """What is worth timing for each GEMM, with its default first. Any two go together."""
    up, down = map(_candidates, problems(shape, tokens))
    return up, down


def all_tactics(
    shape: LayerShape, defaults_only: bool = True, batched: bool = False
) -> list[Tactics]:
    """Pairs that hold every tile which this format gets at some sizes."""
    ups, downs = (
        [Tactic(row.tile) for row in _rows(p) if row.when is not None or not defaults_only]
        for p in problems(shape, 1, batched)
    )
    return [(up, downs[0]) for up in ups] + [(ups[0], down) for down in downs]


def _default(problem: Problem, allows: Allows = lambda tile: True) -> Tile:
    rows = (*_fitting(problem, problem.busy), *_fitting(problem, _MEDIUM))
    return next(row.tile for row in rows if row.suits(problem) and allows(row.tile))


def _candidates(problem: Problem) -> list[Tactic]:
    tiles = [_default(problem), *(row.tile for row in _fitting(problem, problem.busy))]
    return [problem.tactic(tile) for tile in dict.fromkeys(tiles)]


def _fitting(problem: Problem, tokens: float) -> Iterator[Row]:
    return (row for row in _rows(problem) if row.tokens[0] < tokens <= row.tokens[1])


def _rows(problem: Problem) -> list[Row]:
    # A stage holds one step, or as many of a dequantised format as make 128 bytes of a row.
    steps = (
        128 * problem.shape.format.packing // DEQUANT_COLUMNS if problem.shape.dequantizes else 1
    )
    groups = problem.shape.groups(problem.is_up)
    if steps > 1 and groups and groups.zero_points and groups.size < DEQUANT_COLUMNS:
        steps //= 2  # it has room for four such groups
    rows = _rows_of(problem.shape.arch, problem.kind, problem.is_up, steps)
    rows = [row for row in rows if problem.batched or not row.tile.batched]
    layout = problem.shape.up_layout if problem.is_up else problem.shape.down_layout
    if problem.shape.dequantizes and not layout.swizzled_scales:
        rows = [row for row in rows if row.tile.resident * row.tile.rows <= _GATHERED_ROWS]
    # Only TMA can multicast, and it takes no rows of an odd multiple of 8 bytes.
    return [row for row in rows if row.tile.cluster == 1] if problem.row_bytes % 16 else rows


@functools.cache
def _rows_of(arch: str, kind: Kind, is_up: bool, most_steps: int) -> list[Row]:
    card = hardware(arch)
    return [
        row._replace(tile=replace(row.tile, steps=min(row.tile.steps, most_steps)))
        for row in _TABLES[card.family.name](card)
        if kind in row.kinds and is_up in row.gemms and row.tokens[0] < row.tokens[1]
    ]
