"""Picks the tiles of a layer's two GEMMs from its sizes."""

import math
from dataclasses import dataclass

from flashinfer_moe.backends.cuda.shape import LayerShape
from flashinfer_moe.kernels.gemm import DECODED, Tile
from flashinfer_moe.model import Format


@dataclass(frozen=True)
class Tactic:
    """How one GEMM runs."""

    tile: Tile
    blocks_per_sm: int = 1
    band: int = 1
    read_once: bool = False
    promotion: int = 256
    prefetch_kb: int = 0


def _ladder(format: Format) -> list[Tactic]:
    if format in DECODED:
        return [
            Tactic(Tile(8, 1, 2, resident=3, steps=2), 3),
            Tactic(Tile(16, 1, 2, resident=3, steps=2), 3),
            Tactic(Tile(64, 2, 2, steps=2, token_step=16)),
            Tactic(Tile(144, 2, 2, steps=2, token_step=16), band=8),
        ]
    if format is Format.FP8_BLOCK:
        return [
            Tactic(Tile(8, 1, 1, resident=2)),
            Tactic(Tile(32, 2, 2)),
            Tactic(Tile(64, 2, 2)),
            Tactic(Tile(112, 2, 2, token_step=16), band=8),
        ]
    return [
        Tactic(Tile(8, 1, 2, resident=2)),
        Tactic(Tile(32, 1, 2, resident=2)),
        Tactic(Tile(64, 1, 2, resident=2)),
        Tactic(Tile(160, 2, 2, token_step=16), band=8),
    ]


def choose_tactics(shape: LayerShape, tokens: int) -> tuple[Tactic, Tactic]:
    mean = tokens * shape.slots / shape.all_experts
    busy = min(tokens, mean + 4 * math.sqrt(mean) + 2)
    ladder = _ladder(shape.format)
    tactic = next((t for t in ladder if t.tile.tokens >= busy), ladder[-1])
    return tactic, tactic


def candidates(shape: LayerShape, tokens: int) -> tuple[list[Tactic], list[Tactic]]:
    """What is worth timing for the up and for the down GEMM. Any two go together."""
    return _ladder(shape.format), _ladder(shape.format)


def all_tactics(shape: LayerShape) -> list[tuple[Tactic, Tactic]]:
    return [(tactic, tactic) for tactic in _ladder(shape.format)]


def token_counts_to_try(max_tokens: int) -> list[int]:
    return [n for n in (*range(1, 64), *(int(64 * 1.03**i) for i in range(400))) if n <= max_tokens]
