"""`b12x_fused_moe` and `B12xMoEWrapper`: pre-routed BF16 tokens through FP4 experts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from flashinfer_moe import ops
from flashinfer_moe.fused_moe.arguments import refuse, with_argument_names
from flashinfer_moe.fused_moe.layouts import view_mma_as_tiles
from flashinfer_moe.fused_moe.memo import remembered_by_metadata
from flashinfer_moe.fused_moe.weights import Gemm, Sizes, Storage, down_weight, up_weight
from flashinfer_moe.model import (
    MAX_EXPERTS,
    MAX_SLOTS,
    Activation,
    Call,
    Choices,
    ExpertSet,
    FoldedScales,
    Format,
    GateOrder,
    Layout,
    Tokens,
    checks,
)

T = TypeVar("T")

_NAMES = {
    "ids": "token_selected_experts",
    "weights": "token_final_scales",
    "w13": "w1_weight",
    "w13.block_scale": "w1_weight_sf",
    "w13.scale": "w1_alpha",
    "w2": "w2_weight",
    "w2.block_scale": "w2_weight_sf",
    "w2.scale": "w2_alpha",
    "divisor": "fc2_input_scale",
    "alpha": "swiglu_alpha",
    "beta": "swiglu_beta",
    "limit": "swiglu_limit",
}

_LAYOUT = Layout(GateOrder.UP_GATE, swizzled_scales=True)
_NVFP4, _MXFP4 = Storage(Format.NVFP4, _LAYOUT), Storage(Format.MXFP4, _LAYOUT)
_QUANT_MODES = {"nvfp4": "nvfp4", "w4a4": "nvfp4", "mxfp4": "mxfp4", "w4a16": "w4a16"}
_PRECISIONS = {"fp4": "nvfp4", "bf16": "w4a16"}
_INVERTED_ALPHAS = {"modelopt": False, "compressed_tensors": True}
_CLAMPED_SWIGLU = "swigluoai_uninterleave"
_ACTIVATIONS = {
    "silu": Activation("swiglu"),
    _CLAMPED_SWIGLU: Activation("swiglu"),
    "gelu_tanh": Activation("geglu_tanh"),
    "relu2": Activation("relu2"),
}


class _Scales(NamedTuple):
    w1_alpha: Tensor
    w2_alpha: Tensor
    fc2_input_scale: Tensor | None
    input_global_scale: Tensor | None


class _Recipe:
    """What `quant_mode` and its companions say about the weights and their FP32 scales."""

    def __init__(
        self, quant_mode: str | None, activation_precision: str, source_format: str
    ) -> None:
        implied = _look_up("activation_precision", activation_precision, _PRECISIONS)
        self.mode = (
            implied if quant_mode is None else _look_up("quant_mode", quant_mode, _QUANT_MODES)
        )
        self.storage = _MXFP4 if self.mode == "mxfp4" else _NVFP4
        self._inverted = _look_up("source_format", source_format, _INVERTED_ALPHAS)
        if self._inverted and self.mode != "w4a16":
            raise ValueError(f"source_format is {source_format!r}; {self.mode} takes 'modelopt'")

    def factors(self, scales: _Scales) -> tuple[Tensor | None, Tensor, Tensor | None]:
        """The scale of each weight, and what the activation's result is divided by."""
        w1_alpha, w2_alpha, fc2_input_scale, input_global_scale = scales
        checks.check_tensor("w1_alpha", w1_alpha, checks.FLOAT32)
        checks.check_tensor("w2_alpha", w2_alpha, checks.FLOAT32)
        if self._inverted:
            return w1_alpha.reciprocal(), w2_alpha.reciprocal(), None
        if self.mode != "nvfp4":
            return w1_alpha, w2_alpha, None
        if fc2_input_scale is None:
            raise ValueError("fc2_input_scale is missing; nvfp4 needs one")
        # FlashInfer divides the tokens by input_global_scale to quantise them, and multiplies it
        # back. Without one it divides them by w1_alpha, which then cancels.
        w1_scale = None if input_global_scale is None else w1_alpha
        return w1_scale, w2_alpha, fc2_input_scale

    def token_divisor(self, scales: _Scales) -> Tensor | None:
        if self.mode != "nvfp4":
            return None
        return scales.w1_alpha if scales.input_global_scale is None else scales.input_global_scale


