"""The launches of a few tokens' kernels, and how each shares out its warps."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from flashinfer_moe.core import ExpertSet, Format, Precision, ceil_div, round_up
from flashinfer_moe.jit import Grid, Late
from flashinfer_moe.kernels import gemv as kernels
from flashinfer_moe.kernels.gemv import TILE_ROWS, Gemv
from flashinfer_moe.kernels.params import Fields
from flashinfer_moe.kernels.routing import Conversion, expert_bucket
from flashinfer_moe.kernels.source import Variant
from flashinfer_moe.runtime.cuda.launches import fields
from flashinfer_moe.runtime.cuda.plan import Batch, Chunk, Launch, rows_of
from flashinfer_moe.runtime.cuda.shape import LayerShape

_WARPS_PER_SM = 16  # enough loads in flight, and all still fit in one wave
_MOST_WARPS_PER_SM = 24  # of a down kernel that is not light
_MOST_UP_PARTS = 8
_LEAD_STEPS = 8


@dataclass(frozen=True)
class Projection:
    """The up or the down projection, of the routed experts or of the shared one."""

    batch: Batch
    shape: LayerShape
    is_up: bool

    @cached_property
    def gemv(self) -> Gemv:
        shape, groups = self.shape, self.shape.groups(self.is_up)
        layout = shape.up_layout if self.is_up else shape.down_layout
        options = groups is not None and groups.zero_points, layout.shuffle > 0, layout.k_blocked
        intermediate = Format.BF16 if shape.format.quantized else shape.format
        if not self.is_up:
            cast = self._cast(shape.static_activations)
            return Gemv(shape.format, intermediate, cast, None, shape.dtype, *options)
        source = shape.quantized_tokens or shape.dtype
        cast = self._cast(shape.static_scales or source.quantized)
        return Gemv(shape.format, source, cast, shape.activation, intermediate, *options)

    @property
    def light_gemv(self) -> Gemv:
        """A dequantising kernel fits 64 registers only without its loop."""
        short = self.shape.dequantizes and self.part_steps <= kernels.LIGHT_STEPS_IN_FLIGHT
        return replace(self.gemv, light=True, short=short)

    @property
    def depth(self) -> int:
        return self.shape.hidden if self.is_up else self.shape.intermediate

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, self.gemv.step_columns)

    @property
    def tiles(self) -> int:
        up_rows = self.shape.intermediate * (1 + self.shape.activation.gated)
        return ceil_div(up_rows if self.is_up else self.shape.hidden, TILE_ROWS)

    @property
    def part_steps(self) -> int:
        if self.is_up:
            return ceil_div(self.steps, self.parts)
        if self.gemv.conversion is Conversion.TOKEN_FP8:  # its scale needs the whole row
            return self.steps
        splits = self.steps > 4 and 2 * self.shape.slots <= kernels.MAX_WARPS
        parts = kernels.MAX_DOWN_PARTS if splits else 1
        return round_up(ceil_div(self.steps, parts), 1 + self.shape.format.tiled)

    @property
    def parts(self) -> int:
        return up_parts(self.batch) if self.is_up else ceil_div(self.steps, self.part_steps)

    @property
    def blocks(self) -> int:
        """Of the up kernel, for one slot."""
        return ceil_div(self.tiles, up_warps(self.batch) // self.parts)

    @property
    def staged_bytes(self) -> int:
        """Of a block of the up kernel, or of a warp of the down kernel, with scales."""
        steps = self.steps if self.is_up else self.part_steps
        return steps * self.gemv.step_input_bytes + round_up(2 * steps + 2, 16)

    def argument(self, chunk: Chunk, experts: ExpertSet, rows: Late) -> Fields:
        """`rows` are those of the intermediate."""
        name, weight = ("w13", experts.w13) if self.is_up else ("w2", experts.w2)
        gated = self.is_up and experts.activation.gated
        order = fields.row_order(weight.layout, weight.rows // (1 + gated), gated)
        argument = {
            "weights": fields.weights(chunk, name, weight, gated),
            "shuffle_bits": order.shuffle // 16,
            "epilogue": fields.epilogue(chunk, experts, self.is_up),
            "parts": self.parts,
            "part_steps": self.part_steps,
        }
        if not self.is_up:
            source = {"source": rows, "source_stride": 2 * self.depth, "columns": self.depth}
            return argument | {"input": source}
        tokens = chunk.call.tokens
        scales = tokens.block_scale if tokens.format.tiled else None
        return argument | {
            "input": fields.token_source(chunk, experts, self.batch.tokens),
            "input_scales": chunk.rows(scales).start,
            "input_scale_row_stride": None if scales is None else scales.stride(0),
            "input_scale_block_stride": None if scales is None else scales.stride(1),
            "row_scales": chunk.rows(tokens.scale).start,
            "output": rows,
            "blocks": self.blocks,
            "up_first": weight.layout.gate_order.up_first,
        }

    def _cast(self, static: bool) -> Conversion:
        """Tokens that arrive in FP8 stay as they are, which is a static cast at scale 1."""
        match self.shape.precision:
            case Precision.BF16:
                return Conversion.DEQUANT_ORDER
            case Precision.FP8_ROW:
                return Conversion.STATIC_FP8 if static else Conversion.TOKEN_FP8
            case Precision.FP8_BLOCK:
                return Conversion.STATIC_FP8 if static else Conversion.BLOCK_FP8
        return Conversion.NONE


def projections(batch: Batch, is_up: bool) -> list[Projection]:
    """Of the routed experts, and then of any shared one."""
    shapes = (batch.shape, batch.block and batch.block.shared)
    return [Projection(batch, shape, is_up) for shape in shapes if shape]


def up_parts(batch: Batch) -> int:
    """How many warps share a tile of the up kernel."""
    each = projections(batch, is_up=True)
    tiles = batch.tokens * sum(step.tiles * step.shape.slots for step in each)
    parts = _WARPS_PER_SM * batch.multiprocessors // tiles
    return max(min(parts, _MOST_UP_PARTS, each[0].steps), 1)


def up_warps(batch: Batch) -> int:
    """Of a block. Dequantising is work enough to need small blocks, which spread evenly."""
    parts = up_parts(batch)
    return round_up(4, parts) if batch.shape.dequantizes else 8 // parts * parts


def staged_bytes(batch: Batch, is_up: bool) -> int:
    """Of a block."""
    each = max(step.staged_bytes for step in projections(batch, is_up))
    return each if is_up else each * sum(_down_warps(batch))


def up(batch: Batch) -> Launch:
    routed, *shared = projections(batch, is_up=True)
    blocks = 1 + sum(step.blocks * step.shape.slots for step in (routed, *shared))
    variant = _variant(batch, True, expert_bucket(batch.shape.all_experts))
    grid = Grid(
        blocks, 32 * up_warps(batch), rows=batch.tokens, shared_bytes=staged_bytes(batch, True)
    )
    return Launch(variant, grid, lambda chunk: _argument(chunk, batch, is_up=True))


def down(batch: Batch) -> Launch:
    (routed, *_), warps = projections(batch, is_up=False), _down_warps(batch)
    size = staged_bytes(batch, is_up=False)

    def argument(chunk: Chunk) -> Fields:
        own = {"routed_warps": warps[0], "staged_bytes": size // sum(warps)}
        return {**_argument(chunk, batch, is_up=False), **own}

    grid = Grid(routed.tiles, 32 * sum(warps), rows=batch.tokens, shared_bytes=size)
    return Launch(_variant(batch, False, 0), grid, argument)


def _down_warps(batch: Batch) -> list[int]:
    steps = projections(batch, is_up=False)
    return [min(step.shape.slots * step.parts, kernels.MAX_WARPS) for step in steps]


def _is_crowded(batch: Batch) -> bool:
    """Whether some blocks of the down kernel would find no room until others had ended."""
    routed, *shared = projections(batch, is_up=False)
    warps, blocks = routed.shape.slots * routed.parts, batch.tokens * routed.tiles
    if shared or warps > kernels.MAX_WARPS:  # these leave a light kernel too few registers
        return False
    # Dequantising takes so long that all blocks should start beside the up kernel.
    room = _WARPS_PER_SM if batch.shape.dequantizes else _MOST_WARPS_PER_SM
    return ceil_div(blocks, batch.multiprocessors) * warps > room


def _variant(batch: Batch, is_up: bool, bucket: int) -> Variant:
    light = not is_up and _is_crowded(batch)
    routed, *shared = (
        step.light_gemv if light else step.gemv for step in projections(batch, is_up)
    )
    return kernels.gen_gemv_module(routed, shared[0] if shared else None, bucket, batch.shape.arch)


def _argument(chunk: Chunk, batch: Batch, is_up: bool) -> Fields:
    shape, (routed, *shared) = batch.shape, projections(batch, is_up)
    at, call, block = chunk.scratch, chunk.call, chunk.block
    parts = {"routed": routed.argument(chunk, call.experts, at["intermediate"])}
    if block and block.shared_expert:
        parts["shared"] = shared[0].argument(chunk, block.shared_expert, at["shared_intermediate"])
    return parts | {
        "choice": fields.choice(chunk, batch.tokens),
        "local": fields.local_experts(chunk),
        "slots": at["slots"],
        "shared_gates": at["shared_gates"] if batch.block and batch.block.gated else None,
        "row_of_slot": chunk.row_of_slot,
        "out": chunk.out.start,
        "out_stride": chunk.out.stride if batch.finalize else 2 * shape.hidden,
        "first_slot": chunk.first * shape.slots,
        "scales_on_input": call.scales_on_input,
        "lead_steps": _LEAD_STEPS,
    }


def router(batch: Batch) -> Launch:
    assert batch.block is not None

    def argument(chunk: Chunk) -> Fields:
        def of(name: str, weights: Tensor | None, output: str) -> Fields:
            if weights is None:
                return {}
            return {
                "weights": chunk.address(weights, name, 16),
                "output": chunk.scratch[output],
                "row_stride": rows_of(weights, chunk.locate).stride,
                "rows": len(weights),
                "dtype": weights.dtype,
            }

        block, tokens = chunk.block, chunk.rows(chunk.call.tokens.data)
        assert block is not None
        return {
            "router": of("router", block.router, "logits"),
            "gate": of("shared_gate", block.shared_gate, "shared_gates"),
            "bias": chunk.address(block.router_bias),
            "bias_dtype": None if block.router_bias is None else block.router_bias.dtype,
            "input": tokens.start,
            "input_stride": tokens.stride,
            "tokens": batch.tokens,
            "chunks": batch.shape.hidden // 8,
        }

    grid = Grid(batch.shape.all_experts + batch.block.gated, kernels.ROUTER_THREADS)
    return Launch(kernels.gen_router_module(batch.shape.dtype, batch.shape.arch), grid, argument)
