"""Packs the kernels' arguments. The structs under csrc/ say what each field means."""

from __future__ import annotations

import struct
from dataclasses import dataclass

import torch
from torch import Tensor

from flashinfer_moe.backends.cuda.device import address, aligned_address
from flashinfer_moe.backends.cuda.plan import GemmPlan, Plan, RoutePlan
from flashinfer_moe.backends.cuda.tensor_maps import token_map, weight_map
from flashinfer_moe.backends.cuda.workspace import Offsets, activation_stride, operand_bytes
from flashinfer_moe.kernels.gemm import GEMM_PARAMS
from flashinfer_moe.kernels.routing import (
    CHOICE_PARAMS,
    CONVERT_PARAMS,
    FINALIZE_PARAMS,
    PREFETCH_PARAMS,
    PRESORT_PARAMS,
    SORT_PARAMS,
    TILING,
    Conversion,
)
from flashinfer_moe.model import (
    FP8_BLOCK_SIZE,
    ActivationKind,
    Call,
    Choices,
    ExpertSet,
    Logits,
    Scoring,
    Weight,
    ceil_div,
)

# The enums of formats/dtype.cuh, routing/params.cuh and gemm/params.cuh.
_DTYPES = {
    dtype: code
    for code, dtype in enumerate(
        (torch.float32, torch.bfloat16, torch.float16, torch.int16, torch.int32, torch.int64)
    )
}
_SCORINGS = {Scoring.SOFTMAX: 0, Scoring.SIGMOID: 1, Scoring.IDENTITY: 2, Scoring.SQRT_SOFTPLUS: 3}
_RAW_BIAS, _RAW_BETA, _RAW_LIMIT = 1, 2, 4

_PREFETCH_BYTES = 16 << 20  # about what memory delivers while tokens are routed
_LEAST_PREFETCH = 512  # bytes of a row: memory is slower to fetch shorter runs

_PER_EXPERT = struct.Struct("Qif")
_ONE = _PER_EXPERT.pack(0, 0, 1.0)


def _row_address(tensor: Tensor | None, row: int) -> int:
    if tensor is None:
        return 0
    return tensor.data_ptr() + (row and row * tensor.stride(0) * tensor.element_size())


def _row_stride(tensor: Tensor) -> int:
    """In bytes. PyTorch lets a single row have any stride."""
    return tensor.stride(0) * tensor.element_size() if tensor.shape[0] > 1 else 0


def _dtype(tensor: Tensor | None) -> int:
    return 0 if tensor is None else _DTYPES[tensor.dtype]


def _per_expert(value: Tensor | float | None) -> bytes:
    if value is None:
        return _ONE
    if isinstance(value, float):
        return _PER_EXPERT.pack(0, 0, value)
    return _PER_EXPERT.pack(value.data_ptr(), value.stride(0) if value.numel() > 1 else 0, 0)


def _weight_scales(scale: Tensor | None) -> bytes:
    """Those of the gate and of the up rows."""
    if scale is None or scale.ndim < 2 or scale.shape[1] < 2:
        return _per_expert(scale) * 2
    up = scale.data_ptr() + 4 * scale.stride(1)
    return _per_expert(scale) + _PER_EXPERT.pack(up, scale.stride(0), 0)


def _tiling(plan: GemmPlan, tiles: int) -> bytes:
    tile = plan.gemm.tile
    return TILING.pack(tiles=tiles, tokens=tile.tokens, step=tile.token_step, cluster=tile.cluster)


