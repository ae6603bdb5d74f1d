"""A layer without its tensors: all that decides which kernels it runs on, and whether it can."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from flashinfer_moe.core import (
    ActivationKind,
    Call,
    ExpertSet,
    Format,
    Layout,
    Precision,
    plain_format,
)
from flashinfer_moe.core.expert_set import input_dtype_at
from flashinfer_moe.core.formats import InputDtype
from flashinfer_moe.core.groups import Groups
from flashinfer_moe.core.weight import groups_of
from flashinfer_moe.kernels.hardware import OLDEST, WGMMA, hardware
from flashinfer_moe.runtime.cuda.device import device_of

MAX_SIZE = 1 << 17  # of H and I: the kernels count one expert's rows and scales in 32 bits
_PLAIN = Layout()


@dataclass(frozen=True)
class LayerShape:
    hidden: int
    intermediate: int
    experts: int  # those held here
    slots: int
    format: Format
    activation: ActivationKind
    arch: str
    static_scales: bool = False  # FP8 activations have given scales, not one for each token
    dtype: Format = Format.BF16  # of the result, and of tokens that are not quantised
    up_layout: Layout = _PLAIN
    down_layout: Layout = _PLAIN
    routed_experts: int | None = None  # those of the whole layer, if it has more
    quantized_tokens: Format | None = None
    folded: bool = False  # the caller has scaled the activation's result for FP8
    w4a4: bool = False  # tokens and activations are quantised to the weights' format
    up_groups: Groups | None = None  # of weights that have their own
    down_groups: Groups | None = None
    input_dtype: InputDtype | None = None  # if this batch has another than the format's own

    @classmethod
    def of(
        cls,
        experts: ExpertSet,
        slots: int,
        dtype: torch.dtype,
        arch: str,
        routed_experts: int | None = None,
        quantized_tokens: Format | None = None,
        w4a4: bool = False,
    ) -> LayerShape:
        w13, w2 = experts.w13, experts.w2
        if routed_experts is None and experts.expert_map is not None:
            routed_experts = experts.expert_map.shape[0]
        return cls(
            w2.rows,
            w2.columns,
            w2.num_experts,
            slots,
            w13.format,
            experts.activation.kind,
            arch,
            w13.input_scale is not None,
            plain_format(dtype),
            w13.layout,
            w2.layout,
            routed_experts,
            quantized_tokens,
            experts.folded is not None,
            w4a4,
            groups_of(w13),
            groups_of(w2),
            input_dtype_at(experts, 0),
        )

    def in_any_batch(self, experts: ExpertSet) -> set[LayerShape]:
        """The shapes that batches of any size give these experts."""
        return {replace(self, input_dtype=input_dtype_at(experts, n)) for n in (0, math.inf)}

    @classmethod
    def of_call(cls, call: Call, tokens: int | None = None) -> LayerShape:
        """`tokens` stands in for the call's likely tokens, as a tuning bucket does."""
        choice, format, routed = call.choice, call.tokens.format, call.routed_experts
        quantized = format if format.quantized else None
        arch = device_of(call.experts.device).arch
        shape = cls.of(
            call.experts, choice.slots, call.out_dtype, arch, routed, quantized, call.w4a4
        )
        return replace(
            shape, input_dtype=call.input_dtype_at(tokens) if tokens else call.input_dtype
        )

    @property
    def precision(self) -> Precision:
        if self.input_dtype:
            return self.input_dtype.precision
        return Precision.FP4 if self.w4a4 else self.format.spec.precision

    @property
    def static_activations(self) -> bool:
        """The up GEMM's result becomes FP8 at a scale that is known beforehand."""
        return self.static_scales or (self.folded and self.format.folds_to_static)

    @property
    def dequantizes(self) -> bool:
        return self.precision is Precision.BF16

    @property
    def w4a8(self) -> bool:
        return self.precision is Precision.FP8_TABLE

    @property
    def all_experts(self) -> int:
        return self.routed_experts or self.experts

    def mean_load(self, tokens: int) -> float:
        """The tokens of one expert under even routing."""
        return tokens * self.slots / self.all_experts

    def groups(self, is_up: bool) -> Groups | None:
        return self.up_groups if is_up else self.down_groups


def arch_refusal(arch: str) -> str | None:
    if hardware(arch).capability >= OLDEST:
        return None
    return f"the architecture is {arch}; the kernels need sm_{OLDEST} (Ampere) or later"


def check_runs(*shapes: LayerShape) -> None:
    for reason in filter(None, map(refusal, shapes)):
        raise ValueError(reason)


def refusal(shape: LayerShape) -> str | None:
    """Why the layer cannot run, or None if it can. Compiles nothing."""
    if reason := arch_refusal(shape.arch):
        return reason
    swizzled = shape.up_layout.swizzled_scales and shape.down_layout.swizzled_scales
    if shape.w4a4 and not (hardware(shape.arch).fp4_mma and swizzled):
        return "4-bit activations need an SM12x card and swizzled scales"
    if shape.input_dtype not in (None, shape.format.other_input_dtype):
        return f"input_dtype is {shape.input_dtype}, which is no choice for {shape.format}"
    if shape.w4a8 and hardware(shape.arch).family is not WGMMA:
        return (
            f"input_dtype is fp8; with 4-bit weights that needs Hopper, not {shape.arch}. "
            "Use Experts.with_input_dtype(None)"
        )
    if shape.w4a8 and (shape.up_layout.hopper_interleaved or shape.down_layout.hopper_interleaved):
        return "input_dtype is fp8, and the layout is hopper_interleaved; use Experts.repack()"
    if torch.float32 in (shape.format.dtype, shape.dtype.dtype):
        return "the weights or tokens are fp32; CUDA takes bf16, fp16 or a quantised format"
    # Rows are copied in whole 16 bytes, but those of a dequantised w2 need only be whole groups.
    unit = max(shape.format.padded(1), 8)
    sizes = {
        "hidden": (shape.hidden, unit),
        "intermediate": (shape.intermediate, (not shape.w4a4 and shape.format.group_size) or unit),
    }
    for name, (size, multiple) in sizes.items():
        if size % multiple or size > MAX_SIZE:
            return (
                f"the {name} size is {size}; on CUDA, {shape.format} needs a multiple of "
                f"{multiple}, up to {MAX_SIZE}"
            )
    layout = shape.up_layout
    if layout.gate_order.block > 1 and (layout.shuffle or layout.k_blocked):
        return (
            f"the layout is {layout.gate_order} with a shuffle or k_blocked; use Experts.repack()"
        )
    if layout.gate_order.block > 1 and shape.dequantizes and shape.intermediate % 64:
        # The up GEMM would fill the padding of its rows from the next expert's weights.
        return (
            f"the intermediate size is {shape.intermediate}; on CUDA, {shape.format} in the order "
            f"{layout.gate_order} needs a multiple of 64"
        )
    mixes_rows = layout.gate_order.interleaved or layout.shuffle
    if layout.hopper_interleaved and shape.activation.gated and mixes_rows:
        return "the layout is hopper_interleaved with mixed gate and up rows; use Experts.repack()"
    in_halves = shape.activation.gated and not layout.gate_order.interleaved
    if in_halves and layout.shuffle and shape.intermediate % layout.shuffle:
        return (
            f"the intermediate size is {shape.intermediate}; on CUDA, shuffled gate and up halves "
            f"need a multiple of the shuffle, {layout.shuffle}"
        )
    return None
