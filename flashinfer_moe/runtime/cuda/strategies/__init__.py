"""The ways to run a layer. Each is a module of pure functions from sizes to a plan."""

import functools
from collections.abc import Iterator
from typing import Protocol

from flashinfer_moe.runtime.cuda.plan import Batch, Buffers, Plan
from flashinfer_moe.runtime.cuda.shape import LayerShape
from flashinfer_moe.runtime.cuda.strategies import batched, few_tokens, grouped, summing


class Strategy(Protocol):
    def takes(self, batch: Batch) -> bool:
        """Whether it can run the batch, and is faster there than the strategies after it."""

    def plan(self, batch: Batch) -> Plan: ...

    def buffers(self, shape: LayerShape, tokens: int) -> Buffers:
        """Enough for any of its plans for that many tokens, or fewer."""

    def plans_for_all_sizes(self, shape: LayerShape) -> Iterator[Plan]:
        """They launch every variant that this format, activation and layout get by default."""


STRATEGIES: tuple[Strategy, ...] = (batched, few_tokens, summing, grouped)


def strategy_for(batch: Batch) -> Strategy:
    return next(strategy for strategy in STRATEGIES if strategy.takes(batch))


@functools.lru_cache(maxsize=256)
def make_plan(batch: Batch) -> Plan:
    return strategy_for(batch).plan(batch)
