"""A few tokens in two launches, with no sort, finalize or zeroed memory.

Its sums over K are split by the batch's size, so a token's last bits depend on that.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from flashinfer_moe.core import MAX_EXPERTS, Layout
from flashinfer_moe.core.layouts import repacked
from flashinfer_moe.kernels.gemv import MAX_STAGED_BYTES, ROUTER_TOKENS, SLOT_BYTES
from flashinfer_moe.kernels.routing import EXPERT_BUCKETS
from flashinfer_moe.runtime.cuda.launches import gemv
from flashinfer_moe.runtime.cuda.plan import (
    LARGEST_CARD,
    SMALLEST_CARD,
    Batch,
    BlockShape,
    Buffers,
    Plan,
)
from flashinfer_moe.runtime.cuda.shape import LayerShape

MOST_TOKENS = ROUTER_TOKENS
_BUCKETS = EXPERT_BUCKETS[:3]  # more experts would not fit the up kernel's registers
# Of the weights that one token reads. The grouped GEMM streams faster, once it has started.
_TINY_BYTES, _SMALL_BYTES, _MOST_BYTES = 24e6, 80e6, 160e6
_NARROW = 1024  # every block of the down kernel stages all of a token's intermediates


def takes(batch: Batch) -> bool:
    return batch.tokens <= _most_tokens(batch) and batch.tactics is None and can_run(batch)


def can_run(batch: Batch) -> bool:
    shapes = filter(None, (batch.shape, batch.block and batch.block.shared))
    staged = (gemv.staged_bytes(batch, is_up) for is_up in (True, False))
    plain = not (batch.invariant or batch.hooks)
    return plain and all(map(_reads, shapes)) and max(staged) <= MAX_STAGED_BYTES


def plan(batch: Batch) -> Plan:
    launches = [gemv.up(batch), gemv.down(batch)]
    sizes = dict(buffers(batch.shape, batch.tokens))
    if batch.block is None:
        return Plan(launches, sizes)
    shared = batch.block.shared.intermediate if batch.block.shared else 0
    by_token = {"logits": 4 * MAX_EXPERTS, "shared_gates": 4, "shared_intermediate": 2 * shared}
    sizes = {name: size * batch.tokens for name, size in by_token.items()} | sizes
    return Plan([gemv.router(batch), *launches], sizes)


def buffers(shape: LayerShape, tokens: int) -> Buffers:
    rows = min(tokens, MOST_TOKENS) * shape.slots
    return {"slots": SLOT_BYTES * rows, "intermediate": 2 * rows * shape.intermediate}


def plans_for_all_sizes(shape: LayerShape) -> Iterator[Plan]:
    if _reads(shape):
        yield from (plan(Batch(replace(shape, routed_experts=n), 1)) for n in _BUCKETS)
        yield plan(Batch(shape, 1, block=BlockShape()))
        # The down kernel is light on a crowded card, if each of its warps has one slot.
        for multiprocessors, intermediate in product((SMALLEST_CARD, LARGEST_CARD), (128, 1024)):
            own = replace(shape, slots=1, hidden=1024, intermediate=intermediate)
            yield plan(Batch(own, 1, multiprocessors=multiprocessors))


def _most_tokens(batch: Batch) -> int:
    """Each token reads its experts for itself, so only the launches saved can pay for more."""
    shape = batch.shape
    weights = shape.hidden * shape.intermediate * (2 + shape.activation.gated)
    visited = shape.mean_load(1) * shape.experts
    size = visited * weights * shape.format.spec.element.bits / 8
    if size > _MOST_BYTES:
        return 0
    if batch.block:
        return MOST_TOKENS if batch.block.shared else 2
    if size > _SMALL_BYTES or shape.intermediate > _NARROW:
        return 1
    # Dequantising costs the GEMM more than the GEMV.
    return 3 if size <= _TINY_BYTES and shape.dequantizes else 2


def _reads(shape: LayerShape) -> bool:
    """Weights with repacked scales, whatever the order of their rows and columns."""
    layouts: tuple[Layout, ...] = (shape.up_layout, shape.down_layout)
    aligned = shape.intermediate * shape.format.spec.element.bits % 128 == 0
    return (
        aligned
        and shape.precision is shape.format.spec.precision
        and shape.all_experts <= _BUCKETS[-1]
        and all(
            replace(own, shuffle=0, k_blocked=False) == repacked(shape.format, own.gate_order)
            for own in layouts
        )
    )
