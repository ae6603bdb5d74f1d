"""The launches of the two grouped GEMMs."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from flashinfer_moe.core import Layout, Precision, ceil_div, round_up
from flashinfer_moe.jit import Grid, Late
from flashinfer_moe.kernels.gemm import (
    DEQUANT_COLUMNS,
    TABLE_COLUMNS,
    Gemm,
    Output,
    Packing,
    gen_gemm_module,
)
from flashinfer_moe.kernels.params import Fields
from flashinfer_moe.kernels.routing import Conversion
from flashinfer_moe.runtime.cuda import tensor_maps
from flashinfer_moe.runtime.cuda.launches import fields
from flashinfer_moe.runtime.cuda.launches.operands import (
    activation_stride,
    finds_units,
    input_rows,
    operand_bytes,
    operands,
)
from flashinfer_moe.runtime.cuda.plan import Batch, Chunk, Launch, Rows
from flashinfer_moe.runtime.cuda.shape import LayerShape
from flashinfer_moe.runtime.cuda.tiles import Tactic


@dataclass(frozen=True)
class Projection:
    """One of a batch's two GEMMs."""

    batch: Batch
    gemm: Gemm
    band: int
    columns: int  # of its result, with any padding
    in_place: bool = False  # down: each row's result replaces its presorted token

    @classmethod
    def of(cls, batch: Batch, tactic: Tactic, *, is_up: bool) -> Projection:
        shape = batch.shape
        layout = shape.up_layout if is_up else shape.down_layout
        features = shape.intermediate if is_up else shape.hidden
        groups = shape.groups(is_up)
        gemm = Gemm(
            shape.arch,
            shape.format,
            shape.precision,
            shape.activation if is_up else None,
            operands(shape, tactic.tile).output if is_up else Output[shape.dtype.name],
            tactic.tile,
            fields.row_order(layout, features, is_up and shape.activation.gated).shuffle,
            layout.gate_order.up_first,
            _packing(layout),
            groups is not None and groups.zero_points,
            hooks=is_up and batch.hooks,
            wide_groups=groups is not None and groups.size >= TABLE_COLUMNS and shape.w4a8,
        )
        columns = round_up(features, DEQUANT_COLUMNS) if is_up and shape.dequantizes else features
        return cls(batch, gemm, tactic.band, columns)

    @property
    def slots(self) -> int:
        return self.batch.tokens * self.batch.shape.slots

    @property
    def most_tiles(self) -> int:
        """An upper bound on the tiles of tokens, or on what a cluster takes at a time."""
        return min(self.slots, self.batch.shape.experts + self.slots // self.gemm.tile.tokens)

    @property
    def weight_tiles(self) -> int:
        return ceil_div(self.columns, self.gemm.features)

    @property
    def grid(self) -> Grid:
        tile = self.gemm.tile
        resident = tile.resident * self.batch.multiprocessors // tile.cluster
        clusters = min(self.most_tiles * self.weight_tiles, resident)
        return Grid(clusters * tile.cluster, tile.threads, tile.cluster)


def up(step: Projection, overlaps: bool) -> Launch:
    shape, tile = step.batch.shape, step.gemm.tile
    conversion, row_bytes = operands(shape, tile).tokens, operand_bytes(shape, shape.hidden)

    def argument(chunk: Chunk) -> Fields:
        at, tokens = chunk.scratch, chunk.call.tokens
        rows = input_rows(chunk, shape, step.batch.tokens, tile)
        per_token = conversion.scales_rows
        return {
            **_common(chunk, step, "w13", overlaps, rows, row_bytes),
            "tiles": at["up_tiles"],
            "tile_count": at["totals"],
            "tile_counter": at["tile_counters"],
            "input": rows.start,
            **_token_scales(chunk, shape),
            "row_scales": at["token_scales"] if per_token else chunk.rows(tokens.scale).start,
            "slot_scales": at["slot_weights"] if chunk.call.scales_on_input else None,
            "output": at["activations"],
            "output_scales": at["activation_scales"],
            "input_stride": rows.stride,
            "output_stride": activation_stride(shape),
            "output_scale_stride": step.slots,
            "end_column": step.columns,
            "prefetch_bytes": _prefetch_bytes(step.batch),
            "hooks": _hooks(chunk, step),
        }

    return Launch(gen_gemm_module(step.gemm), step.grid, argument)


def down(
    step: Projection, overlaps: bool, requantize: Conversion, slab: range, index: int
) -> Launch:
    """Computes the columns of `slab`, which is the call's `index`-th."""
    return Launch(
        gen_gemm_module(step.gemm),
        step.grid,
        lambda chunk: down_argument(chunk, step, overlaps, requantize, slab, index),
    )


def down_argument(
    chunk: Chunk, step: Projection, overlaps: bool, requantize: Conversion, slab: range, index: int
) -> Fields:
    shape, at = step.batch.shape, chunk.scratch
    by_row = requantize is Conversion.BLOCK_FP8  # the up GEMM writes its scales by block
    rows = Rows(at["activations"], activation_stride(shape))
    return {
        **_common(chunk, step, "w2", overlaps, rows, operand_bytes(shape, shape.intermediate)),
        "tiles": at["down_tiles"],
        "tile_count": at["totals"].plus(4),
        "tile_counter": at["tile_counters"].plus(4 * (1 + index)),
        "input": rows.start,
        "input_scales": at["activation_scales"],
        "row_scales": at["activation_scales"] if requantize.scales_rows else None,
        "output": at["results"] if step.batch.finalize else chunk.out.start,
        "input_stride": rows.stride,
        "output_stride": 2 * shape.hidden
        if step.batch.finalize
        else chunk.out.stride // shape.slots,
        "input_scale_row_stride": shape.format.scale_columns(shape.intermediate) if by_row else 1,
        "input_scale_block_stride": 1 if by_row else step.slots,
        "first_column": slab.start,
        "end_column": slab.stop,
    }


def _common(
    chunk: Chunk, step: Projection, name: str, overlaps: bool, rows: Rows, row_bytes: int
) -> Fields:
    gemm, weight = step.gemm, getattr(chunk.call.experts, name)
    weights = fields.weights(chunk, name, weight, gemm.gated)
    maps: dict[str, object] = {}
    if gemm.family.uses_tma and weights["row_bytes"] % 16 == 0:  # see gemm/unaligned_rows.cuh
        maps |= tensor_maps.of_weights(gemm, weights, weight.data)
    if not gemm.gathers_tokens:
        maps["token_map"] = tensor_maps.of_tokens(gemm, rows, step.slots, row_bytes, weight.data)
    shape, is_up, units = step.batch.shape, gemm.activation is not None, None
    if finds_units(shape):
        units = chunk.scratch["table_units"].plus(0 if is_up else 4 * shape.experts)
    return maps | {
        "weights": weights,
        "epilogue": fields.epilogue(chunk, chunk.call.experts, is_up, units),
        "token_of_row": chunk.scratch["token_of_row"],
        "slot_of_row": None if step.in_place else chunk.scratch["slot_of_row"],
        "ready_counters": chunk.scratch["ready_counters"] if overlaps else None,
        "input_bytes": row_bytes,
        "band": step.band,
    }


def _token_scales(chunk: Chunk, shape: LayerShape) -> Fields:
    """Of block FP8. The caller's are read where they lie, and in the batched form by expert."""
    given = chunk.call.tokens.block_scale
    if given is None or shape.precision is not Precision.FP8_BLOCK:
        return {
            "input_scales": chunk.scratch["token_scales"],
            "input_scale_row_stride": shape.format.scale_columns(shape.hidden),
            "input_scale_block_stride": 1,
        }
    by_row, by_block = given.stride()[-2:]
    by_expert = given.stride(0) - given.shape[1] * by_row if given.ndim == 3 else 0
    return {
        "input_scales": Late(*chunk.locate(given)).plus(4 * chunk.first * by_row),
        "input_scale_row_stride": by_row,
        "input_scale_block_stride": by_block,
        "input_scale_expert_offset": by_expert,
    }


def _hooks(chunk: Chunk, up: Projection) -> Fields:
    call, shape = chunk.call, up.batch.shape
    starts = [0, shape.intermediate]
    return {
        "addend": chunk.rows(call.up_addend).start,
        "activations": chunk.rows(call.activations_out).start,
        "half_starts": starts if call.addend_up_first == up.gemm.up_first else starts[::-1],
        "fp16": call.out_dtype is torch.float16,
    }


def _packing(layout: Layout) -> Packing:
    if layout.hopper_interleaved:
        return Packing.HOPPER
    return Packing.SWIZZLED if layout.swizzled_scales else Packing.LINEAR


def _prefetch_bytes(batch: Batch) -> int:
    """What memory delivers while so many tokens are routed, as long as L2 can keep it."""
    shape, tokens = batch.shape, batch.likely_tokens
    if shape.mean_load(tokens) < 0.5:  # a block cannot guess its first expert
        return 0
    # Only the first stage is worth it where arithmetic limits the rest, or nothing is routed.
    if shape.dequantizes or shape.w4a8 or batch.batched:
        return 32 << 10
    return (min(48 + tokens // 2, 256) if tokens <= 1024 else 96) << 10  # tokens need L2 as well
