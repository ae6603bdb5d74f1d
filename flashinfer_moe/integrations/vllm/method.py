"""A quantisation method for vLLM: its own method creates the parameters, and we run them."""

from __future__ import annotations

from abc import ABCMeta
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.quantization.utils.quant_utils import amax_for_moe_activation_quant
from vllm.model_executor.utils import is_weights_pre_processed, move_parameter, replace_parameter

from flashinfer_moe.core import FP8_BLOCK_SIZE
from flashinfer_moe.experts import Experts
from flashinfer_moe.integrations.scales import check_input_scales
from flashinfer_moe.integrations.serving import calls
from flashinfer_moe.integrations.serving.scheme import Scheme
from flashinfer_moe.integrations.serving.state import VERSION_BUFFER, ConvertedState
from flashinfer_moe.integrations.vllm import schemes, selection
from flashinfer_moe.integrations.vllm.kernel import (
    FlashInferMoEBatchedExperts,
    FlashInferMoEExperts,
)

# What vLLM's weight loaders ask a method, if it has them.
_LOADER_ATTRIBUTES = ("use_global_sf", "uses_weight_scale_2_pattern", "weight_dtype")


def wrap(stock: Any, scheme: Scheme) -> Method:
    """The loaders also branch on the name and type of a method's class, so ours passes for it.

    It inherits nothing from that class, since models read its attributes to learn its kernel.
    """
    base: Any = type(stock)
    kind = type(base.__name__, (Method,), {})
    ABCMeta.register(base, kind)  # some of them have a `register` of their own
    method: Method = kind(stock, scheme)
    return method


class Method(FusedMoEMethodBase):
    method_name = "flashinfer_moe"
    supports_eplb = supports_internal_mk = supports_pre_processed_weights = True
    moe_kernel: Any

    def __init__(self, stock: Any, scheme: Scheme) -> None:
        super().__init__(stock.moe)
        self._stock, self._scheme = stock, scheme
        for name in _LOADER_ATTRIBUTES:
            if hasattr(stock, name):
                setattr(self, name, getattr(stock, name))

    def maybe_roundup_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        hidden, intermediate = super().maybe_roundup_sizes(*args, **kwargs)  # for the dispatcher
        self.moe.tp_shard_with_padding = selection.shard_cuts_blocks(self.moe, self._scheme)
        return hidden, selection.padded_size(self._scheme, intermediate)

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        self._stock.create_weights(layer, **sizes)
        for name, parameter in layer.named_parameters():
            if name.endswith("_bias") and name.startswith(("w13", "w2")):
                parameter.fill_on_reload = True  # GPTQ has them whether a checkpoint does or not
            if parameter.ndim == 3:  # no loader writes the padding
                parameter.data.zero_()
        self._state = ConvertedState(layer, self._scheme)
        if hasattr(layer, VERSION_BUFFER):  # or a reload would wait for it, holding every layer
            getattr(layer, VERSION_BUFFER).weight_loader_numel = 0

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """It tells the dispatcher how to send tokens. The weights' scales are ours to know."""
        if not self._receives_fp8:
            return FusedMoEQuantConfig.make()
        return FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[FP8_BLOCK_SIZE] * 2)

    def process_weights_after_loading(self, layer: Any) -> None:
        first = self.moe_kernel is None
        # Only a first load can be of a saved state. Reloads bring a checkpoint, or skip this.
        if not (is_weights_pre_processed() or (first and self._state.adopt(layer))):
            self._convert(layer)
        self._expose_to_load_balancer(layer)
        if first:
            self._start(layer)
        # A reload may run this on stand-ins, and copy them into the real parameters afterwards.
        self.moe_kernel.fused_experts.experts = None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Any:
        if self.moe_kernel is None:  # tensorizer's loader does not call it
            self.process_weights_after_loading(layer)
        runner = self.moe_kernel.fused_experts
        if runner.experts is None:
            runner.experts = self._read(layer)
        return self.moe_kernel.apply(
            hidden_states=x,
            w1=runner.experts.w13.data,
            w2=runner.experts.w2.data,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            **shared,
        )

    @property
    def _receives_fp8(self) -> bool:
        """That halves what travels between ranks. At home, our routing kernel quantises."""
        travels = self.moe.dp_size > 1 or self.moe.moe_parallel_config.use_all2all_kernels
        if self.moe.is_lora_enabled:  # adapters read the tokens too
            return False
        return travels and calls.takes_fp8_blocks(self._scheme.format, self.moe.hidden_dim)

    def _convert(self, layer: Any) -> None:
        moe, scheme = self.moe, self._scheme
        if moe.tp_shard_with_padding and scheme.group_size:
            # The loader pads with codes of 0 and scales of 1, which in int4 is not a value of 0.
            held = max(moe.intermediate_size - moe.tp_rank * moe.intermediate_size_per_partition, 0)
            layer.w2_weight_scale.data[..., held // scheme.group_size :] = 0
        for name, tensor in scheme.converted(lambda name: getattr(layer, name).data):
            replace_parameter(layer, name, tensor)
        self._state.mark(layer)
        if self._has_static_scales(layer):
            # All the experts read the same tokens, so they share the widest range: that of any
            # rank, if they may move.
            balanced = moe.moe_parallel_config.enable_eplb
            widest = amax_for_moe_activation_quant(layer.w13_input_scale.data, balanced)
            check_input_scales("w13_input_scale", widest)
            check_input_scales("w2_input_scale", layer.w2_input_scale)
            layer.w13_input_scale.data.copy_(widest)

    def _expose_to_load_balancer(self, layer: Any) -> None:
        """It moves every parameter with its expert, except those that are named as input scales."""
        if self.moe.moe_parallel_config.enable_eplb and self._has_static_scales(layer):
            # Of two names for a tensor, `sharded_state` saves the one that sorts first.
            move_parameter(layer, "w2_input_scale", "w2_input_scale_by_expert")

    def _has_static_scales(self, layer: Any) -> bool:
        return "input_scale" in self._scheme.names and layer.w2_input_scale is not None

    def _start(self, layer: Any) -> None:
        moe, fp8 = self.moe, self._receives_fp8
        self.moe_quant_config = config = self.get_fused_moe_quant_config(layer)
        tables, dtype = layer._expert_routing_tables(), None if fp8 else moe.in_dtype
        dispatcher = maybe_make_prepare_finalize(
            moe, config, tables, allow_new_interface=True, input_dtype=dtype
        )
        if dispatcher.activation_format.is_batched:
            sizes = dispatcher.max_num_tokens_per_rank(), dispatcher.num_dispatchers()
            self.moe_kernel = FusedMoEKernel(
                dispatcher, FlashInferMoEBatchedExperts(moe, config, *sizes)
            )
            calls.warm_up_batches(self._read(layer), moe.in_dtype, fp8)
            return
        self.moe_kernel = FusedMoEKernel(dispatcher, FlashInferMoEExperts(moe, config))
        slots = moe.experts_per_token + layer.expert_map_manager.num_fused_shared_experts
        tokens = moe.max_num_tokens * max(moe.dp_size * moe.pcp_size, dispatcher.num_dispatchers())
        options = moe.in_dtype, fp8, moe.use_deepep_ht_kernels, moe.is_lora_enabled
        calls.warm_up(self._read(layer), slots, moe.num_experts, tokens, *options)

    def _read(self, layer: Any) -> Experts:
        activation, order = schemes.activation_of(self.moe), schemes.gate_order(self.moe)
        return self._scheme.read(layer, activation, order, layer.expert_map)
