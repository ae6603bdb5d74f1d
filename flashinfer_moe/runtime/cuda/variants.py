"""Lists the kernel variants that a layer can launch, for warm-up and for ahead-of-time builds.

The lists hold for every card of an architecture, however many multiprocessors it has.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from flashinfer_moe.core import Counts
from flashinfer_moe.kernels.routing import EXPERT_BUCKETS
from flashinfer_moe.kernels.source import Variant
from flashinfer_moe.runtime.cuda import tiles
from flashinfer_moe.runtime.cuda.launches.routing import choice_variant
from flashinfer_moe.runtime.cuda.plan import LARGEST_CARD, SMALLEST_CARD, Batch, BlockShape, Plan
from flashinfer_moe.runtime.cuda.shape import LayerShape
from flashinfer_moe.runtime.cuda.strategies import STRATEGIES, few_tokens, make_plan, summing

_ANY_BATCH, _ANY_COUNT = 1 << 22, 2048


def variants_for_layer(
    shape: LayerShape, max_tokens: int = _ANY_BATCH, hooks: bool = False
) -> list[Variant]:
    """Everything that any batch of up to `max_tokens` launches, whatever its other options."""
    plans = [
        plan
        for finalize, invariant in itertools.product((True, False), repeat=2)
        for low, high in _steps(max_tokens)
        for plan in _plans_between(Batch(shape, low, finalize, invariant, hooks=hooks), high)
    ]
    largest = Batch(shape, max_tokens, hooks=hooks)
    plans += _few_token_plans(largest)
    if summing.takes_on_some_card(largest):
        plans.append(summing.plan(largest))
    return _variants(plans, [choice_variant(shape.all_experts, shape.arch)])


def variants_for_batches(shape: LayerShape, up_only: bool = False) -> list[Variant]:
    """Everything that the batched form launches. The up GEMM alone is given no expected count."""
    shape = replace(shape, slots=1, routed_experts=shape.experts)
    most = shape.experts * (Counts.expected if up_only else _ANY_COUNT)
    batch = Batch(shape, _ANY_BATCH, hooks=up_only, batched=True, up_only=up_only)
    pairs = _steps(most)
    return _variants(
        (plan for low, high in pairs for plan in _plans_between(batch._replace(likely=low), high)),
        [],
    )


def variants_with_hooks(shape: LayerShape) -> list[Variant]:
    """What LoRA launches beyond `variants_for_all_sizes`."""
    batches = (Batch(shape, 1 << 16, tactics=pair, hooks=True) for pair in tiles.all_tactics(shape))
    return _variants(map(make_plan, batches), [])


def variants_for_block(shape: LayerShape, shared: LayerShape | None) -> list[Variant]:
    """What `moe_block` launches beyond the variants of its parts."""
    return _variants(_few_token_plans(Batch(shape, _ANY_BATCH, block=BlockShape(shared))), [])


def variants_for_all_sizes(shape: LayerShape) -> list[Variant]:
    """Everything that this format, activation and layout launch, whatever the layer's sizes."""
    plans = (plan for strategy in STRATEGIES for plan in strategy.plans_for_all_sizes(shape))
    return _variants(plans, [choice_variant(size, shape.arch) for size in EXPERT_BUCKETS])


def _few_token_plans(largest: Batch) -> Iterator[Plan]:
    counts = range(1, min(largest.tokens, few_tokens.MOST_TOKENS) + 1)
    batches = (
        largest._replace(tokens=tokens, multiprocessors=multiprocessors)
        for tokens, multiprocessors in itertools.product(counts, (SMALLEST_CARD, LARGEST_CARD))
    )
    return map(few_tokens.plan, filter(few_tokens.takes, batches))


def _steps(most: int) -> list[tuple[int, int]]:
    """Short ones, since a choice of pairs or single blocks comes and goes as tokens grow."""
    counts = {round(most / 1.1**n) for n in range(round(math.log(max(most, 1), 1.1)))}
    return list(itertools.pairwise([1, *sorted(counts | {most})])) if most else []


def _plans_between(batch: Batch, high: int) -> Iterator[Plan]:
    """Bisects, to find a tile that serves only a few counts."""

    def of(tokens: int) -> Batch:
        return batch._replace(likely=tokens) if batch.batched else batch._replace(tokens=tokens)

    low, first, last = batch.likely_tokens, make_plan(batch), make_plan(of(high))
    if high - low <= 1 or first.variants == last.variants:
        yield from (first, last)
        return
    middle = max(math.isqrt(low * high), low + 1)
    yield from _plans_between(batch, middle)
    yield from _plans_between(of(middle), high)


def _variants(plans: Iterable[Plan], others: Iterable[Variant]) -> list[Variant]:
    launched = (launch.variant for plan in plans for launch in plan.launches)
    return list({variant.spec.name: variant for variant in (*launched, *others)}.values())
