"""Picks the tiles of a layer's two GEMMs from its sizes. docs/performance.md has the reasons."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from flashinfer_moe.backends.cuda.shape import LayerShape
from flashinfer_moe.kernels.gemm import DECODED, Tile
from flashinfer_moe.model import Format, ceil_div

_WAVE = 132  # multiprocessors. Only proportions matter, so one figure serves every Hopper card.
_NARROW = (8, 16, 32, 64)
# From here on, copying each token to its rows costs less than gathering it for every tile.
_PRESORT_ROWS = 4096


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
    ups, downs = ([*map(Tactic, _all_tiles(shape.format, is_up))] for is_up in (True, False))
    return [(up, downs[0]) for up in ups] + [(ups[0], down) for down in downs]


def _all_tiles(format: Format, is_up: bool) -> Iterator[Tile]:
    for width in _NARROW:
        yield from _narrow(format, is_up, width)
    yield from _wide(format, is_up)
    if is_up:
        yield from _wide(format, is_up, presorted=True)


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
        # Decoding needs 16 warps. They form two blocks while that leaves each enough stages.
        steps = _decode_steps(format, tokens)
        return (
            Tile(tokens, 2, resident=2, steps=steps)
            if tokens <= 16
            else Tile(tokens, 4, steps=steps),
        )
    if tokens == _NARROW[-1] and format is not Format.FP8_BLOCK:
        return (Tile(96, 2),)  # the room to spare is for a popular expert
    if tokens == _NARROW[-1]:
        small = Tile(tokens, 1, 2, resident=2)
        return (small, _wide(format, is_up)[0]) if is_up else (small,)
    if is_up and format is not Format.FP8_BLOCK:
        return (Tile(tokens, resident=2),)
    return Tile(tokens, resident=2) if is_up else Tile(tokens, 2), Tile(tokens, 2, 2)


def _wide(format: Format, is_up: bool, presorted: bool = False) -> tuple[Tile, ...]:
    """The defaults once arithmetic counts: one block's tile, then any of pairs of blocks."""
    if format in DECODED:
        return (Tile(144, 2, 2, steps=2),)  # presorting gains nothing beside decoding
    tokens = 160 if format is not Format.FP8_BLOCK else 96 if is_up else 112
    single = Tile(tokens, 2, 2, presorted=presorted)
    pair = replace(single, cluster=2)
    # Scales for blocks or for rows, and the gather, each take registers that 192 tokens need.
    if format in (Format.FP8_BLOCK, Format.FP8_CHANNEL) or (is_up and not presorted):
        return single, pair
    widest = replace(pair, tokens=192)
    return (single, pair, widest) if is_up else (single, pair, widest, replace(widest, teams=2))


def _decode_steps(format: Format, tokens: int) -> int:
    """Whole 128-byte lines of weights, if the tokens leave room for them."""
    return 4 if format.packing == 2 and tokens <= 32 else 2


def _default(problem: _Problem) -> Tile:
    width = next((n for n in _NARROW if n >= problem.busy), None)
    if width is None and problem.waves(_wide(problem.format, problem.is_up)[0]) >= 0.7:
        return _wide_default(problem)
    small, *large = _narrow(problem.format, problem.is_up, width or _NARROW[-1])
    if not large:
        return small
    if problem.is_up:  # many rows save the requantize kernel, if there are enough such tiles
        return large[0] if problem.waves(large[0]) >= 3.5 else small
    # Short rows make a small tile's overhead count. Block scales slow a lone large tile down.
    lone = problem.format is Format.FP8_BLOCK and problem.waves(large[0]) < 1
    return large[0] if problem.row_bytes <= 1536 and not lone else small


def _wide_default(problem: _Problem) -> Tile:
    presorts = problem.is_up and problem.rows >= _PRESORT_ROWS and problem.mean >= 192
    single, *pairs = _wide(problem.format, problem.is_up, presorts)
    tiles = math.ceil((problem.mean + math.sqrt(problem.mean)) / single.tokens)
    # A pair would cut an odd number of tiles into one more, which gathering makes dear.
    gathers = problem.is_up and not presorts
    if not pairs or tiles == 1 or (gathers and tiles % 2):
        return single
    if tiles <= 2 or len(pairs) == 1:
        return pairs[0]
    # After a short K, the epilogue is worth hiding behind the other team's MMAs.
    return pairs[-1] if problem.row_bytes <= 1536 else pairs[1]


def _candidates(problem: _Problem) -> Iterator[Tile]:
    format, is_up = problem.format, problem.is_up
    yield _default(problem)
    if 32 < problem.busy <= 256:
        yield from _narrow(format, is_up, _NARROW[-1])
    if problem.busy > 32:
        yield from _wide(format, is_up)
    if is_up and problem.busy > _NARROW[-1]:
        yield from _wide(format, is_up, presorted=True)
    if problem.busy > _NARROW[-1]:
        return
    width = next(n for n in _NARROW if n >= problem.busy)
    steps = _decode_steps(format, width) if format in DECODED else 1
    if format not in DECODED or width <= 16:
        yield Tile(width, 1, 2, resident=2, steps=steps)
    yield Tile(width, 2, 2, steps=steps)
    yield Tile(width, 4, steps=steps) if format in DECODED else Tile(width, 2)
