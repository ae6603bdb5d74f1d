"""Runs experts on what each of SGLang's dispatchers delivers, and gives what it combines."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe import token_dispatcher as formats
from sglang.srt.runtime_context import get_exec, get_parallel

from flashinfer_moe import ops
from flashinfer_moe.batched import batched_moe
from flashinfer_moe.experts import Experts
from flashinfer_moe.integrations.serving import calls


def run(experts: Experts, config: Any, delivered: Any) -> Any:
    """`config` is the layer's `MoeRunnerConfig`."""
    if delivered.format.is_standard():
        return _standard(experts, config, delivered)
    if delivered.format.is_deepep_normal():
        return _deepep_normal(experts, config, delivered)
    return _deepep_low_latency(experts, config, delivered)


def _standard(experts: Experts, config: Any, delivered: Any) -> Any:
    """Only here is `routed_scaling_factor` ours to apply. Under DeepEP, the model does."""
    x, choice = delivered.hidden_states, delivered.topk_output
    weights, on_input = choice.topk_weights.contiguous(), config.apply_router_weight_on_input
    factor = 1 if config.routed_scaling_factor is None else config.routed_scaling_factor
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        out = x.new_empty(x.shape)  # where SGLang's fastest all-reduce wants it
    ops.routed_moe(
        x,
        weights if on_input or factor == 1 else weights * factor,
        choice.topk_ids.contiguous(),
        experts,
        num_experts=config.num_experts,
        out=out,
        scales_on_input=on_input,
        batch_invariant=_batch_invariant(),
    )
    return formats.StandardCombineInput(out.mul_(factor) if on_input and factor != 1 else out)


def _deepep_normal(experts: Experts, config: Any, delivered: Any) -> Any:
    x, weights, ids = delivered.hidden_states, delivered.topk_weights, delivered.topk_ids
    out = torch.empty_like(x, dtype=config.params_dtype)
    rest = (experts, config.num_experts, out, None, _batch_invariant())
    calls.run_experts(x, delivered.hidden_states_scale, weights, ids, *rest, dispatched=True)
    return formats.DeepEPNormalCombineInput(out, ids, weights)


def _deepep_low_latency(experts: Experts, config: Any, delivered: Any) -> Any:
    rows = batched_moe(
        delivered.hidden_states,
        delivered.masked_m,
        experts,
        block_scale=delivered.hidden_states_scale,
        expected_count=delivered.expected_m,
    )
    return formats.DeepEPLLCombineInput(rows, delivered.topk_ids, delivered.topk_weights)


def _batch_invariant() -> bool:
    return bool(get_exec().deterministic.enable_deterministic_inference)
