"""The tensors of an experts module, read where they lie."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashinfer_moe.core import (
    FP8_BLOCK_SIZE,
    Format,
    GateOrder,
    Weight,
    door,
    plain_format,
)
from flashinfer_moe.core.layouts import Layout, repacked
from flashinfer_moe.experts import Experts
from flashinfer_moe.integrations.transformers.activation import (
    Arguments,
    as_activation,
    gate_order,
    identify,
)

W4A8 = "flashinfer_moe_w4a8"  # on a packed module: whether its checkpoint asks for that
_FIELDS = ("data", "scale", "block_scale", "input_scale")


class Stack(NamedTuple):
    """One projection of every expert: the makings of a `Weight`, and its bias."""

    data: Tensor
    format: Format
    scale: Tensor | None = None
    block_scale: Tensor | None = None
    input_scale: Tensor | None = None
    bias: Tensor | None = None
    gate_order: GateOrder = GateOrder.GATE_UP
    packed: bool = False  # repacked, with its codes and scales held as bytes
    scale_dtype: torch.dtype | None = None  # what those bytes are, if they are block scales
    group_size: int | None = None

    def weight(self) -> Weight:
        data, format, scale, block_scale, input_scale = self[:5]
        if not self.packed:
            return Weight(
                data, format, scale, block_scale, input_scale, layout=Layout(self.gate_order)
            )
        scale, input_scale = (
            s if s is None else s.view(torch.float32) for s in (scale, input_scale)
        )
        if block_scale is not None and self.scale_dtype is not None:
            block_scale = block_scale.view(self.scale_dtype)
        tensors = data.view(format.dtype), format, scale, block_scale, input_scale
        return Weight(*tensors, layout=repacked(format), group_size=self.group_size)


def experts_modules(model: Any) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if hasattr(m, "is_concatenated")}


def first_name(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def stacks(module: Any) -> tuple[Stack, Stack]:
    """Those of a transposed module are views whose rows are not dense."""
    if is_packed(module):
        return _packed(module, "w13", module.b13), _packed(module, "w2", module.b2)
    first = _own(module, first_name(module))._replace(gate_order=gate_order(module))
    return first, _own(module, "down_proj")


def experts(activation: Arguments, first: Stack, down: Stack) -> Experts:
    return Experts(first.weight(), down.weight(), as_activation(activation), first.bias, down.bias)


def read(module: Any) -> Experts:
    """Transposed weights are copied."""
    first, down = (stack._replace(data=stack.data.contiguous()) for stack in stacks(module))
    return experts(identify(module), first, down)


def is_packed(module: Any) -> bool:
    return "flashinfer_moe_format" in module.__dict__


def pack(module: Any, experts: Experts, intermediate: int) -> None:
    """Swaps the module's parameters for repacked `experts`, which may be padded beyond that size.

    Codes and scales become buffers of bytes, which `.to()` moves but never casts.
    """
    for name, _ in list(module.named_parameters(recurse=False)):
        delattr(module, name)
    for name, weight in (("w13", experts.w13), ("w2", experts.w2)):
        for field in _FIELDS:
            tensor = getattr(weight, field)
            stored = None if tensor is None else torch.atleast_1d(tensor).view(torch.uint8)
            module.register_buffer(f"{name}_{field}", stored)
        dtype = None if weight.block_scale is None else weight.block_scale.dtype
        setattr(module, f"flashinfer_moe_{name}_scales", (dtype, weight.group_size))
    module.register_buffer("b13", experts.b13)
    module.register_buffer("b2", experts.b2)
    module.flashinfer_moe_format = experts.format
    module.flashinfer_moe_intermediate = intermediate
    setattr(module, W4A8, experts.input_dtype is not None)


def _packed(module: Any, name: str, bias: Tensor | None) -> Stack:
    data, scale, block_scale, input_scale = [module._buffers[f"{name}_{f}"] for f in _FIELDS]
    format = module.flashinfer_moe_format
    data = data if format.quantized else data.view(format.dtype)
    dtype, size = getattr(module, f"flashinfer_moe_{name}_scales")
    tensors = data, format, scale, block_scale, input_scale, bias
    return Stack(*tensors, packed=True, scale_dtype=dtype, group_size=size)


def _own(module: Any, name: str) -> Stack:
    data = getattr(module, name)
    if data.element_size() == 1 and hasattr(module, f"{name}_scale_inv"):
        return _fp8(module, name, data)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return Stack(data.mT if module.is_transposed else data, plain_format(data.dtype), bias=bias)


def _fp8(module: Any, name: str, data: Tensor) -> Stack:
    """Of an `FP8Experts`. Its `scale_inv` is a multiplier, in FP32 or UE8M0."""
    scales, is_down = getattr(module, f"{name}_scale_inv"), name == "down_proj"
    door.refuse_gradients({f"{name}_scale_inv": scales})  # a call checks only the elements
    if data.dtype is torch.int8:
        return Stack(data.view(torch.uint8), Format.MXFP4, None, scales.to(torch.float8_e8m0fnu))
    static = module.activation_scheme == "static"
    if module.block_size is None:
        input_scale = None
        if static and is_down:
            input_scale = module.down_proj_activation_scale.float()
        elif static:  # so named even without a gate; all the experts read the same tokens
            input_scale = module.gate_up_proj_activation_scale.float().amax()
        door.refuse_gradients({f"{name}_activation_scale": input_scale})
        return Stack(
            data, Format.FP8_TENSOR, scales.float().flatten(1).squeeze(1), None, input_scale
        )
    if static or tuple(module.block_size) != (FP8_BLOCK_SIZE, FP8_BLOCK_SIZE):
        raise ValueError(
            f"the FP8 experts have {module.activation_scheme} activation scales and blocks of "
            f"{module.block_size}; expected dynamic ones and {FP8_BLOCK_SIZE} x {FP8_BLOCK_SIZE}"
        )
    if name == "gate_up_proj" and data.shape[1] % (2 * FP8_BLOCK_SIZE):
        raise ValueError(
            f"the intermediate size is {data.shape[1] // 2}, so an FP8 block spans gate and up; "
            f"expected a multiple of {FP8_BLOCK_SIZE}"
        )
    return Stack(data, Format.FP8_BLOCK, None, scales.float())
