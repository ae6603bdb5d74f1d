"""The launches of the kernels around the GEMMs."""

from __future__ import annotations

from typing import NamedTuple

import torch

from flashinfer_moe.core import Counts, Format, Logits, ceil_div, round_up
from flashinfer_moe.core.layouts import SCALE_TILE_ROWS
from flashinfer_moe.jit import Grid, Late
from flashinfer_moe.kernels import fp4
from flashinfer_moe.kernels import routing as kernels
from flashinfer_moe.kernels.params import Fields
from flashinfer_moe.kernels.routing import Conversion
from flashinfer_moe.kernels.source import Variant
from flashinfer_moe.runtime.cuda.launches import fields
from flashinfer_moe.runtime.cuda.launches.gemm import Projection
from flashinfer_moe.runtime.cuda.launches.operands import (
    activation_stride,
    input_rows,
    operand_bytes,
    operands,
)
from flashinfer_moe.runtime.cuda.plan import Batch, Chunk, Launch, Locate, rows_of

# Up to here one block both routes and sorts, which beats a second launch.
ONE_BLOCK_TOKENS = 16
_LEAST_BLOCK_TOKENS = 8
_MANY_ROWS, _WARP_COLUMNS = 8192, 3072  # of requantize
_BATCHES_RESIDENT = 4  # blocks on a multiprocessor


class Choosers(NamedTuple):
    """The blocks that choose experts."""

    blocks: int
    block_tokens: int
    threads: int
    sorts: bool = False  # with no sort kernel

    @classmethod
    def of(cls, tokens: int, experts: int) -> Choosers:
        block_tokens = max(_LEAST_BLOCK_TOKENS, ceil_div(tokens, kernels.MAX_ROUTING_BLOCKS))
        threads = min(32 * block_tokens, kernels.route_threads(kernels.expert_bucket(experts)))
        return cls(ceil_div(tokens, block_tokens), block_tokens, threads)


def choice_variant(experts: int, arch: str) -> Variant:
    bucket = kernels.expert_bucket(experts)
    return kernels.gen_route_module(bucket, Format.BF16, Conversion.NONE, arch)


def choice_alone(
    choice: Logits, locate: Locate, arch: str, weights: Late, ids: Late
) -> tuple[Variant, Grid, Fields]:
    tokens, experts = choice.logits.shape
    blocks, block_tokens, threads, _ = Choosers.of(tokens, experts)
    chosen = {
        **fields.rule(choice),
        "logits": rows_of(choice.logits, locate).start,
        "bias": rows_of(choice.routing.bias, locate).start,
        "tokens": tokens,
        "weights_out": weights,
        "ids_out": ids,
        "short_ids_out": rows_of(choice.ids_out, locate).start,
    }
    argument = {"choice": chosen, "sort": {"blocks": blocks, "block_tokens": block_tokens}}
    return choice_variant(experts, arch), Grid(blocks, threads), argument


def route_and_sort(up: Projection, down: Projection) -> list[Launch]:
    shape, tokens, tile = up.batch.shape, up.batch.tokens, up.gemm.tile
    bucket, conversion = kernels.expert_bucket(shape.all_experts), operands(shape, tile).tokens
    choosers = Choosers.of(tokens, shape.all_experts)
    threads = max(32 * tokens, round_up(shape.experts, 32), 128)  # a thread sorts each expert
    fits = tokens <= ONE_BLOCK_TOKENS and threads <= kernels.route_threads(bucket)
    if fits and not tile.presorted:
        choosers = Choosers(1, tokens, threads, sorts=True)
    # While one block sorts, another works out the weights.
    blocks, threads = choosers.blocks + choosers.sorts, choosers.threads
    as_they_are = Format.BF16, Conversion.NONE
    converted = (
        as_they_are
        if conversion is Conversion.NONE
        else (shape.quantized_tokens or shape.dtype, conversion)
    )
    by_route, by_sort = (as_they_are, converted) if tile.presorted else (converted, as_they_are)
    if by_route != as_they_are:
        # Half blocks keep more of the conversion's loads in flight, and still route quickly.
        threads = threads if choosers.sorts else min(threads, 512)
        warps = tokens * kernels.conversion_warps(conversion, shape.hidden)
        blocks += ceil_div(32 * warps, threads)

    def argument(chunk: Chunk) -> Fields:
        convert = dict(_convert(chunk, up))
        if conversion is Conversion.NONE:
            convert["columns"] = operand_bytes(shape, shape.hidden) // 2
        return {
            "choice": fields.choice(chunk, tokens),
            "sort": _sort(chunk, choosers, up, down),
            "convert": convert,
            "presorts": tile.presorted,
        }

    variant = kernels.gen_route_module(bucket, *by_route, shape.arch)
    route = Launch(variant, Grid(blocks, threads), argument)
    if choosers.sorts:
        return [route]
    grid = Grid(choosers.blocks, kernels.SORT_THREADS)
    return [route, Launch(kernels.gen_sort_module(shape.arch, *by_sort), grid, argument)]


