"""A quantisation method for SGLang: its own method creates the parameters, and we run them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.layers.moe.utils import get_deepep_mode
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule

from flashinfer_moe.experts import Experts
from flashinfer_moe.integrations.scales import check_input_scales
from flashinfer_moe.integrations.serving import calls
from flashinfer_moe.integrations.sglang import dispatchers, schemes, selection
from flashinfer_moe.integrations.sglang.parameters import Parameters

_WIDEST = "flashinfer_moe_input_scale"


class Method(FusedMoEMethodBase):
    """It has no runner, for which SGLang chooses experts first, and gives it local ids."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock  # None unless the model has brought one
        self._experts: Experts | None = None

    def create_weights(self, layer: Any, weight_loader: Any, **sizes: Any) -> None:
        """Raises `UnsupportedError`, before it allocates, if the layer is not for us."""
        config = layer.quant_config
        stock = self._stock or (config and config.get_quant_method(layer, layer.layer_name))
        stock = stock or UnquantizedFusedMoEMethod()
        compressed = type(stock).__name__ == "CompressedTensorsFusedMoEMethod"
        owner = layer.scheme if compressed else stock
        storage = schemes.storage_of(owner, layer)
        self.scheme, self.replaces = storage.scheme, type(owner).__name__
        gpt_oss = config is not None and config.get_name() == "mxfp4"
        selection.check_layer(layer, self.scheme, pads=gpt_oss)

        if getattr(stock, "is_fp4_expert", False):
            sizes["fp4_scale_dtype"] = torch.float8_e8m0fnu
        self._parameters = Parameters(storage)
        guarded = self._parameters.guard(layer, weight_loader)
        stock.create_weights(layer, weight_loader=guarded, **sizes)
        # Loaders ask this one for the layout, and for Blackwell's kernels it would put up first.
        gate_first = {"load_up_proj_weight_first": property(lambda _: False)}
        stock.__class__ = type(type(stock).__name__, (type(stock),), gate_first)
        object.__setattr__(layer, "weight_load_method", stock)  # which may be a module

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.moe_runner_config = moe_runner_config

    def restore_weights_before_loading(self, layer: Any) -> None:
        self._parameters.restore(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._parameters.convert(layer)
        if "input_scale" in self.scheme.names and layer.w13_input_scale is not None:
            _find_widest_input_scale(layer)
        if self._experts is not None:  # an update, which has moved nothing
            return
        self._experts = self._read(layer)
        if selection.uses_deepep():
            dtype = selection.deepep_dtype(layer, self.scheme)
            layer.dispatcher.set_quant_config({"dispatcher_output_dtype": dtype})
            layer.deprecate_flag = True  # or `DeepEPMoE` would not call its method
        self._warm_up(layer, self._experts)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        assert self._experts is not None, "SGLang has not processed the loaded weights"
        return dispatchers.run(self._experts, self.moe_runner_config, dispatch_output)

    def _warm_up(self, layer: Any, experts: Experts) -> None:
        dtype, deepep = layer.params_dtype, selection.uses_deepep()
        fp8 = deepep and selection.deepep_dtype(layer, self.scheme) == "fp8"
        chunk = get_schedule().chunked_prefill_size or -1
        tokens = chunk if chunk > 0 else get_schedule().max_prefill_tokens
        tokens *= layer.moe_ep_size if deepep else get_parallel().attn_dp_size
        calls.warm_up(experts, layer.top_k, layer.num_experts, tokens, dtype, fp8, deepep)
        if deepep and get_deepep_mode().enable_low_latency():
            calls.warm_up_batches(experts, dtype, fp8)

    def _read(self, layer: Any) -> Experts:
        config = self.moe_runner_config
        activation, order = schemes.activation_of(config), schemes.gate_order(config)
        experts = self.scheme.read(layer, activation, order, expert_map=None)
        if hasattr(layer, _WIDEST):
            w13 = replace(experts.w13, input_scale=getattr(layer, _WIDEST))
            experts = replace(experts, w13=w13)
        if layer.with_bias and hasattr(layer, "w13_weight_bias"):
            return replace(experts, b13=layer.w13_weight_bias.data, b2=layer.w2_weight_bias.data)
        return experts


def _find_widest_input_scale(layer: Any) -> None:
    """All the experts read the same tokens. If they may move, it is the widest of any rank."""
    widest = layer.w13_input_scale.max()
    if get_exec().moe.enable_eplb:
        dist.all_reduce(widest, dist.ReduceOp.MAX, get_parallel().moe_ep_group.device_group)
    check_input_scales("w13_input_scale", widest)
    check_input_scales("w2_input_scale", layer.w2_input_scale)
    if not hasattr(layer, _WIDEST):  # as a buffer it is saved, and never moves between ranks
        layer.register_buffer(_WIDEST, widest.new_empty(1))
    getattr(layer, _WIDEST).copy_(widest)
