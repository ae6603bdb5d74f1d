"""vLLM's quantisation methods and activations, in our terms. It imports no vLLM."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from flashinfer_moe.checkpoints import int4
from flashinfer_moe.core import Activation, Format, GateOrder, plain_format
from flashinfer_moe.integrations.serving import floats
from flashinfer_moe.integrations.serving.int4 import int4_scheme
from flashinfer_moe.integrations.serving.scheme import Scheme
from flashinfer_moe.integrations.serving.setting import UnsupportedError


def _awq(method: Any) -> Scheme:
    config = method.quant_config
    return int4_scheme(int4.AWQ, config.weight_bits, config.group_size, config.zero_point)


def _gptq(method: Any) -> Scheme:
    """vLLM has refused zero points and reordered groups already."""
    config = method.quant_config
    return int4_scheme(int4.GPTQ, config.weight_bits, config.group_size, zero_points=False)


def _split_groups(method: Any) -> Scheme:
    """AWQ or GPTQ whose shards cut groups. Its loader transposes, and halves the groups to fit."""
    config, moe = method.quant_config, method.moe
    if config.has_zp and (config.linear_quant_method == "gptq" or moe.use_ep):
        raise UnsupportedError("moe_wna16 misreads zero points of GPTQ, or with expert parallelism")
    if config.group_size < 0 or moe.hidden_dim % config.group_size:
        raise UnsupportedError(f"moe_wna16 has groups of {config.group_size} in {moe.hidden_dim}")
    size = math.gcd(config.group_size, moe.intermediate_size_per_partition)
    packing = int4.GPTQ_V2._replace(transposed=False)
    return int4_scheme(packing, config.weight_bits, size, config.has_zp)


def _compressed_int4(method: Any) -> Scheme:
    if method.weight_quant.actorder == "group":
        raise UnsupportedError("the checkpoint reorders its groups (actorder)")
    bits, size = method.num_bits, method.group_size
    return int4_scheme(int4.COMPRESSED_TENSORS, bits, size, not method.symmetric)


def _compressed_w4a8(method: Any) -> Scheme:
    scheme = int4_scheme(int4.COMPRESSED_TENSORS, method.num_bits, method.group_size, False)
    return replace(scheme, w4a8=True)


# By the exact name of a method's class, since a subclass may lay its parameters out otherwise.
# A function reads the method's own settings.
SCHEMES: dict[str, Scheme | Callable[[Any], Scheme]] = {
    "UnquantizedFusedMoEMethod": lambda method: Scheme(
        plain_format(method.moe.in_dtype), {"data": "weight"}
    ),
    "AutoAWQMoEMethod": _awq,
    "AutoGPTQMoEMethod": _gptq,
    "MoeWNA16Method": _split_groups,
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "CompressedTensorsW4A8Fp8MoEMethod": _compressed_w4a8,
    "Fp8MoEMethod": floats.fp8,
    "Mxfp4MoEMethod": Scheme(Format.MXFP4, floats.SCALED),
    "GptOssMxfp4MoEMethod": Scheme(Format.MXFP4, floats.SCALED),
    "ModelOptFp8MoEMethod": floats.FP8_TENSOR,
    "ModelOptMxFp8FusedMoE": Scheme(Format.MXFP8, floats.SCALED),
    "ModelOptNvFp4FusedMoE": floats.modelopt_nvfp4,
    "CompressedTensorsW8A8Fp8MoEMethod": floats.compressed_fp8,
    "CompressedTensorsW8A8Mxfp8MoEMethod": Scheme(Format.MXFP8, floats.SCALED),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Scheme(Format.MXFP4, floats.PACKED),
    "CompressedTensorsW4A8Mxfp4MoEMethod": Scheme(Format.MXFP4, floats.PACKED),
    "CompressedTensorsW4A4Nvfp4MoEMethod": floats.COMPRESSED_NVFP4,
}
_PLAIN_ACTIVATIONS = {
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "gelu_no_mul": "gelu",
    "relu2_no_mul": "relu2",
    "silu_no_mul": "silu",
}


def scheme_of(method: Any) -> Scheme:
    """How the parameters are laid out that one of vLLM's quantisation methods creates."""
    name = type(method).__name__
    if name not in SCHEMES:
        raise UnsupportedError(f"the quantisation method is {name}")
    row = SCHEMES[name]
    return row if isinstance(row, Scheme) else row(method)


def activation_of(moe: Any) -> Activation:
    """That of a `FusedMoEConfig`. One with a parameter that its formula lacks is not guessed at."""
    name, parameters = moe.activation.value, (moe.swiglu_alpha, moe.swiglu_beta, moe.swiglu_limit)
    match name, *parameters:
        case "silu", None | 1, None | 0, limit:
            return Activation("swiglu", limit=limit)
        case "swiglustep", None, None, limit:
            return Activation("swiglu_step", limit=limit)
        case "swigluoai", None | 1.702, None | 1, None | 7:
            return Activation("swiglu", 1.702, 1.0, 7.0)
        case "swigluoai_uninterleave", alpha, beta, limit:
            return Activation("swiglu", alpha, beta, limit)
        case "situ", None, None, None if (moe.activation_situ_linear_beta or 0) > 0:
            return Activation("situ", moe.activation_situ_beta, moe.activation_situ_linear_beta)
        case _, None, None, None if name in _PLAIN_ACTIVATIONS:
            return Activation(_PLAIN_ACTIVATIONS[name])
    raise UnsupportedError(f"the activation is {name} with alpha, beta and limit of {parameters}")


def gate_order(moe: Any) -> GateOrder:
    interleaved = moe.activation.value == "swigluoai"
    return GateOrder.GATE_UP_INTERLEAVED if interleaved else GateOrder.GATE_UP
