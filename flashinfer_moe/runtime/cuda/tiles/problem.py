"""What the choice of a tile goes by."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import NamedTuple

from flashinfer_moe.core import Precision, ceil_div
from flashinfer_moe.kernels.gemm import Tile
from flashinfer_moe.runtime.cuda.shape import LayerShape

_WAVE = 132  # multiprocessors. Only proportions matter, so one figure serves every card.


class Kind(Flag):
    """Formats that want the same tiles."""

    PLAIN = auto()
    FP8_TENSOR = auto()
    FP8_CHANNEL = auto()
    FP8_BLOCK = auto()
    DEQUANTIZED = auto()
    FP8_TABLE = auto()
    FP4 = auto()


_KINDS = {
    Precision.PLAIN: Kind.PLAIN,
    Precision.FP8_ROW: Kind.FP8_TENSOR,
    Precision.FP8_BLOCK: Kind.FP8_BLOCK,
    Precision.BF16: Kind.DEQUANTIZED,
    Precision.FP8_TABLE: Kind.FP8_TABLE,
    Precision.FP4: Kind.FP4,
}


@dataclass(frozen=True)
class Tactic:
    """How one GEMM runs."""

    tile: Tile
    band: int = 1  # see gemm/tile_scheduler.cuh


@dataclass(frozen=True)
class Problem:
    """One GEMM of a call, as far as it can be foreseen."""

    shape: LayerShape
    is_up: bool
    rows: int  # of one expert's weights
    row_bytes: int
    experts: float  # that get any token
    mean: float  # tokens of an expert
    busy: float  # tokens of a popular one
    batched: bool

    @property
    def kind(self) -> Kind:
        shape = self.shape
        if shape.precision is Precision.FP8_ROW and shape.format.spec.scale:
            return Kind.FP8_CHANNEL
        return _KINDS[shape.precision]

    @property
    def typical(self) -> float:
        """Tokens that few experts exceed under even routing."""
        return self.mean + math.sqrt(self.mean)

    def waves(self, tile: Tile) -> float:
        token_tiles = self.experts * max(self.mean / tile.tokens, tile.cluster)
        return token_tiles * ceil_div(self.rows, tile.rows) / _WAVE

    def tactic(self, tile: Tile) -> Tactic:
        # Unless a wave holds all of an expert's work anyway, its token tiles share weights in L2.
        shares = self.busy > tile.tokens * tile.cluster and self.rows > 16 * tile.rows
        return Tactic(tile, 8 // tile.cluster if shares else 1)


Condition = Callable[[Problem, Tile], bool]
UP, DOWN, BOTH = (True,), (False,), (True, False)
MANY = math.inf


class Row(NamedTuple):
    """A problem's default is the first row that fits it and whose conditions hold.

    The tuner times every row that fits, whatever its conditions.
    """

    kinds: Kind
    gemms: tuple[bool, ...]  # UP, DOWN or BOTH
    tokens: tuple[float, float]  # of a popular expert: over the first, and up to the second
    tile: Tile
    when: tuple[Condition, ...] | None = ()  # None: never a default

    def suits(self, problem: Problem) -> bool:
        return self.when is not None and all(holds(problem, self.tile) for holds in self.when)


def fills(problem: Problem, tile: Tile) -> bool:
    """Arithmetic counts, and there are enough wide tiles for the multiprocessors."""
    return problem.busy > 64 and problem.waves(replace(tile, cluster=1)) >= 0.7


def problems(shape: LayerShape, tokens: int, batched: bool = False) -> Iterator[Problem]:
    mean = shape.mean_load(tokens)
    # Real routers favour some experts twofold, on top of chance.
    busy = min(tokens, 1.5 * mean + 2 * math.sqrt(mean) + 4)
    load = shape.experts * -math.expm1(-mean), mean, busy, batched
    size = shape.format.spec.element.bits / 8
    up_rows = shape.intermediate * (2 if shape.activation.gated else 1)
    yield Problem(shape, True, up_rows, int(shape.hidden * size), *load)
    yield Problem(shape, False, shape.hidden, int(shape.intermediate * size), *load)