def choice_params(
    choice: Logits | Choices,
    first: int,
    tokens: int,
    weights_out: Tensor | None,
    ids_out: Tensor | None,
) -> bytes:
    """For tokens [first, first + tokens) of the batch."""
    if isinstance(choice, Choices):
        return CHOICE_PARAMS.pack_some(
            ids=_row_address(choice.ids, first),
            weights=_row_address(choice.weights, first),
            weights_out=_row_address(weights_out, first),
            tokens=tokens,
            slots=choice.slots,
            packed=choice.packed,
            ids_dtype=_dtype(choice.ids),
            weights_dtype=_DTYPES[choice.weight_dtype],
        )
    logits, routing = choice.logits, choice.routing
    return CHOICE_PARAMS.pack_some(
        logits=_row_address(logits, first),
        bias=address(routing.bias),
        ids_out=_row_address(ids_out, first),
        weights_out=_row_address(weights_out, first),
        logits_stride=logits.stride(0),
        tokens=tokens,
        slots=routing.slots,
        experts=logits.shape[1],
        top_k=routing.top_k,
        groups=routing.groups,
        top_groups=routing.top_groups,
        select_on_score=routing.select_on == "score",
        scale=routing.scale,
        scoring=_SCORINGS[routing.scoring],
        normalization=routing.renormalize * (1 + routing.floor_sum),
        logits_dtype=_dtype(logits),
        bias_dtype=_dtype(routing.bias),
        ids_dtype=_dtype(ids_out),
        weights_dtype=_DTYPES[routing.weight_dtype],
    )


def choice_only_params(choice: Logits, plan: RoutePlan, weights: Tensor, ids: Tensor) -> bytes:
    sort = SORT_PARAMS.pack_some(blocks=plan.blocks, block_tokens=plan.block_tokens)
    chosen = choice_params(choice, 0, len(ids), weights, ids)
    unused = (PREFETCH_PARAMS, CONVERT_PARAMS, PRESORT_PARAMS)
    return chosen + sort + b"".join(params.zeros for params in unused)