@dataclass
class _Layer:
    """The arguments that stay the same from call to call."""

    num_experts: int
    top_k: int
    local_experts: int
    expert_map: Tensor | None
    output_dtype: torch.dtype
    activation: Activation
    recipe: _Recipe

    def __post_init__(self) -> None:
        experts = self.num_experts
        checks.check_range("num_experts", experts, 1, MAX_EXPERTS)
        checks.check_range("top_k", self.top_k, 1, MAX_SLOTS)
        checks.check_range("num_local_experts", self.local_experts, 1, experts)
        if self.output_dtype is not torch.bfloat16:
            raise ValueError(f"output_dtype is {self.output_dtype}; expected torch.bfloat16")
        if self.expert_map is not None:
            checks.check_tensor("expert_map", self.expert_map, (torch.int32,))
            checks.check_shape("expert_map", self.expert_map, (experts,))
        elif self.local_experts != experts:
            raise ValueError(
                f"expert_map is missing; it must say which {self.local_experts} "
                f"(num_local_experts) of the {experts} experts are here"
            )

    def run(
        self,
        tokens: Tokens,
        choice: Choices,
        w1: Gemm,
        w2: Gemm,
        scales: _Scales,
        sizes: Sizes,
        out: Tensor | None,
    ) -> Tensor:
        if choice.slots != self.top_k:
            expected = f"[tokens, top_k = {self.top_k}]"
            raise checks.shape_error("token_selected_experts", choice.ids, expected)
        w1_scale, w2_scale, divisor = self.recipe.factors(scales)
        w1 = Gemm(w1.weights, view_mma_as_tiles("w1_weight_sf", w1.block_scale), w1_scale)
        w2 = Gemm(w2.weights, view_mma_as_tiles("w2_weight_sf", w2.block_scale), w2_scale)
        storage = self.recipe.storage
        experts = _experts(storage, sizes, w1, w2, divisor, self.activation, self.expert_map)
        # The experts have checked the scales that they hold, which leaves one.
        if (unused := scales.input_global_scale) is not None:
            checks.check_per_expert("input_global_scale", unused, sizes.experts, experts.device)
        elif w1_scale is None:
            checks.check_per_expert("w1_alpha", scales.w1_alpha, sizes.experts, experts.device)
        w4a4 = self.recipe.mode != "w4a16" and _runs_w4a4(experts.device)
        divisor = self.recipe.token_divisor(scales) if w4a4 else None
        call = Call(tokens, experts, choice, self.output_dtype, out, w4a4=w4a4, fp4_divisor=divisor)
        result = ops.execute(call)
        assert isinstance(result, Tensor)
        return result


def _runs_w4a4(device: torch.device) -> bool:
    """Without a 4-bit MMA, quantising the activations would only lose accuracy."""
    if device.type != "cuda":
        return False
    from flashinfer_moe.backends.cuda.fp4 import runs_w4a4  # late, as it loads the CUDA backend

    return runs_w4a4(device)


# What `torch.compiler.assume_constant_result` does, without its seconds of importing the compiler.
vars(_runs_w4a4)["_dynamo_marked_constant"] = True


@remembered_by_metadata
def _experts(
    storage: Storage,
    sizes: Sizes,
    w1: Gemm,
    w2: Gemm,
    divisor: Tensor | None,
    activation: Activation,
    expert_map: Tensor | None,
) -> ExpertSet:
    w13 = up_weight(w1, storage, sizes, activation.gated)
    weights = (w13, down_weight(w2, storage, sizes, w13))
    folded = None if divisor is None else FoldedScales(divisor=divisor)
    return ExpertSet(*weights, activation, expert_map=expert_map, folded=folded)


