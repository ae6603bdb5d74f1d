"""The forward pass of an experts module. It keeps nothing, so the weights are always live."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from flashinfer_moe.core import Call, Choices, Tokens, Unfinalized, plain_format
from flashinfer_moe.core.formats import InputDtype
from flashinfer_moe.dispatch import Request, dispatch
from flashinfer_moe.integrations.input_dtype import input_dtype_on
from flashinfer_moe.integrations.scales import check_input_scales
from flashinfer_moe.integrations.transformers import weights
from flashinfer_moe.integrations.transformers.activation import Arguments, identify
from flashinfer_moe.integrations.transformers.weights import Stack

NAME = "flashinfer_moe"


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    x, ids, (first, down) = hidden_states, top_k_index.contiguous(), weights.stacks(module)
    if down.input_scale is not None and not torch.compiler.is_compiling():
        _check_input_scales(module, first, down)
    dtype = own_dtype = first.data.dtype
    if torch.is_autocast_enabled(x.device.type):
        wanted = torch.get_autocast_dtype(x.device.type)
        x = x.to(dtype if dtype.itemsize == 2 else wanted)
        dtype = wanted if dtype == torch.float32 else dtype
    if first.data.stride(-1) != 1 or dtype != own_dtype:
        ids, first, down = _copies(ids, first, down, dtype)
    normalizes = module.__dict__.get("has_post_expert_norm", False)
    tokens = x.contiguous(), top_k_weights.contiguous(), ids
    inputs = input_dtype_on(x.device, first.format, module.__dict__.get(weights.W4A8, False))
    result = dispatch(_request, *tokens, identify(module), first, down, inputs, not normalizes)
    y: Tensor = _sum_of_norms(module, result, top_k_index) if normalizes else result
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


def _request(
    x: Tensor,
    choice: Tensor,
    ids: Tensor,
    activation: Arguments,
    first: Stack,
    down: Stack,
    input_dtype: InputDtype | None,
    finalize: bool,
) -> Request[Any]:
    experts = weights.experts(activation, first, down)
    experts = experts.with_input_dtype(input_dtype) if input_dtype else experts
    return Request(Call(Tokens(x), experts, Choices(choice, ids), x.dtype, finalize=finalize))


def _sum_of_norms(module: Any, slots: Unfinalized, ids: Tensor) -> Tensor:
    """The module's own norm of each expert's result, and then the weighted sum."""
    rows = module._apply_post_expert_norm(
        slots.rows, ids.flatten().clamp(0, module.num_experts - 1)
    )
    weighted: Tensor = rows.unflatten(0, ids.shape).float() * slots.weights[..., None]
    return weighted.masked_fill(slots.row_of_slot[..., None] < 0, 0).sum(1)


def _copies(
    ids: Tensor, first: Stack, down: Stack, dtype: torch.dtype
) -> tuple[Tensor, Stack, Stack]:
    """The weights with dense rows and in `dtype`; for a small batch, only those that it chose."""
    if first.data.stride(-1) != 1:
        _warn_of_copies()
    count, chosen = len(first.data), None
    if not torch.compiler.is_compiling() and 0 < ids.numel() < count:
        chosen = ids.flatten().clamp(0, count - 1)
        slots = torch.arange(ids.numel(), device=ids.device).view_as(ids)
        ids = slots.where(ids == chosen.view_as(ids), -1)

    def copy(stack: Stack) -> Stack:
        data, bias = stack.data, stack.bias
        if chosen is not None:
            data, bias = data.index_select(0, chosen), None if bias is None else bias[chosen]
        return stack._replace(
            data=data.to(dtype).contiguous(), format=plain_format(dtype), bias=bias
        )

    return ids, copy(first), copy(down)


@torch.compiler.assume_constant_result
def _warn_of_copies() -> None:
    warnings.warn(
        "flashinfer_moe copies these transposed experts in every call. "
        'quantize_experts(model, "bf16") lays them out once, and changes no BF16 value',
        stacklevel=2,
    )


def _check_input_scales(module: Any, first: Stack, down: Stack) -> None:
    """Only until they pass, since it waits for the GPU."""
    if not hasattr(module, "flashinfer_moe_scales_checked"):
        check_input_scales("gate_up_proj_activation_scale", first.input_scale)
        check_input_scales("down_proj_activation_scale", down.input_scale)
        module.flashinfer_moe_scales_checked = True
