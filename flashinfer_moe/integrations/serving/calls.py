"""Runs experts on what an engine's dispatcher delivers, which may be quantised tokens."""

from __future__ import annotations

import torch
from torch import Tensor

from flashinfer_moe import runtime
from flashinfer_moe.core import FP8_BLOCK_SIZE, Call, Choices, ExpertSet, Format, Tokens
from flashinfer_moe.dispatch import Request, dispatch
from flashinfer_moe.integrations.input_dtype import chosen_input_dtype


def takes_fp8_blocks(format: Format, hidden_size: int) -> bool:
    """Whether a dispatcher may send tokens as FP8, with a scale for each 128 values."""
    if chosen_input_dtype(format):  # the user wants 16 bits
        return False
    return Format.FP8_BLOCK in format.token_formats and hidden_size % FP8_BLOCK_SIZE == 0


def run_experts(
    x: Tensor,
    block_scale: Tensor | None,
    weights: Tensor | None,
    ids: Tensor,
    experts: ExpertSet,
    num_experts: int,
    out: Tensor,
    workspace: Tensor | None,
    batch_invariant: bool,
    dispatched: bool,
    up_addend: Tensor | None = None,
    activations_out: Tensor | None = None,
) -> None:
    """As `routed_moe`. With a `block_scale`, `x` is FP8. `Choices` explains `dispatched`."""
    options = (num_experts, out, workspace, batch_invariant, dispatched, up_addend, activations_out)
    dispatch(_request, x, block_scale, weights, ids, experts, *options)


def warm_up(
    experts: ExpertSet,
    slots: int,
    num_experts: int,
    max_tokens: int,
    dtype: torch.dtype,
    fp8_blocks: bool,
    dispatched: bool = False,
    hooks: bool = False,
) -> None:
    """So that neither a graph capture nor live traffic meets the compiler."""
    if runtime.has_kernels(experts.w13.data):
        from flashinfer_moe.tuning.moe import backend  # late, as it loads the CUDA runtime

        tokens = Format.FP8_BLOCK if fp8_blocks else None
        options = (None, tokens, hooks, dispatched)
        backend.warmup(experts, slots, num_experts, max_tokens, dtype, *options)


def warm_up_batches(experts: ExpertSet, dtype: torch.dtype, fp8_blocks: bool) -> None:
    """The same for `batched_moe`."""
    if runtime.has_kernels(experts.w13.data):
        from flashinfer_moe.tuning.moe import backend

        backend.warmup_batches(experts, dtype, Format.FP8_BLOCK if fp8_blocks else None)


def _request(
    x: Tensor,
    block_scale: Tensor | None,
    weights: Tensor | None,
    ids: Tensor,
    experts: ExpertSet,
    num_experts: int,
    out: Tensor,
    workspace: Tensor | None,
    batch_invariant: bool,
    dispatched: bool,
    up_addend: Tensor | None,
    activations_out: Tensor | None,
) -> Request[Tensor]:
    tokens = Tokens(x, None if block_scale is None else Format.FP8_BLOCK, block_scale)
    choice = Choices(weights, ids, num_experts=num_experts, dispatched=dispatched)
    return Request(
        Call(
            tokens,
            experts,
            choice,
            out.dtype,
            out,
            workspace,
            batch_invariant=batch_invariant,
            up_addend=up_addend,
            activations_out=activations_out,
        )
    )
