"""vLLM's own MoE layer, built as its models build it, in a world of one process."""

import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

import torch
from torch import Tensor
from vllm import distributed
from vllm.config import CompilationConfig, SchedulerConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.experts.batched_deep_gemm_moe import (
    BatchedDeepGemmExperts,
)
from vllm.model_executor.layers.fused_moe.modular_kernel import ExpertTokensMetadata
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.utils.torch_utils import current_stream
from vllm.v1.worker import workspace

from flashinfer_moe.benchmarking import TOKEN_COUNTS, Forward, Workload
from flashinfer_moe.checkpoints import int4
from flashinfer_moe.checkpoints.storage import STORAGE
from flashinfer_moe.core import Format, GateOrder, Layout
from flashinfer_moe.experts import Experts

# How Qwen3 and Kimi K2 are published: a quantization_config, and the packing that it names.
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
_GROUPS_OF_32 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
_PACK_QUANTIZED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "experts": {"targets": ["Linear"], "weights": _GROUPS_OF_32, "format": "pack-quantized"}
    },
}
_INT4: dict[Format, tuple[dict[str, Any], int4.Packing]] = {
    Format.INT4: (_AWQ, int4.AWQ),
    Format.MXINT4: (_PACK_QUANTIZED, int4.COMPRESSED_TENSORS),
}
_HUMMING_FP8_INPUTS = {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3"}'}

# It only calls the fused routing kernel, so torch.compile would add compile time and nothing else.
grouped_topk_router.grouped_topk = grouped_topk_router.grouped_topk.__wrapped__


def build(workload: Workload, backend: str) -> Forward:
    moe, in_context = _layer(workload, backend)
    return lambda x, logits: in_context(moe, x, logits)


def build_dispatched(workload: Workload, backend: str) -> Callable[..., Tensor]:
    """The experts alone, on FP8 tokens with their scales, and ids of which many are foreign."""
    moe, in_context = _layer(workload, backend)
    own, local = moe.routed_experts, workload.experts.num_experts
    places = torch.tensor([*range(local), -1], dtype=torch.int32, device=workload.experts.device)
    return lambda x, scales, weights, ids: in_context(
        own.quant_method.moe_kernel.impl._fused_experts,
        *(torch.bfloat16, x, scales, own.w13_weight, own.w2_weight, weights, ids),
        *(own.activation, len(places), local, places, False, None),
    )


def build_batched(workload: Workload, capacity: int) -> Callable[..., Tensor]:
    """DeepGEMM's batched experts, on FP8 batches with their scales, counts and expected count."""
    moe, in_context = _layer(workload, "deep_gemm")
    own, local = moe.routed_experts, workload.experts.num_experts
    config = own.quant_method.moe_quant_config
    batched = BatchedDeepGemmExperts(own.moe_config, config, capacity, num_dispatchers=1)
    ids = own.w2_weight.new_zeros(capacity, 1, dtype=torch.int64)
    sizes = (capacity, *own.w13_weight.shape[1:], 1, local, local, None, own.activation)
    shapes = batched.workspace_shapes(*sizes)
    *scratch, out = (
        torch.empty(shape, dtype=torch.bfloat16, device=ids.device) for shape in shapes
    )

    def run(x: Tensor, scales: Tensor, counts: Tensor, expected: int) -> Tensor:
        batched.estimate_expected_m = lambda **_: max(expected, 16)  # as an engine would tell it
        in_context(
            batched.apply,
            *(out, x, own.w13_weight, own.w2_weight, None, ids, own.activation, local, None),
            *(scales, None, *scratch, ExpertTokensMetadata(counts, None), False),
        )
        return out

    return run


def _layer(workload: Workload, backend: str) -> tuple[Any, Callable[..., Tensor]]:
    """It, and what calls a part of it as the engine would."""
    device = workload.experts.device
    config = VllmConfig(
        compilation_config=CompilationConfig(mode=0, custom_ops=["all"]),
        scheduler_config=SchedulerConfig.default_factory(max_num_batched_tokens=max(TOKEN_COUNTS)),
    )
    config.kernel_config.moe_backend = backend
    # One each: growing a shared workspace would free memory under another's CUDA graph.
    scratch = workspace._manager = workspace.WorkspaceManager(device)
    inputs = _HUMMING_FP8_INPUTS if workload.experts.input_dtype == "fp8" else {}
    with set_current_vllm_config(config), mock.patch.dict(os.environ, inputs):
        _join_world()
        with device:
            moe = _create(workload)
        load = _load_int4 if workload.experts.format in _INT4 else _load
        load(moe.routed_experts, workload.experts)
        moe.routed_experts.quant_method.process_weights_after_loading(moe.routed_experts)
    context = create_forward_context(None, config)

    def in_context(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        workspace._manager = scratch
        with override_forward_context(context):
            return function(*arguments)

    return moe, in_context


@functools.cache
def _join_world() -> None:
    store = f"file://{tempfile.mkdtemp()}/store"
    distributed.init_distributed_environment(1, 0, store, 0, backend="gloo")
    distributed.initialize_model_parallel()
    torch.cuda.synchronize()
    current_stream()  # its first call leaves the default stream, which must not happen mid-layer


def _is_gpt_oss(experts: Experts) -> bool:
    return experts.b2 is not None


def _create(workload: Workload) -> Any:
    experts, routing = workload.experts, workload.routing
    gated = experts.activation.gated
    routing_options = {}
    if routing.bias is not None:
        routing_options = {
            "use_grouped_topk": True,
            "num_expert_group": routing.groups,
            "topk_group": routing.top_groups,
            "scoring_func": "sigmoid",
            "routed_scaling_factor": routing.scale,
            "e_score_correction_bias": routing.bias,
        }
    return FusedMoEFactory(
        experts.num_experts,
        routing.top_k,
        experts.hidden_size,
        experts.intermediate_size,
        params_dtype=torch.bfloat16,
        router_logits_dtype=torch.float32,
        quant_config=_quant_config(experts),
        activation="swigluoai" if _is_gpt_oss(experts) else "silu" if gated else "relu2_no_mul",
        has_bias=experts.b2 is not None,
        ckpt_names=("gate_proj", "down_proj", "up_proj" if gated else None),
        prefix="model.layers.0.experts",
        **routing_options,
    )


def _quant_config(experts: Experts) -> Any:
    if experts.format in _INT4:
        config, _ = _INT4[experts.format]
        return get_quantization_config(config["quant_method"]).from_config(dict(config))
    match experts.format:
        case Format.FP8_TENSOR:
            return Fp8Config(activation_scheme="static")
        case Format.FP8_BLOCK:
            return Fp8Config(weight_block_size=[128, 128])
        case Format.NVFP4:
            return ModelOptNvFp4Config("W4A16_NVFP4", is_checkpoint_nvfp4_serialized=True)
        case Format.MXFP4:
            return GptOssMxfp4Config() if _is_gpt_oss(experts) else Mxfp4Config()
    return None


def _load_int4(module: Any, experts: Experts) -> None:
    _, packing = _INT4[experts.format]
    offsets = STORAGE[experts.format].offsets if experts.format in STORAGE else 0
    for prefix, weight in (("w13", experts.w13), ("w2", experts.w2)):
        assert weight.block_scale is not None
        for expert, (data, scales) in enumerate(zip(weight.data, weight.block_scale, strict=True)):
            for suffix, tensor in packing.pack(data ^ offsets, scales).items():
                getattr(module, f"{prefix}_{suffix[1:]}").data[expert] = tensor


def _load(module: Any, experts: Experts) -> None:
    """Copy the weights into vLLM's parameters, which some backends pad with zeros."""
    if interleaved := _is_gpt_oss(experts):
        experts = experts.rearrange(Layout(GateOrder.GATE_UP_INTERLEAVED), Layout())
    block = "weight_scale_inv" if experts.format is Format.FP8_BLOCK else "weight_scale"
    scale = "weight_scale_2" if experts.format is Format.NVFP4 else "weight_scale"
    for prefix, weight, bias in (("w13", experts.w13, experts.b13), ("w2", experts.w2, experts.b2)):
        for name, value in (("weight", weight.data), (block, weight.block_scale), ("bias", bias)):
            if value is None:
                continue
            target = getattr(module, f"{prefix}_{name}").data.zero_()
            if value.dtype is torch.uint8:  # scale bytes: reinterpret, never convert
                target = target.view(torch.uint8)
            if prefix == "w13" and experts.activation.gated and not interleaved:
                target, value = target.unflatten(1, (2, -1)), value.unflatten(1, (2, -1))
            target[tuple(map(slice, value.shape))] = value
        if weight.scale is not None:
            getattr(module, f"{prefix}_{scale}").data.t().copy_(weight.scale)
            input_scale = 1.0 if weight.input_scale is None else weight.input_scale
            getattr(module, f"{prefix}_input_scale").data.fill_(input_scale)
