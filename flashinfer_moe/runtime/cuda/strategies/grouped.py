"""Sorts the slots by expert and runs two grouped GEMMs. It takes any batch.

The chain is route, [sort,] [gather or units,] up, [requantize,] and then down and finalize for each
slab.
"""

from collections.abc import Iterator
from dataclasses import replace

from flashinfer_moe.core import FP8_BLOCK_SIZE, ceil_div, round_up
from flashinfer_moe.kernels.gemm import Tile
from flashinfer_moe.kernels.hardware import hardware
from flashinfer_moe.kernels.routing import (
    EXPERT_BUCKETS,
    MAX_GEMM_LAUNCHES,
    MAX_ROUTING_BLOCKS,
    Conversion,
)
from flashinfer_moe.runtime.cuda import tiles
from flashinfer_moe.runtime.cuda.launches import gemm, routing
from flashinfer_moe.runtime.cuda.launches.operands import (
    CONVERTED_BYTES,
    activation_stride,
    finds_units,
    input_buffer,
    operand_bytes,
    operands,
    presorted_stride,
)
from flashinfer_moe.runtime.cuda.plan import Batch, Buffers, Launch, Plan
from flashinfer_moe.runtime.cuda.shape import LayerShape

_ROW_BYTES = 5 << 20  # of the down GEMM's input, which L2 keeps beside a slab
_SIGNALLED_ROWS = 256  # fewer are requantised sooner than the up GEMM signals them
_MOST_SLABS = 8  # beyond that, the gaps between launches cost what L2 saves
_SLAB_STEP = 256  # columns: whole tiles, and whole lines for finalize to discard


def takes(batch: Batch) -> bool:
    return True


def plan(batch: Batch) -> Plan:
    up, down = projections(batch)
    launches = [*routing.route_and_sort(up, down), *after_sort(up, down)]
    return Plan(launches, buffers(batch.shape, batch.tokens))


def projections(batch: Batch) -> tuple[gemm.Projection, gemm.Projection]:
    tactics = batch.tactics
    if not (tactics and all(batch.allows(own.tile) for own in tactics)):
        tactics = tiles.choose_tactics(
            batch.shape, batch.likely_tokens, batch.allows, batch.batched
        )
    up = gemm.Projection.of(batch, tactics[0], is_up=True)
    down = gemm.Projection.of(batch, tactics[1], is_up=False)
    return up, replace(down, in_place=_is_in_place(batch, up.gemm.tile))


def after_sort(up: gemm.Projection, down: gemm.Projection) -> list[Launch]:
    batch, tile = up.batch, up.gemm.tile
    requantize, overlaps = operands(batch.shape, tile).requantize, gemms_overlap(up, down)
    launches = up_launches(up, overlaps)
    for index, slab in enumerate(slabs(batch)):
        launches.append(gemm.down(down, overlaps, requantize, slab, index))
        if batch.finalize:
            launches.append(routing.finalize(batch, slab))
    return launches


def up_launches(up: gemm.Projection, overlaps: bool) -> list[Launch]:
    """From the sort to the down GEMM's input."""
    batch, tile = up.batch, up.gemm.tile
    launches = [routing.gather_fp4(up)] if batch.shape.w4a4 else []
    if finds_units(batch.shape):
        launches.append(routing.table_units(batch))
    if operands(batch.shape, tile).requantize is Conversion.NONE:
        return [*launches, gemm.up(up, overlaps)]
    rows = batch.likely_tokens * batch.shape.slots
    signals = rows >= _SIGNALLED_ROWS and ends_expert_by_expert(batch, tile)
    return [*launches, gemm.up(up, signals), routing.requantize(up, signals)]


def buffers(shape: LayerShape, tokens: int) -> Buffers:
    fp8, slots = shape.precision.is_fp8, tokens * shape.slots
    token_bytes = operand_bytes(shape, shape.hidden)
    by_slot = ("placements", "slot_weights", "result_of_slot", "token_of_row", "slot_of_row")
    return {
        "totals": 8,
        "tile_counters": 4 * MAX_GEMM_LAUNCHES,
        "ready_counters": 4 * shape.experts,
        **dict.fromkeys(("up_tiles", "down_tiles"), 8 * (slots // 8 + 2 * shape.experts)),
        "counts": 4 * min(tokens, MAX_ROUTING_BLOCKS) * shape.experts,
        **dict.fromkeys(by_slot, 4 * slots),
        "token_scales": fp8 * 4 * tokens * ceil_div(shape.hidden, FP8_BLOCK_SIZE),
        "activation_scales": fp8 * 4 * slots * ceil_div(shape.intermediate, FP8_BLOCK_SIZE),
        "table_units": finds_units(shape) * 8 * shape.experts,
        "converted_tokens": shape.format.quantized * min(tokens * token_bytes, CONVERTED_BYTES),
        "activations": slots * activation_stride(shape),
        # Until the down GEMM writes it, it holds tokens: presorted, or too large for the above.
        "results": slots * presorted_stride(shape),
    }


def plans_for_all_sizes(shape: LayerShape) -> Iterator[Plan]:
    yield from (plan(Batch(shape, 1 << 16, tactics=pair)) for pair in tiles.all_tactics(shape))
    yield from (plan(Batch(replace(shape, routed_experts=size), 1)) for size in EXPERT_BUCKETS)


def ends_expert_by_expert(batch: Batch, up_tile: Tile) -> bool:
    """Whether the next kernel can start on the first experts before the up GEMM has ended."""
    up, _ = tiles.problems(batch.shape, batch.likely_tokens)
    several_waves = up.waves(up_tile) > up_tile.resident  # in one, all experts end together
    return several_waves and hardware(batch.shape.arch).dependent_launch


def gemms_overlap(up: gemm.Projection, down: gemm.Projection) -> bool:
    batch, shape, tile = up.batch, up.batch.shape, up.gemm.tile
    shares_buffer = batch.finalize and input_buffer(shape, batch.tokens, tile) == "results"
    spares_tokens = down.in_place or not shares_buffer  # which the up GEMM has yet to read
    is_next = operands(shape, tile).requantize is Conversion.NONE
    return is_next and spares_tokens and ends_expert_by_expert(batch, tile)


def slabs(batch: Batch) -> list[range]:
    """Results that are summed slab by slab never leave L2, but each slab reads the rows again."""
    shape, rows, width = batch.shape, round(batch.likely_rows), batch.shape.hidden
    room = hardware(shape.arch).family.slab_bytes
    rows_stay_too = rows * operand_bytes(shape, shape.intermediate) <= _ROW_BYTES
    if batch.finalize and rows_stay_too and room < 2 * rows * width <= _MOST_SLABS * room:
        width = round_up(ceil_div(width, ceil_div(2 * rows * width, room)), _SLAB_STEP)
    return [range(shape.hidden)[first : first + width] for first in range(0, shape.hidden, width)]


def _is_in_place(batch: Batch, up_tile: Tile) -> bool:
    """Whether each result can replace its own presorted token."""
    same_rows = presorted_stride(batch.shape) == 2 * batch.shape.hidden
    return up_tile.presorted and batch.finalize and same_rows
