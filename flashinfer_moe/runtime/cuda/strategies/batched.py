"""Tokens that come in a batch for each expert, with counts that only the device knows.

One kernel takes the place of route and sort. The up GEMM reads the tokens that exist from where
they lie, and the down GEMM writes each result to its token's place.
"""

from collections.abc import Iterator
from dataclasses import replace

from flashinfer_moe.runtime.cuda import tiles
from flashinfer_moe.runtime.cuda.launches import gemm, routing
from flashinfer_moe.runtime.cuda.launches.operands import input_buffer
from flashinfer_moe.runtime.cuda.plan import Batch, Buffers, Plan
from flashinfer_moe.runtime.cuda.shape import LayerShape
from flashinfer_moe.runtime.cuda.strategies import grouped


def takes(batch: Batch) -> bool:
    return batch.batched


def plan(batch: Batch) -> Plan:
    up, down = grouped.projections(batch._replace(finalize=False))
    sizes = dict(buffers(batch.shape, batch.tokens))
    if input_buffer(batch.shape, batch.tokens, up.gemm.tile) != "results":
        del sizes["results"]
    gemms = [gemm.up(up, overlaps=False)] if batch.up_only else grouped.after_sort(up, down)
    return Plan([routing.tile_batches(up, down), *gemms], sizes)


def buffers(shape: LayerShape, tokens: int) -> Buffers:
    return grouped.buffers(shape, tokens)


def plans_for_all_sizes(shape: LayerShape) -> Iterator[Plan]:
    if not (shape.w4a4 or shape.quantized_tokens):
        pairs = tiles.all_tactics(shape, batched=True)
        own = [pair for pair in pairs if any(tactic.tile.batched for tactic in pair)]
        yield from (plan(Batch(shape, 1, tactics=pair, batched=True)) for pair in (None, *own))
        if shape.format.tiled and not shape.input_dtype:  # such tokens may come quantised
            yield plan(Batch(replace(shape, quantized_tokens=shape.format), 1, batched=True))