@with_argument_names(_NAMES | {"out": "output"})
def b12x_fused_moe(
    x: Tensor,
    w1_weight: Tensor,
    w1_weight_sf: Tensor,
    w2_weight: Tensor,
    w2_weight_sf: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor,
    num_experts: int,
    top_k: int,
    *,
    w1_alpha: Tensor,
    w2_alpha: Tensor,
    fc2_input_scale: Tensor | None = None,
    input_global_scale: Tensor | None = None,
    num_local_experts: int | None = None,
    expert_map: Tensor | None = None,
    output: Tensor | None = None,
    output_dtype: torch.dtype = torch.bfloat16,
    activation: str = "silu",
    swiglu_alpha: float = 1.702,
    swiglu_beta: float = 1.0,
    swiglu_limit: float | None = None,
    activation_precision: str = "fp4",
    quant_mode: str | None = None,
    source_format: str = "modelopt",
) -> Tensor:
    """Runs BF16 tokens through chosen FP4 experts whose rows are `[up; gate]`, unshuffled.

    Block scales are the views that `convert_sf_to_mma_layout` returns. An expert computes
    `w2_alpha * W2 act(w1_alpha * W1 x)`. In nvfp4 mode the result is also divided by
    `fc2_input_scale`, and `w1_alpha` counts only if there is an `input_global_scale`.
    On SM120 and SM121 the activations are quantised to 4 bits too, unless the mode is w4a16.
    """
    local = num_experts if num_local_experts is None else num_local_experts
    recipe = _Recipe(quant_mode, activation_precision, source_format)
    function = _activation(activation, swiglu_alpha, swiglu_beta, swiglu_limit)
    layer = _Layer(num_experts, top_k, local, expert_map, output_dtype, function, recipe)
    tokens = Tokens(x, Format.BF16)
    checks.check_type("w2_weight", w2_weight, Tensor)
    source = "x, w2_weight, num_local_experts and activation"
    sizes = Sizes(local, tokens.width, w2_weight.shape[-1] * recipe.storage.format.packing, source)
    choice = Choices(token_final_scales, token_selected_experts)
    w1, w2 = Gemm(w1_weight, w1_weight_sf), Gemm(w2_weight, w2_weight_sf)
    scales = _Scales(w1_alpha, w2_alpha, fc2_input_scale, input_global_scale)
    return layer.run(tokens, choice, w1, w2, scales, sizes, output)