def tile_batches(up: Projection, down: Projection) -> Launch:
    batch, shape, tile = up.batch, up.batch.shape, up.gemm.tile
    conversion = operands(shape, tile).tokens
    converts = conversion is not Conversion.NONE

    def argument(chunk: Chunk) -> Fields:
        choice, tokens = chunk.call.choice, chunk.call.tokens
        assert isinstance(choice, Counts)
        return {
            "sort": _sort(chunk, Choosers(0, 0, 0), up, down),
            "convert": _convert(chunk, up),
            "counts": chunk.address(choice.counts),
            "first_token": chunk.first,
            "capacity": choice.capacity,
            "scale_padding": tokens.swizzled * (-choice.capacity % SCALE_TILE_ROWS),
        }

    row_threads = 32 * kernels.conversion_warps(conversion, shape.hidden) if converts else 1
    blocks = ceil_div(row_threads * _rows_to_cover(batch), kernels.BATCHES_THREADS)
    grid = Grid(min(blocks, _BATCHES_RESIDENT * batch.multiprocessors), kernels.BATCHES_THREADS)
    source = (shape.quantized_tokens or shape.dtype) if converts else Format.BF16
    return Launch(kernels.gen_batches_module(shape.arch, source, conversion), grid, argument)


def gather_fp4(up: Projection) -> Launch:
    shape, tile = up.batch.shape, up.gemm.tile

    def argument(chunk: Chunk) -> Fields:
        tokens = chunk.rows(chunk.call.tokens.data)
        rows = input_rows(chunk, shape, up.batch.tokens, tile)
        return {
            "tokens": tokens.start,
            "divisors": chunk.address(chunk.call.fp4_divisor),
            "tiles": chunk.scratch["up_tiles"],
            "tile_count": chunk.scratch["totals"],
            "token_of_row": chunk.scratch["token_of_row"],
            "rows": rows.start,
            "token_stride": tokens.stride,
            "row_stride": rows.stride,
            "divisor_stride": fields.expert_stride(chunk.call.fp4_divisor),
            "columns": shape.hidden,
            "tile_blocks": tile.tokens // fp4.GATHER_ROWS,
        }

    grid = Grid(up.most_tiles * tile.tokens // fp4.GATHER_ROWS, fp4.GATHER_THREADS)
    return Launch(fp4.gen_gather_module(shape.format, shape.arch), grid, argument)


def table_units(batch: Batch) -> Launch:
    shape = batch.shape

    def scale_range(chunk: Chunk, name: str) -> Fields:
        scales = getattr(chunk.call.experts, name).block_scale
        groups = shape.groups(is_up=name == "w13")
        return {
            "scales": chunk.address(scales, f"{name}.block_scale", 16),
            "chunks": scales.nbytes // shape.experts // 16,
            "zero_points": groups is not None and groups.zero_points,
            "fp16_scales": scales.dtype is torch.float16,
        }

    def argument(chunk: Chunk) -> Fields:
        matrices = [scale_range(chunk, name) for name in ("w13", "w2")]
        units = chunk.scratch["table_units"]
        return {"matrices": matrices, "units": units, "experts": shape.experts}

    # Only small blocks find room beside the sort's.
    grid = Grid(2 * shape.experts, 128 if 2 * shape.experts > batch.multiprocessors else 1024)
    return Launch(fp4.gen_table_units_module(shape.format, shape.arch), grid, argument)


def requantize(up: Projection, overlaps: bool) -> Launch:
    shape, warps = up.batch.shape, kernels.REQUANTIZE_THREADS // 32
    # Finding its rows takes a warp longer than converting a short one.
    many = up.batch.likely_tokens * shape.slots >= _MANY_ROWS
    warp_rows = max(_WARP_COLUMNS // round_up(shape.intermediate, 1024), 1) if many else 1
    tile_blocks = ceil_div(up.gemm.tile.tokens, warps * warp_rows)

    def argument(chunk: Chunk) -> Fields:
        at = chunk.scratch
        return {
            "convert": {
                **dict.fromkeys(("source", "target"), at["activations"]),
                **dict.fromkeys(("source_stride", "target_stride"), activation_stride(shape)),
                "target_scales": at["activation_scales"],
                "columns": shape.intermediate,
            },
            "tiles": at["up_tiles"],
            "tile_count": at["totals"],
            "ready_counters": at["ready_counters"] if overlaps else None,
            "tile_blocks": tile_blocks,
            "warp_rows": warp_rows,
            "late_tiles": overlaps * ceil_div(up.grid.blocks, up.weight_tiles),
        }

    blocks = min(up.most_tiles * up.gemm.tile.cluster * tile_blocks, _rows_to_cover(up.batch))
    variant = kernels.gen_requantize_module(operands(shape, up.gemm.tile).requantize, shape.arch)
    return Launch(variant, Grid(blocks, kernels.REQUANTIZE_THREADS), argument)


def finalize(batch: Batch, slab: range) -> Launch:
    shape = batch.shape
    filled = batch.likely_rows / batch.tokens
    most = min(int(kernels.FINALIZE_WARP_SLOTS / filled), 32 // shape.slots)
    # A small batch needs its warps more than it needs loads in flight in each.
    warp_tokens = max(most, 1) if batch.tokens >= 256 else 1

    def argument(chunk: Chunk) -> Fields:
        at, out = chunk.scratch, chunk.out
        return {
            "rows": at["results"].plus(2 * slab.start),
            "result_of_slot": at["result_of_slot"],
            "slot_weights": None if chunk.call.scales_on_input else at["slot_weights"],
            "out": out.start and out.start.plus(2 * slab.start),
            "out_stride": out.stride,
            "tokens": batch.tokens,
            "slots": shape.slots,
            "warp_tokens": warp_tokens,
            "chunks": len(slab) // 8,
            "row_chunks": shape.hidden // 8,
        }

    warps = ceil_div(batch.tokens, warp_tokens) * ceil_div(len(slab), kernels.FINALIZE_WARP_COLUMNS)
    grid = _grid_of_warps(warps, kernels.FINALIZE_THREADS)
    return Launch(kernels.gen_finalize_module(shape.dtype, shape.arch), grid, argument)


def _convert(chunk: Chunk, up: Projection) -> Fields:
    rows = input_rows(chunk, up.batch.shape, up.batch.tokens, up.gemm.tile)
    return {
        **fields.token_source(chunk, chunk.call.experts, up.batch.tokens),
        "target": rows.start,
        "target_scales": chunk.scratch["token_scales"],
        "target_stride": rows.stride,
    }


def _rows_to_cover(batch: Batch) -> int:
    """With a warp each. Should more exist, the warps loop."""
    return min(batch.tokens, max(2 * batch.likely_tokens, 256)) * batch.shape.slots


def _sort(chunk: Chunk, choosers: Choosers, up: Projection, down: Projection) -> Fields:
    at = chunk.scratch
    names = ("counts", "placements", "slot_weights", "token_of_row", "slot_of_row", "totals")
    return {
        **{name: at[name] for name in (*names, "tile_counters", "ready_counters")},
        "local": fields.local_experts(chunk),
        "result_of_slot": chunk.row_of_slot or at["result_of_slot"],
        "results_by_row": down.in_place,
        "up": _tiling(up, at["up_tiles"]),
        "down": _tiling(down, at["down_tiles"]),
        "tile_signals": up.weight_tiles * up.gemm.tile.tile_warps,
        "first_slot": 0 if up.batch.finalize else chunk.first * up.batch.shape.slots,
        "blocks": choosers.blocks,
        "block_tokens": choosers.block_tokens,
        "sorts_in_route": choosers.sorts,
    }


def _tiling(step: Projection, tiles: Late) -> Fields:
    tile, width = step.gemm.tile, step.gemm.token_step
    return {"tiles": tiles, "tokens": tile.tokens, "step": width, "cluster": tile.cluster}


def _grid_of_warps(warps: int, threads: int) -> Grid:
    return Grid(ceil_div(32 * warps, threads), threads)