@dataclass(slots=True)
class Chunk:
    """Tokens [first, first + tokens) of a call, which go through the kernels together."""

    call: Call
    plan: Plan
    first: int
    tokens: int
    at: Offsets  # as addresses
    results: int  # where the down GEMM writes
    row_of_slot: int

    @property
    def _converted_tokens(self) -> int:
        """In whichever buffer is not written while they are read."""
        return self.at.activations if self.plan.up.gemm.tile.presorted else self.at.results

    def route_params(self, weights_out: Tensor | None) -> bytes:
        choice = self.call.choice
        ids_out = choice.ids_out if isinstance(choice, Logits) else None
        chosen = choice_params(choice, self.first, self.tokens, weights_out, ids_out)
        others = (
            self._sort_params,
            self._prefetch_params,
            self._convert_params,
            self._presort_params,
        )
        return chosen + b"".join([pack() for pack in others])

    def _sort_params(self) -> bytes:
        experts, plan, at = self.call.experts, self.plan, self.at
        expert_map = experts.expert_map
        return SORT_PARAMS.pack(
            expert_map=address(expert_map),
            counts=at.counts,
            placements=at.placements,
            slot_weights=at.slot_weights,
            row_of_slot=self.row_of_slot,
            token_of_row=at.token_of_row,
            slot_of_row=at.slot_of_row,
            up=_tiling(plan.up, at.up_tiles),
            down=_tiling(plan.down, at.down_tiles),
            totals=at.totals,
            first_slot=0 if self.call.finalize else self.first * plan.shape.slots,
            first_expert=experts.first_expert,
            local_experts=plan.shape.experts,
            expert_map_size=0 if expert_map is None else expert_map.shape[0],
            blocks=plan.route.blocks,
            block_tokens=plan.route.block_tokens,
            sorts_in_route=plan.route.sorts,
        )

    def _prefetch_params(self) -> bytes:
        data, route = self.call.experts.w13.data, self.plan.route
        if not route.prefetch_blocks:
            return PREFETCH_PARAMS.zeros
        size, strides, rows = data.element_size(), data.stride(), data.shape[1]
        # Blocks of columns count as rows, though then it is their first rows that are fetched.
        row_bytes = strides[1] * size if data.ndim == 4 else data.shape[2] * size
        share = _PREFETCH_BYTES // (self.plan.shape.slots * rows)
        return PREFETCH_PARAMS.pack(
            weights=data.data_ptr(),
            expert_stride=strides[0] * size,
            row_stride=strides[1] * size,
            rows=min(rows, _PREFETCH_BYTES // (self.plan.shape.slots * _LEAST_PREFETCH)),
            bytes=min(max(share // 128 * 128, _LEAST_PREFETCH), row_bytes),
            blocks=route.prefetch_blocks,
        )

    def _convert_params(self) -> bytes:
        tokens, shape = self.call.tokens, self.plan.shape
        if self.plan.route.conversion is Conversion.NONE:
            return CONVERT_PARAMS.zeros
        return CONVERT_PARAMS.pack_some(
            source=_row_address(tokens.data, self.first),
            source_scales=address(tokens.block_scale),
            static_scale=address(self.call.experts.w13.input_scale),
            target=self._converted_tokens,
            target_scales=self.at.token_scales,
            source_stride=_row_stride(tokens.data),
            target_stride=operand_bytes(shape.format, shape.hidden),
            rows=self.tokens,
            columns=shape.hidden,
            first_row=self.first,
            swizzled_scales=tokens.swizzled,
        )

    def _presort_params(self) -> bytes:
        if not self.plan.up.gemm.tile.presorted:
            return PRESORT_PARAMS.zeros
        rows, stride, row_bytes = self._up_input()
        target = self.at.results
        return PRESORT_PARAMS.pack(
            source=rows, target=target, source_stride=stride, bytes=row_bytes
        )

    def _up_input(self) -> tuple[int, int, int]:
        """The tokens as the up GEMM reads them: their address, stride and bytes."""
        data, shape = self.call.tokens.data, self.plan.shape
        row_bytes = operand_bytes(shape.format, shape.hidden)
        if self.plan.route.conversion is Conversion.NONE:
            return _row_address(data, self.first), _row_stride(data), row_bytes
        return self._converted_tokens, row_bytes, row_bytes

    def _token_map(self, plan: GemmPlan, start: int, row_bytes: int, stride: int) -> bytes:
        device, rows = self.call.tokens.data.get_device(), self.tokens * self.plan.shape.slots
        return token_map(device, start, rows, row_bytes, stride, plan.gemm.tile.token_box_rows)

    def up_params(self) -> bytes:
        call, plan, at = self.call, self.plan, self.at
        tokens, experts, shape = call.tokens, call.experts, plan.shape
        rows, stride, row_bytes = self._up_input()
        scales, scale_strides = at.token_scales, (ceil_div(shape.hidden, FP8_BLOCK_SIZE), 1)
        if plan.route.conversion is Conversion.NONE and tokens.block_scale is not None:
            scales = _row_address(tokens.block_scale, self.first)
            scale_strides = (tokens.block_scale.stride(0), tokens.block_scale.stride(1))
        presorted = b""
        if plan.up.gemm.tile.presorted:
            presorted = self._token_map(plan.up, at.results, row_bytes, row_bytes)
        per_token = plan.route.conversion is Conversion.TOKEN_FP8
        return self._gemm_params(
            plan.up,
            "w13",
            experts.w13,
            experts.b13,
            tokens=presorted,
            scalars=_up_scalars(experts),
            tiles=at.up_tiles,
            tile_count=at.totals,
            input=rows,
            input_scales=scales,
            row_scales=at.token_scales if per_token else _row_address(tokens.scale, self.first),
            slot_scales=at.slot_weights if call.scales_on_input else 0,
            output=at.activations,
            input_stride=stride,
            output_stride=activation_stride(shape),
            input_scale_row_stride=scale_strides[0],
            input_scale_block_stride=scale_strides[1],
            input_bytes=row_bytes,
        )

    def requantize_params(self) -> bytes:
        stride = activation_stride(self.plan.shape)
        return CONVERT_PARAMS.pack_some(
            source=self.at.activations,
            row_count=self.at.totals + 8,
            target=self.at.activations,
            target_scales=self.at.activation_scales,
            source_stride=stride,
            target_stride=stride,
            columns=self.plan.shape.intermediate,
        )

    def down_params(self) -> bytes:
        plan, at, w2 = self.plan, self.at, self.call.experts.w2
        shape, rows = plan.shape, self.tokens * plan.shape.slots
        row_bytes = operand_bytes(shape.format, shape.intermediate)
        by_row = plan.requantize is Conversion.BLOCK_FP8  # the up GEMM writes them by block
        return self._gemm_params(
            plan.down,
            "w2",
            w2,
            self.call.experts.b2,
            scalars=_weight_scales(w2.scale) + _per_expert(w2.input_scale) + _ONE * 6,
            tokens=self._token_map(plan.down, at.activations, row_bytes, activation_stride(shape)),
            tiles=at.down_tiles,
            tile_count=at.totals + 4,
            input=0,
            input_scales=at.activation_scales,
            row_scales=at.activation_scales if plan.requantize is Conversion.TOKEN_FP8 else 0,
            slot_scales=0,
            output=self.results,
            input_stride=0,
            output_stride=2 * shape.hidden,
            input_scale_row_stride=ceil_div(shape.intermediate, FP8_BLOCK_SIZE) if by_row else 1,
            input_scale_block_stride=1 if by_row else rows,
            input_bytes=row_bytes,
        )

    def _gemm_params(
        self, plan: GemmPlan, name: str, weight: Weight, bias: Tensor | None, **fields: int | bytes
    ) -> bytes:
        shape, data, scales = self.plan.shape, weight.data, weight.block_scale
        if scales is not None:
            aligned_address(
                f"{name}.block_scale", scales, 16 if weight.layout.swizzled_scales else 4
            )
        return GEMM_PARAMS.pack(
            weights=weight_map(plan, data, name),
            block_scales=address(scales),
            block_scales_per_expert=0 if scales is None else scales.nbytes // shape.experts,
            bias=address(bias),
            token_of_row=self.at.token_of_row,
            slot_of_row=self.at.slot_of_row,
            output_scales=self.at.activation_scales,
            output_scale_stride=self.tokens * shape.slots,
            output_columns=plan.output_columns,
            features=plan.features,
            weight_rows=weight.rows,
            scale_columns=plan.scale_columns,
            group_step=plan.row_order.group_step,
            row_step=plan.row_order.row_step,
            half_step=plan.row_order.half_step,
            column_blocks=data.shape[1] if weight.layout.k_blocked else 1,
            band=plan.tactic.band,
            raw_units=_raw_units(self.call.experts),
            bias_dtype=_dtype(bias),
            **fields,
        )

    def finalize_params(self, out: Tensor) -> bytes:
        return FINALIZE_PARAMS.pack(
            rows=self.results,
            row_of_slot=self.row_of_slot,
            slot_weights=0 if self.call.scales_on_input else self.at.slot_weights,
            out=_row_address(out, self.first),
            out_stride=_row_stride(out),
            tokens=self.tokens,
            slots=self.plan.shape.slots,
            chunks=self.plan.shape.hidden // 8,
        )


def _up_scalars(experts: ExpertSet) -> bytes:
    """In the order of `enum Scalar`."""
    activation, folded = experts.activation, experts.folded
    alpha, beta, limit = activation.defaults
    values = (
        experts.w13.input_scale,
        None if folded is None else folded.multiplier,
        None if folded is None else folded.divisor,
        experts.w2.input_scale,
        alpha if activation.alpha is None else activation.alpha,
        beta if activation.beta is None else activation.beta,
        limit if activation.limit is None else activation.limit,
    )
    return _weight_scales(experts.w13.scale) + b"".join(map(_per_expert, values))


def _raw_units(experts: ExpertSet) -> int:
    if experts.folded is None or not experts.folded.accumulator_units:
        return 0
    activation = experts.activation
    additive_beta = isinstance(activation.beta, Tensor) and activation.kind != ActivationKind.SITU
    return _RAW_BIAS | _RAW_BETA * additive_beta | _RAW_LIMIT * isinstance(activation.limit, Tensor)
