"""The tiles of the wgmma family.

Up to about 64 tokens for each expert, reading the weights is the limit. The tile is the narrowest
that holds a popular expert, so that they are read once.

Beyond that it is L2, and then the tensor cores:
- Pairs of blocks share weights by multicast.
- Gathered tokens keep the tensor cores busy 78% of the time, and presorted ones 94%.
- After a short K the epilogue counts, so two teams take turns to multiply and to store.
- Block FP8 with tokens on N holds two sets of sums, which leaves room for 96 or 112 tokens.
- Decoded formats are bound by their decoding, which 16 warps share up to 80 tokens a tile.
"""

from dataclasses import replace

from flashinfer_moe.kernels.gemm import Tile
from flashinfer_moe.runtime.cuda.tiles.problem import (
    BOTH,
    DOWN,
    MANY,
    UP,
    Kind,
    Problem,
    Row,
    fills,
)

_UNSCALED = Kind.PLAIN | Kind.FP8_TENSOR  # only these leave the registers for 192 tokens
_DIRECT = _UNSCALED | Kind.FP8_CHANNEL
_BLOCK, _DEQUANTIZED, _TABLE = Kind.FP8_BLOCK, Kind.DEQUANTIZED, Kind.FP8_TABLE


def _presorts(problem: Problem, tile: Tile) -> bool:
    """Copying each token to its rows costs less than gathering it for every tile."""
    return problem.rows >= 4096 and problem.mean >= 192


def _tall(problem: Problem, tile: Tile) -> bool:
    """The same, for a main loop so fast that the gather bounds it."""
    return problem.rows >= 2048


def _full(problem: Problem, tile: Tile) -> bool:
    """Tokens on M are padded to a multiple of 64. They pay once the other tiles overflow."""
    return problem.typical > (192 if problem.is_up else 120)


def _several(problem: Problem, tile: Tile) -> bool:
    return problem.typical > tile.tokens


def _one(problem: Problem, tile: Tile) -> bool:
    return not _several(problem, tile)


def _exactly_two(problem: Problem, tile: Tile) -> bool:
    """Gathering blocks do better to claim their own tiles, unless a pair takes a whole expert."""
    return tile.tokens < problem.typical <= 2 * tile.tokens


def _many(problem: Problem, tile: Tile) -> bool:
    return problem.typical > 320


def _short(problem: Problem, tile: Tile) -> bool:
    """After a short K, a tile's overhead and its epilogue count."""
    return problem.row_bytes <= 1536


def _shallow(problem: Problem, tile: Tile) -> bool:
    """The same K, in 4-bit weights."""
    return problem.row_bytes <= 768


def _many_tiny(problem: Problem, tile: Tile) -> bool:
    """After one or two k-blocks, a warp needs two boxes to outweigh a tile's overhead."""
    return problem.row_bytes <= 256 and problem.waves(tile) >= tile.resident


def _one_wave(problem: Problem, tile: Tile) -> bool:
    """Two late blocks could then share a multiprocessor while others idle."""
    return problem.waves(tile) <= 1


def _several_waves(problem: Problem, tile: Tile) -> bool:
    return problem.waves(tile) >= 1


def _few_waves(problem: Problem, tile: Tile) -> bool:
    """With two blocks on a multiprocessor they would be one, whose experts all end together."""
    return 1 < problem.waves(tile) <= 2


def _many_waves(problem: Problem, tile: Tile) -> bool:
    """Enough for tiles that save the requantize kernel. One will do if it is sure to be full."""
    return problem.waves(tile) >= (0.9 if problem.mean >= 4 else 3.5)


def _barely_wide(problem: Problem, tile: Tile) -> bool:
    return problem.mean <= 72


