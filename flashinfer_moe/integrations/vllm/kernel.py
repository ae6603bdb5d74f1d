"""Our experts as the middle of vLLM's modular kernel, between its dispatch and its combine."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from flashinfer_moe import ops
from flashinfer_moe.batched import batched_moe
from flashinfer_moe.core import Routing, ceil_div, round_up
from flashinfer_moe.experts import Experts
from flashinfer_moe.integrations.serving import calls

_COUNT_STEP = 8  # batches of about one size share a prepared call
# What vLLM's first LoRA step returns, under the names by which its second takes it.
_ORDER_OF_SLOTS = (
    "sorted_token_ids_lora",
    "expert_ids_lora",
    "num_tokens_post_padded_lora",
    "token_lora_mapping",
)


class _Experts(mk.FusedMoEExpertsModular):
    """vLLM's summary of backends shows the names of its subclasses."""

    experts: Experts | None = None

    @staticmethod
    def _accept(*_: Any) -> bool:
        return True  # `selection` has decided already

    _supports_activation = _supports_current_device = _supports_no_act_and_mul = _accept
    _supports_parallel_config = _supports_quant_scheme = _accept


class FlashInferMoEExperts(LoRAExpertsMixin, _Experts):
    """For [tokens, H] with global ids. It uses vLLM's workspace and output buffer."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.PaddedStandard  # rows whose ids are -1 may hold anything

    @property
    def expects_unquantized_inputs(self) -> bool:
        return self.quant_config.quant_dtype is None

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self, tokens: int, rows: int, hidden: int, slots: int, *_: Any
    ) -> tuple[tuple[int, ...], ...]:
        """The first workspace may share the output's memory, so we take the second."""
        assert self.experts is not None
        size = ops.workspace_size(self.experts, Routing(slots), tokens)
        return (0,), (ceil_div(size, self.moe_config.in_dtype.itemsize),), (tokens, hidden)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        x, ids, experts = hidden_states, topk_ids.contiguous(), self.experts
        assert experts is not None
        # If the weights belong on the input, the dispatcher has put them there.
        weights = None if apply_router_weight_on_input else topk_weights.contiguous()
        workspace = workspace2.view(torch.uint8)
        # Other all-to-alls send every token, or pad what they send.
        flags = envs.VLLM_BATCH_INVARIANT, self.moe_config.use_deepep_ht_kernels
        call = (x, a1q_scale, weights, ids, experts, global_num_experts, output, workspace)
        if not self._has_adapters(len(x)):
            return calls.run_experts(*call, *flags)

        # vLLM's kernels give the adapters' terms. They skip the slots that have none.
        context, slots = self._lora_context, ids.shape
        common = {"w1": experts.w13.data, "w2": experts.w2.data, "num_tokens": len(x)}
        factors = torch.ones_like(topk_weights) if weights is None else weights
        common |= {"top_k_num": slots[1], "topk_weights": factors}
        up, down = (x.new_zeros(*slots, weight.rows) for weight in (experts.w13, experts.w2))
        order = self.apply_w13_lora(
            context, y=up, x=x, topk_ids=ids, expert_map=expert_map, **common
        )
        if experts.w13.layout.gate_order.interleaved:  # vLLM's follows the weights' rows
            up = up.unflatten(2, (-1, 2)).mT.flatten(2)
        activations = x.new_empty(*slots, experts.intermediate_size)
        calls.run_experts(*call, *flags, up, activations)
        common |= dict(zip(_ORDER_OF_SLOTS, order, strict=True))
        self.apply_w2_lora(context, y=down, x=activations.flatten(0, 1), **common)
        output += down.sum(1)
        return None

    def _has_adapters(self, tokens: int) -> bool:
        """By the flag, on the host, that makes vLLM's kernels return. So it suits their graphs."""
        if (context := self._lora_context) is None:
            return False
        mapping = context.local_token_lora_mapping
        _, _, none, _ = context.punica_wrapper._moe_meta_args(tokens, mapping)
        return not none


class FlashInferMoEBatchedExperts(_Experts):
    """For [experts, capacity, H], with counts on the device."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, capacity: int, rows: int, hidden: int, slots: int, _: int, experts: int, *__: Any
    ) -> tuple[tuple[int, ...], ...]:
        """A call allocates what it needs, which is far less than the bound for any call."""
        return (0,), (0,), (experts, capacity, hidden)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_ids: Tensor,
        global_num_experts: int,
        a1q_scale: Tensor | None,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        assert self.experts is not None
        expected = None  # which gives every batch the same tiles
        if not envs.VLLM_BATCH_INVARIANT:
            slots = self._tokens_of_all(len(topk_ids)) * topk_ids.shape[1]
            expected = round_up(ceil_div(slots, global_num_experts), _COUNT_STEP)
        call = (hidden_states, expert_tokens_meta.expert_num_tokens, self.experts)
        batched_moe(*call, block_scale=a1q_scale, expected_count=expected, out=output)

    def _tokens_of_all(self, own: int) -> int:
        if is_forward_context_available() and (ranks := get_forward_context().dp_metadata):
            return int(ranks.num_tokens_across_dp_cpu.sum())
        return int(own * self.num_dispatchers)
