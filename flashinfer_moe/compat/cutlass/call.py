"""`cutlass_fused_moe`: pre-routed, in a format that the dtypes and flags imply."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashinfer_moe.compat.arguments import (
    UNSET,
    check_rank,
    refuse,
    refuse_other_than,
    scale_bytes,
)
from flashinfer_moe.compat.cutlass import modes
from flashinfer_moe.compat.enums import (
    DEFAULT_SITU_BETA,
    DEFAULT_SITU_LINEAR_BETA,
    ActivationType,
    activation_kind,
)
from flashinfer_moe.compat.tokens import block_scaled_tokens
from flashinfer_moe.compat.weights import Gemm, Sizes, Storage, down_weight, up_weight
from flashinfer_moe.core import (
    Activation,
    ActivationKind,
    Call,
    Choices,
    ExpertSet,
    FoldedScales,
    Format,
    Tokens,
    Weight,
    checks,
)
from flashinfer_moe.core.errors import ArgumentError
from flashinfer_moe.core.formats import InputDtype
from flashinfer_moe.dispatch import Request, adapter
from flashinfer_moe.runtime import has_fp8_tables

_NAMES = {
    "x": "input",
    "the block scale of x": "input_sf",
    "ids": "token_selected_experts",
    "weights": "token_final_scales",
    "w13": "fc1_expert_weights",
    "w13.block_scale": "sf1 of quant_scales",
    "w13.scale": "a1 of quant_scales",
    "multiplier": "g2 of quant_scales",
    "b13": "fc1_expert_biases",
    "w2": "fc2_expert_weights",
    "w2.block_scale": "sf2 of quant_scales",
    "w2.scale": "a2 of quant_scales",
    "b2": "fc2_expert_biases",
    "the output dtype": "output_dtype",
    "out": "output",
    "workspace": "workspace_buffer",
}
_SIZE_ARGUMENTS = "input, fc2_expert_weights and activation_type"


# The arguments that give the native alpha, beta and limit.
_SWIGLU_ARGUMENTS = ("swiglu_alpha", "swiglu_beta", "swiglu_limit")
_OTHER_ARGUMENTS = {
    ActivationKind.SITU: ("situ_beta", "situ_linear_beta", "swiglu_limit"),
    ActivationKind.CLAMPED_RELU2: ("", "", "clamped_relu2_limit"),
}
_SITU_DEFAULTS = {"situ_beta": DEFAULT_SITU_BETA, "situ_linear_beta": DEFAULT_SITU_LINEAR_BETA}


@adapter(_NAMES)
def cutlass_fused_moe(
    input: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor | None,
    fc1_expert_weights: Tensor,
    fc2_expert_weights: Tensor,
    output_dtype: torch.dtype,
    quant_scales: Sequence[Tensor] | None,
    fc1_expert_biases: Tensor | None = None,
    fc2_expert_biases: Tensor | None = None,
    input_sf: Tensor | None = None,
    swiglu_alpha: Tensor | None = None,
    swiglu_beta: Tensor | None = None,
    swiglu_limit: Tensor | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    cluster_size: int = 1,
    cluster_rank: int = 0,
    output: Tensor | None = None,
    enable_alltoall: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    min_latency_mode: bool = False,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    tune_max_num_tokens: int = 8192,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu,
    swizzled_input_sf: bool = True,
    use_fused_finalize: bool | None = None,
    profile_ids: Sequence[int] | None = None,
    workspace_buffer: Tensor | None = None,
    *,
    clamped_relu2_limit: Tensor | float | None = None,
    situ_beta: Tensor | None = None,
    situ_linear_beta: Tensor | None = None,
    backend: str = "cutlass",
    nvfp4_4over6: object = UNSET,
) -> Request[list[Tensor]]:
    """Runs chosen experts whose rows are `[up; gate]`, unshuffled. Returns `[output]`.

    An expert computes `a2 * W2 (g2 * act(a1 * g1 * W1 x + b1)) + b2`, with `quant_scales`:

        BF16, FP16, FP32 weights                      None
        E4M3 weights and tokens                       a1, g2, a2, dx (already folded into a1)
        NVFP4 weights, viewed as int64                g1 (16-bit tokens only), sf1, a1, g2, sf2, a2
        use_deepseek_fp8_block_scale                  sf1, sf2
        use_w4_group_scaling (MXFP4)                  sf1, sf2
        that and use_wfp4afp8_humming                 sf1, a1, c (which is 1, and unused), sf2, a2
        use_mxfp8_act_scaling (MXFP4 or MXFP8)        sf1, a1, sf2, a2

    `sf1` and `sf2` are the weights' block scales. Nothing is communicated between ranks. Every row
    is written and results repeat exactly, whatever `enable_alltoall` and `use_fused_finalize` say.
    """
    refuse(
        min_latency_mode=min_latency_mode,
        use_packed_weights=use_packed_weights,
        profile_ids=profile_ids,
        nvfp4_4over6=nvfp4_4over6,
    )
    refuse_other_than("cluster_size", cluster_size, 1)
    refuse_other_than("cluster_rank", cluster_rank, 0)
    refuse_other_than("backend", backend, "cutlass")
    check_rank("tp", tp_size, tp_rank)
    check_rank("ep", ep_size, ep_rank)

    flags = modes.Flags(
        use_deepseek_fp8_block_scale,
        use_w4_group_scaling,
        use_mxfp8_act_scaling,
        use_wfp4afp8_humming,
    )
    storage, scales = modes.recognize(flags, fc1_expert_weights, quant_scales or ())
    tokens = _tokens(input, input_sf, swizzled_input_sf, storage.format)
    sizes, gemm1, gemm2 = _gemms(fc1_expert_weights, fc2_expert_weights, storage, scales, tokens)
    parameters = {
        "swiglu_alpha": swiglu_alpha,
        "swiglu_beta": swiglu_beta,
        "swiglu_limit": swiglu_limit,
        "situ_beta": situ_beta,
        "situ_linear_beta": situ_linear_beta,
        "clamped_relu2_limit": clamped_relu2_limit,
    }
    kind = activation_kind(activation_type)
    w13 = up_weight(gemm1, storage, sizes, kind.gated)
    w2 = down_weight(gemm2, storage, sizes, w13)
    activation = _activation(kind, w2, parameters)
    biases = fc1_expert_biases, fc2_expert_biases if tp_rank == 0 else None  # the ranks are summed
    folded = FoldedScales(scales["g2"]) if "g2" in scales else None
    inputs = InputDtype.FP8 if use_wfp4afp8_humming and has_fp8_tables(input.device) else None
    experts = ExpertSet(
        w13, w2, activation, *biases, ep_rank * sizes.experts, folded=folded, input_dtype=inputs
    )
    choice = Choices(
        token_final_scales, token_selected_experts, num_experts=ep_size * sizes.experts
    )
    options: dict[str, Any] = {
        "dependent_launch": enable_pdl is not False,
        "tune_max_num_tokens": tune_max_num_tokens,
    }
    call = Call(tokens, experts, choice, output_dtype, output, workspace_buffer, **options)
    return Request(call, lambda result: [result])


def _tokens(x: Tensor, input_sf: Tensor | None, swizzled: bool, format: Format) -> Tokens:
    if format.takes_static_scales:
        return Tokens(x, format, input_sf)
    if not format.group_size:
        checks.check_tensor("input", x, checks.FLOATS)
    return block_scaled_tokens(x, input_sf, swizzled=swizzled)


def _gemms(
    fc1: Tensor, fc2: Tensor, storage: Storage, scales: dict[str, Tensor], tokens: Tokens
) -> tuple[Sizes, Gemm, Gemm]:
    checks.check_tensor("fc2_expert_weights", fc2, (fc1.dtype,))
    fc1, fc2 = _elements("fc1_expert_weights", fc1), _elements("fc2_expert_weights", fc2)
    sizes = Sizes(
        fc2.shape[0], tokens.width, fc2.shape[2] * storage.format.packing, _SIZE_ARGUMENTS
    )
    sf1, sf2, a1 = scales.get("sf1"), scales.get("sf2"), scales.get("a1")
    if storage is modes.PLAIN_MXFP4:
        sf1, sf2 = _plain_scales("sf1", scales, fc1), _plain_scales("sf2", scales, fc2)
    if "g1" in scales and not tokens.format.quantized:
        # a1 undoes the g1 with which the tokens would have been quantised. They stay as they are.
        for name in ("a1", "g1"):
            checks.check_per_expert(
                f"{name} of quant_scales", scales[name], sizes.experts, fc1.device
            )
        a1 = scales["a1"].flatten() * scales["g1"].flatten()
    return sizes, Gemm(fc1, sf1, a1), Gemm(fc2, sf2, scales.get("a2"))


def _elements(name: str, weights: Tensor) -> Tensor:
    """The weights under their format's own dtype: 4-bit ones arrive viewed as int64."""
    if weights.ndim != 3:
        raise checks.shape_error(name, weights, "[experts, rows, columns]")
    if weights.dtype is not torch.int64:
        return weights
    checks.check_contiguous(name, weights)
    return weights.view(torch.uint8)


def _plain_scales(name: str, scales: dict[str, Tensor], weights: Tensor) -> Tensor:
    experts, rows, packed = weights.shape
    blocks = packed * Format.MXFP4.packing // Format.MXFP4.group_size
    return scale_bytes(f"{name} of quant_scales", scales[name], (experts, rows, blocks))


def _activation(kind: ActivationKind, w2: Weight, parameters: dict[str, Any]) -> Activation:
    sources = dict(
        zip(("alpha", "beta", "limit"), _OTHER_ARGUMENTS.get(kind, _SWIGLU_ARGUMENTS), strict=True)
    )
    accepted = [sources[parameter] for parameter in kind.parameters]
    given = {name: value for name, value in parameters.items() if value is not None}
    for name, value in given.items():
        if name not in accepted:
            takes = ", ".join(accepted) or "no parameters"
            raise ValueError(f"{name} was given, but {kind} takes {takes}")
        if not isinstance(value, (int, float)):
            checks.check_per_expert(name, value, w2.num_experts, w2.data.device)
    values = _SITU_DEFAULTS | given
    try:
        return Activation(kind, *(values.get(name) for name in sources.values()))
    except ArgumentError as error:
        error.rename(sources)
        raise
