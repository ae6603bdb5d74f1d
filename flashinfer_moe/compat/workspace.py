"""The bytes of a `workspace_buffer` with which every batch up to a maximum runs in one piece.

They follow from the sizes and the format alone: every card, layout and tactic needs the same.
"""

from dataclasses import replace

import torch
from torch import Tensor

from flashinfer_moe.compat.arguments import check_rank, look_up, refuse, refuse_other_than
from flashinfer_moe.compat.cutlass.modes import Flags
from flashinfer_moe.compat.enums import ActivationType, activation_kind
from flashinfer_moe.core import MAX_EXPERTS, MAX_SLOTS, Format, checks
from flashinfer_moe.core.errors import BadValue
from flashinfer_moe.core.formats import InputDtype

_QUANT_MODES = {
    "bf16": Format.BF16,
    "fp8_per_tensor": Format.FP8_TENSOR,
    "fp8_per_channel": Format.FP8_CHANNEL,
    "fp8_block_scale": Format.FP8_BLOCK,
    "mxfp8": Format.MXFP8,
    "nvfp4": Format.NVFP4,
    "mxfp4_mxfp8": Format.MXFP4,
    "mxfp4_bf16": Format.MXFP4,
    "mxint4": Format.MXINT4,
}


def trtllm_fused_moe_workspace_size(
    max_num_tokens: int,
    hidden_size: int,
    intermediate_size: int,
    num_experts: int,
    top_k: int,
    *,
    quant_mode: str,
    local_num_experts: int | None = None,
    num_fused_shared_experts: int = 0,
    activation_type: int = ActivationType.Swiglu,
    use_shuffled_weight: bool = True,
    weight_layout: int | None = None,
    use_routing_scales_on_input: bool = False,
    use_per_token_scale: bool = False,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    gemm1_weights: Tensor | None = None,
    gemm1_weights_scale: Tensor | None = None,
    gemm2_weights: Tensor | None = None,
    gemm2_weights_scale: Tensor | None = None,
    device: torch.device | str | None = None,
    tactic: object = None,
) -> int:
    """For the `trtllm_*` calls. Sizes count values, with any padding, and never packed bytes."""
    local = num_experts if local_num_experts is None else local_num_experts
    checks.check_range("num_experts", num_experts, 1, MAX_EXPERTS)
    checks.check_range("local_num_experts", local, 1, num_experts)
    checks.check_range("top_k", top_k, 1, MAX_SLOTS)
    shared = num_fused_shared_experts or 0
    checks.check_range("num_fused_shared_experts", shared, 0, MAX_SLOTS - top_k)
    sizes = (hidden_size, intermediate_size, local + shared, top_k + shared)
    format = look_up("quant_mode", quant_mode, _QUANT_MODES)
    return _bytes(max_num_tokens, sizes, format, activation_type)


def cutlass_fused_moe_workspace_size(
    max_num_tokens: int,
    hidden_size: int,
    intermediate_size: int,
    num_experts_total: int,
    top_k: int,
    *,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    output_dtype: torch.dtype = torch.bfloat16,
    activation_type: int = ActivationType.Swiglu,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    min_latency_mode: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    use_fused_finalize: bool | None = None,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    device: torch.device | str | None = None,
    backend: str = "cutlass",
) -> int:
    """For `cutlass_fused_moe`. `intermediate_size` is that of this rank's weights."""
    refuse(min_latency_mode=min_latency_mode, use_packed_weights=use_packed_weights)
    refuse_other_than("backend", backend, "cutlass")
    check_rank("tp", tp_size, tp_rank)
    check_rank("ep", ep_size, ep_rank)
    checks.check_range("num_experts_total", num_experts_total, 1, ep_size * MAX_EXPERTS)
    checks.check_range("top_k", top_k, 1, MAX_SLOTS)
    if num_experts_total % ep_size:
        expected = f"expected a multiple of ep_size, {ep_size}"
        raise BadValue("num_experts_total", f"is {num_experts_total}; {expected}")
    flags = Flags(
        use_deepseek_fp8_block_scale,
        use_w4_group_scaling,
        use_mxfp8_act_scaling,
        use_wfp4afp8_humming,
    )
    format = flags.mode("weight_dtype", weight_dtype).storage.format
    sizes = (hidden_size, intermediate_size, num_experts_total // ep_size, top_k)
    return _bytes(max_num_tokens, sizes, format, activation_type, use_wfp4afp8_humming)


def _bytes(
    tokens: int,
    sizes: tuple[int, int, int, int],
    format: Format,
    activation: int,
    fp8_inputs: bool = False,
) -> int:
    # Late, as they load the CUDA runtime.
    from flashinfer_moe.kernels.hardware import HOPPER
    from flashinfer_moe.runtime.cuda import LayerShape, workspace

    checks.check_range("max_num_tokens", tokens, 1)
    checks.check_range("hidden_size", sizes[0], 1)
    checks.check_range("intermediate_size", sizes[1], 1)
    shape = LayerShape(*sizes, format, activation_kind(activation), HOPPER, folded=True)
    shapes = [shape, replace(shape, input_dtype=InputDtype.FP8)] if fp8_inputs else [shape]
    return max(workspace.needed_bytes(own, tokens) for own in shapes)
