"""Picks the tiles of a layer's two GEMMs from its sizes. docs/performance.md has the reasons."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from flashinfer_moe.backends.cuda.shape import LayerShape
from flashinfer_moe.kernels.gemm import DECODE_SPAN, DECODED, Tile
from flashinfer_moe.model import Format, ceil_div

_WAVE = 132  # multiprocessors. Only proportions matter, so one figure serves every Hopper card.
_NARROW = (8, 16, 32, 64)


@dataclass(frozen=True)
class Tactic:
    """How one GEMM runs."""

    tile: Tile
    band: int = 1  # see gemm/schedule.cuh


@dataclass(frozen=True)
class _Problem:
    """One GEMM of a call, as far as it can be foreseen."""

    format: Format
    is_up: bool
    rows: int  # of one expert's weights
    row_bytes: int
    experts: float  # that get any token
    mean: float  # tokens of an expert
    busy: float  # tokens of a popular one

    def waves(self, tile: Tile) -> float:
        token_tiles = self.experts * max(self.mean / tile.tokens, tile.cluster)
        return token_tiles * ceil_div(self.rows, tile.rows) / _WAVE

    def tactic(self, tile: Tile) -> Tactic:
        # Unless a wave holds all of an expert's work anyway, its token tiles share weights in L2.
        shares = self.busy > tile.tokens * tile.cluster and self.rows > 16 * tile.rows
        return Tactic(tile, 8 // tile.cluster if shares else 1)


def choose_tactics(shape: LayerShape, tokens: int) -> tuple[Tactic, Tactic]:
    """The defaults for the up and for the down GEMM."""
    up, down = (problem.tactic(_default(problem)) for problem in _problems(shape, tokens))
    return up, down


def candidates(shape: LayerShape, tokens: int) -> tuple[list[Tactic], list[Tactic]]:
    """What is worth timing for the up and for the down GEMM. Any two go together."""
    up, down = (
        [problem.tactic(tile) for tile in dict.fromkeys(_candidates(problem))]
        for problem in _problems(shape, tokens)
    )
    return up, down


def all_tactics(shape: LayerShape) -> list[tuple[Tactic, Tactic]]:
    """Pairs that hold every tile which is a default for this format at some sizes."""
    ups, downs = (
        [
            Tactic(tile)
            for tiles in (
                *(_narrow(shape.format, is_up, n) for n in _NARROW),
                _wide(shape.format, is_up),
            )
            for tile in tiles
        ]
        for is_up in (True, False)
    )
    return [(up, downs[0]) for up in ups] + [(ups[0], down) for down in downs]


def _problems(shape: LayerShape, tokens: int) -> Iterator[_Problem]:
    mean = tokens * shape.slots / shape.all_experts
    # Real routers favour some experts twofold, on top of chance.
    busy = min(tokens, 1.5 * mean + 2 * math.sqrt(mean) + 4)
    experts = shape.experts * -math.expm1(-mean)
    size = shape.format.dtype.itemsize / shape.format.packing
    up_rows = shape.intermediate * (2 if shape.activation.gated else 1)
    yield _Problem(shape.format, True, up_rows, int(shape.hidden * size), experts, mean, busy)
    yield _Problem(
        shape.format, False, shape.hidden, int(shape.intermediate * size), experts, mean, busy
    )


def _narrow(format: Format, is_up: bool, tokens: int) -> tuple[Tile, ...]:
    """The defaults while memory is the limit: a tile of few rows, then any of many."""
    if format in DECODED:
        steps = _decode_steps(format, tokens)
        # Two blocks to a multiprocessor, unless that leaves each fewer than three stages.
        roomy = steps * (tokens + DECODE_SPAN // format.packing) <= 192
        return (
            Tile(tokens, 2, resident=2, steps=steps) if roomy else Tile(tokens, 4, steps=steps),
        )
    if tokens > 32:
        return (Tile(tokens, 1, 2, resident=2) if format is Format.FP8_BLOCK else Tile(tokens, 2),)
    if not is_up:
        return Tile(tokens, 2), Tile(tokens, 2, 2)
    if format is Format.FP8_BLOCK:
        return Tile(tokens, resident=2), Tile(tokens, 2, 2)
    return (Tile(tokens, resident=2),)


def _wide(format: Format, is_up: bool) -> tuple[Tile, ...]:
    """The defaults once arithmetic counts: one block's tile, then any of pairs that share weights."""
    if format in DECODED:
        return (Tile(144, 2, 2, steps=2),)
    single = Tile(160 if format is not Format.FP8_BLOCK else 96 if is_up else 112, 2, 2)
    pair = replace(single, cluster=2)
    if is_up or format is Format.FP8_BLOCK:
        return single, pair
    return single, pair, replace(pair, tokens=192), replace(pair, tokens=192, teams=2)


def _decode_steps(format: Format, tokens: int) -> int:
    """Whole 128-byte lines of weights, if the tokens leave room for them."""
    return 4 if format.packing == 2 and tokens <= 32 else 2


def _default(problem: _Problem) -> Tile:
    width = next((n for n in _NARROW if n >= problem.busy), None)
    single, *pairs = _wide(problem.format, problem.is_up)
    if width is None and problem.waves(single) >= 0.7:
        if not pairs or problem.mean + 2 * math.sqrt(problem.mean) <= single.tokens:
            return single
        if len(pairs) == 1 or problem.mean <= 2 * single.tokens:
            return pairs[0]
        # After a short K, the epilogue is worth hiding behind the other team's MMAs.
        return pairs[2] if problem.row_bytes <= 1536 else pairs[1]
    small, *large = _narrow(problem.format, problem.is_up, width or _NARROW[-1])
    if not large:
        return small
    # Up: a tile of many rows saves the requantize kernel, if there are enough such tiles to spread.
    # Down: short rows would make each small tile's overhead count.
    pays = problem.waves(large[0]) >= 4 if problem.is_up else problem.row_bytes <= 1536
    return large[0] if pays else small


def _candidates(problem: _Problem) -> Iterator[Tile]:
    format, is_up = problem.format, problem.is_up
    yield _default(problem)
    if problem.busy > 32:
        yield from _narrow(format, is_up, _NARROW[-1])
        yield from _wide(format, is_up)
    if problem.busy > _NARROW[-1]:
        return
    width = next(n for n in _NARROW if n >= problem.busy)
    steps = _decode_steps(format, width) if format in DECODED else 1
    if format not in DECODED or width <= 16:
        yield Tile(width, 1, 2, resident=2, steps=steps)
    yield Tile(width, 2, 2, steps=steps)
    yield Tile(width, 4, steps=steps) if format in DECODED else Tile(width, 2)