_WIDE, _MEDIUM = (32, MANY), (32, 256)
_ON_M = Tile(128, 2, 2, tokens_on_m=True)
ROWS = [
    # The batched form, while one tile or one pair holds most experts.
    Row(_BLOCK, UP, _WIDE, Tile(96, 2, 2, batched=True), (fills, _one)),
    Row(_BLOCK, DOWN, _WIDE, Tile(112, 2, 2, batched=True), (fills, _one)),
    Row(_BLOCK, UP, _WIDE, Tile(96, 2, 2, cluster=2, batched=True), (fills, _exactly_two)),
    Row(_BLOCK, DOWN, _WIDE, Tile(112, 2, 2, cluster=2, batched=True), (fills, _exactly_two)),
    # Arithmetic and L2 are the limit.
    Row(
        _UNSCALED,
        UP,
        (64, MANY),
        Tile(192, 2, 2, cluster=2, presorted=True),
        (fills, _presorts, _many),
    ),
    Row(_DIRECT, UP, (64, MANY), Tile(160, 2, 2, cluster=2, presorted=True), (fills, _presorts)),
    Row(_DIRECT, UP, (64, MANY), Tile(160, 2, 2, presorted=True), None),
    Row(_DIRECT, UP, _WIDE, Tile(160, 2, 2, cluster=2), (fills, _exactly_two)),
    Row(_UNSCALED, DOWN, _WIDE, Tile(192, 2, 2, teams=2, cluster=2), (fills, _many, _short)),
    Row(_UNSCALED, DOWN, _WIDE, Tile(192, 2, 2, cluster=2), (fills, _many)),
    Row(_DIRECT, DOWN, _WIDE, Tile(160, 2, 2, cluster=2), (fills, _several)),
    Row(_DIRECT, BOTH, _WIDE, Tile(160, 2, 2), (fills,)),
    Row(_BLOCK, UP, (96, MANY), replace(_ON_M, cluster=2, presorted=True), (fills, _full, _tall)),
    Row(_BLOCK, DOWN, (96, MANY), replace(_ON_M, cluster=2), (fills, _full)),
    Row(_BLOCK, UP, (96, MANY), _ON_M, (fills, _full)),
    Row(_BLOCK, DOWN, (96, MANY), _ON_M, None),
    Row(_BLOCK, UP, (64, MANY), Tile(96, 2, 2, cluster=2, presorted=True), (fills, _presorts)),
    Row(_BLOCK, UP, (64, MANY), Tile(96, 2, 2, presorted=True), None),
    Row(_BLOCK, UP, _WIDE, Tile(96, 2, 2, cluster=2), (fills, _exactly_two)),
    Row(_BLOCK, UP, _WIDE, Tile(96, 2, 2), (fills,)),
    Row(_BLOCK, DOWN, _WIDE, Tile(112, 2, 2), (fills,)),
    Row(_DEQUANTIZED, BOTH, (64, 256), Tile(80, 4, steps=2), (_barely_wide,)),
    Row(_DEQUANTIZED, BOTH, _WIDE, Tile(144, 2, 2, steps=2), (fills,)),
    Row(_TABLE, UP, (64, MANY), Tile(160, 2, 2, cluster=2, presorted=True), (fills, _presorts)),
    Row(_TABLE, UP, (64, MANY), Tile(160, 2, 2, presorted=True), None),
    Row(_TABLE, UP, _WIDE, Tile(144, 2, 2), (fills,)),  # gathering leaves no registers for 160
    Row(_TABLE, DOWN, _WIDE, Tile(160, 2, 2, teams=2, cluster=2), (fills, _shallow, _exactly_two)),
    Row(_TABLE, DOWN, _WIDE, Tile(160, 2, 2, teams=2), (fills, _shallow)),
    Row(_TABLE, DOWN, _WIDE, Tile(160, 2, 2, cluster=2), None),
    Row(_TABLE, DOWN, _WIDE, Tile(160, 2, 2), (fills,)),
    Row(_TABLE, BOTH, _MEDIUM, Tile(64, 4)),
    Row(_TABLE, BOTH, (0, 32), Tile(16, 2, resident=2)),
    # Memory is the limit. The room to spare is for a popular expert.
    Row(_DIRECT, BOTH, _MEDIUM, Tile(96, 2)),
    Row(_BLOCK, UP, _MEDIUM, Tile(96, 2, 2), (_many_waves,)),
    Row(_BLOCK, UP, (32, 64), Tile(64, 2), (_few_waves,)),
    Row(_BLOCK, BOTH, _MEDIUM, Tile(64, 1, 2, resident=2)),
    Row(_DEQUANTIZED, BOTH, _MEDIUM, Tile(64, 4, steps=2)),
    Row(_DEQUANTIZED, BOTH, (32, 64), Tile(64, 2, 2, steps=2), None),
    Row(_DIRECT | _BLOCK, BOTH, (32, 64), Tile(64, 2, 2), None),
    Row(_DIRECT | _BLOCK, BOTH, (32, 64), Tile(64, 2), None),
    Row(_DIRECT, BOTH, (32, 64), Tile(64, 1, 2, resident=2), None),
    Row(_DEQUANTIZED, DOWN, (0, 8), Tile(8, 2, steps=4), (_one_wave,)),
    Row(_DEQUANTIZED, DOWN, (0, 8), Tile(8, 2, 2, resident=2, steps=4), (_many_tiny,)),
    Row(_DEQUANTIZED, DOWN, (8, 32), Tile(24, 2, 2, resident=2, steps=4), (_many_tiny,)),
]
for _fewer, _n in ((0, 8), (8, 16), (16, 32)):
    ROWS += [
        # Dequantising needs 16 warps. They form two blocks while that leaves each enough stages.
        Row(_DEQUANTIZED, BOTH, (_fewer, min(_n, 16)), Tile(_n, 2, resident=2, steps=4)),
        Row(_DEQUANTIZED, BOTH, (_fewer, _n), Tile(_n, 4, steps=4), () if _n > 16 else None),
        Row(_DEQUANTIZED, BOTH, (_fewer, min(_n, 16)), Tile(_n, 1, 2, resident=2, steps=4), None),
        Row(_DEQUANTIZED, BOTH, (_fewer, _n), Tile(_n, 2, 2, steps=4), None),
        Row(_BLOCK, UP, (_fewer, _n), Tile(_n, 2, 2), (_many_waves,)),
        Row(_BLOCK, DOWN, (_fewer, _n), Tile(_n, 2, 2), (_short, _several_waves)),
        Row(_DIRECT, DOWN, (_fewer, _n), Tile(_n, 2, 2), (_short,)),
        Row(_DIRECT | _BLOCK, UP, (_fewer, _n), Tile(_n, resident=2)),
        Row(_DIRECT | _BLOCK, DOWN, (_fewer, _n), Tile(_n, 2)),
        *(
            Row(_DIRECT | _BLOCK, BOTH, (_fewer, _n), tile, None)
            for tile in (Tile(_n, 1, 2, resident=2), Tile(_n, 2, 2), Tile(_n, 2))
        ),
    ]