class B12xMoEWrapper:
    """`b12x_fused_moe` with its sizes and options bound.

    A wrapper holds no workspace: scratch memory comes from torch's allocator for the length of a
    call, so layers share it, under CUDA graphs too. With `use_cuda_graph`, a `run` without `out`
    returns a view of one buffer (`shared_output`, if given) that the next such `run` overwrites.
    """

    @with_argument_names(_NAMES)
    def __init__(
        self,
        num_experts: int,
        top_k: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        use_cuda_graph: bool = False,
        max_num_tokens: int = 4096,
        num_local_experts: int | None = None,
        expert_map: Tensor | None = None,
        output_dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cuda",
        activation: str = "silu",
        swiglu_alpha: float = 1.702,
        swiglu_beta: float = 1.0,
        swiglu_limit: float | None = None,
        activation_precision: str = "fp4",
        quant_mode: str | None = None,
        source_format: str = "modelopt",
        shared_static_workspace: object = None,
        shared_dynamic_workspace: object = None,
        shared_output: Tensor | None = None,
    ) -> None:
        refuse(
            shared_static_workspace=shared_static_workspace,
            shared_dynamic_workspace=shared_dynamic_workspace,
        )
        checks.check_range("hidden_size", hidden_size, 1)
        checks.check_range("intermediate_size", intermediate_size, 1)
        checks.check_range("max_num_tokens", max_num_tokens, 1)
        local = num_experts if num_local_experts is None else num_local_experts
        recipe = _Recipe(quant_mode, activation_precision, source_format)
        function = _activation(activation, swiglu_alpha, swiglu_beta, swiglu_limit)
        self._layer = _Layer(num_experts, top_k, local, expert_map, output_dtype, function, recipe)
        source = "hidden_size, intermediate_size, num_local_experts and activation"
        self._sizes = Sizes(local, hidden_size, intermediate_size, source)

        self.num_experts = num_experts
        self.num_local_experts = local
        self.top_k = top_k
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.use_cuda_graph = use_cuda_graph
        self.max_num_tokens = max_num_tokens
        self.output_dtype = output_dtype
        self.device = torch.device(device)
        self.activation = activation
        self.quant_mode = recipe.mode
        if shared_output is not None:
            self._check_shared_output(shared_output)
        self._output = shared_output

    @with_argument_names(_NAMES)
    def run(
        self,
        x: Tensor,
        w1_weight: Tensor,
        w1_weight_sf: Tensor,
        w2_weight: Tensor,
        w2_weight_sf: Tensor,
        token_selected_experts: Tensor,
        token_final_scales: Tensor,
        *,
        w1_alpha: Tensor,
        w2_alpha: Tensor,
        fc2_input_scale: Tensor | None = None,
        input_global_scale: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The BF16 [T, H] result. The kernels write it straight into `out`, if that is given."""
        tokens = Tokens(x, Format.BF16)
        self._check_device("x", x)
        if self.use_cuda_graph and tokens.count > self.max_num_tokens:
            expected = f"at most max_num_tokens = {self.max_num_tokens} rows"
            raise checks.shape_error("x", x, expected)
        choice = Choices(token_final_scales, token_selected_experts)
        w1, w2 = Gemm(w1_weight, w1_weight_sf), Gemm(w2_weight, w2_weight_sf)
        scales = _Scales(w1_alpha, w2_alpha, fc2_input_scale, input_global_scale)
        out = self._own_output(x) if out is None else out
        return self._layer.run(tokens, choice, w1, w2, scales, self._sizes, out)

    def _own_output(self, x: Tensor) -> Tensor | None:
        if not self.use_cuda_graph:
            if x.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("capturing run() in a CUDA graph needs use_cuda_graph or out")
            return None
        if self._output is None:  # not before now, so that callers who pass `out` never pay for it
            with torch.inference_mode(False):  # later runs may be outside that mode
                self._output = x.new_empty((self.max_num_tokens, self.hidden_size))
        return self._output[: x.shape[0]]

    def _check_device(self, name: str, tensor: Tensor) -> None:
        found, own = tensor.device, self.device
        if found.type != own.type or own.index not in (None, found.index):
            raise ValueError(f"{name} is on {found}; expected the wrapper's device, {own}")

    def _check_shared_output(self, buffer: Tensor) -> None:
        if not self.use_cuda_graph:
            raise ValueError("shared_output was given, but only use_cuda_graph keeps a buffer")
        checks.check_tensor("shared_output", buffer, (self.output_dtype,))
        checks.check_contiguous("shared_output", buffer)
        self._check_device("shared_output", buffer)
        if buffer.shape[1:] != (self.hidden_size,) or buffer.shape[0] < self.max_num_tokens:
            expected = f"[{self.max_num_tokens} or more, {self.hidden_size}]"
            raise checks.shape_error("shared_output", buffer, expected)


def _activation(name: str, alpha: float, beta: float, limit: float | None) -> Activation:
    activation = _look_up("activation", name, _ACTIVATIONS)
    return (
        Activation(activation.kind, alpha, beta, limit) if name == _CLAMPED_SWIGLU else activation
    )


def _look_up(name: str, value: str, table: Mapping[str, T]) -> T:
    if value not in table:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, table))}")
    return table[value]
