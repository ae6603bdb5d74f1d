"""A `Problem` as the callers of `cutlass_fused_moe` prepare it."""

import torch

import flashinfer_moe as fm
from flashinfer_moe import fused_moe
from tests.support.flashinfer import ACTIVATION_TYPES, PLAIN, around


def cutlass_arguments(p):
    dtype = PLAIN.get(p.token_format, torch.bfloat16)
    arguments = {
        "input": p.data,
        "token_selected_experts": p.ids,
        "token_final_scales": p.weights,
        "fc1_expert_weights": p.w1.data,
        "fc2_expert_weights": p.w2.data,
        "output_dtype": dtype,
        "activation_type": ACTIVATION_TYPES[p.activation],
        "ep_size": p.experts // p.local,
        "ep_rank": p.first // p.local,
    }
    if p.biased:
        arguments |= {"fc1_expert_biases": p.b1.to(dtype), "fc2_expert_biases": p.b2.to(dtype)}
    if p.data_scales is not None:
        arguments["input_sf"] = fm.block_scale_interleave(p.data_scales)
    names = {
        "situ": {"alpha": "situ_beta", "beta": "situ_linear_beta"},
        "clamped_relu2": {"limit": "clamped_relu2_limit"},
    }.get(p.activation, {})
    arguments |= {names.get(key, f"swiglu_{key}"): value for key, value in p.parameters.items()}
    return arguments | _quantization(p)


def _quantization(p):
    d1, d2, c, weights = p.w1.factor, p.w2.factor, around(8, p.local), (p.w1, p.w2)
    if p.format in PLAIN:
        return {"quant_scales": None}
    if p.format == "fp8_tensor":
        return {"quant_scales": [p.x.factor * d1, c, d2 / c, p.x.factor[0]]}
    if p.format == "fp8_block":
        return {"quant_scales": [w.scales for w in weights], "use_deepseek_fp8_block_scale": True}
    if p.format == "mxfp4" and p.token_format in PLAIN:
        scales = [fused_moe.interleave_moe_scales_for_sm90_mixed_gemm(w.scales) for w in weights]
        return {
            "fc1_expert_weights": fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(p.w1.data),
            "fc2_expert_weights": fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(p.w2.data),
            "quant_scales": [scale.view(torch.int32) for scale in scales],
            "use_w4_group_scaling": True,
        }
    sf1, sf2 = (
        fm.block_scale_interleave(w.scales).view(w.scales.shape).view(torch.int32) for w in weights
    )
    if p.format == "nvfp4":
        g1 = torch.tensor(300.0) if p.token_format in PLAIN else 1 / p.x.factor[0]
        arguments = {"quant_scales": [g1, sf1, d1 / g1, c, sf2, d2 / c]}
    else:
        arguments = {"quant_scales": [sf1, d1, sf2, d2], "use_mxfp8_act_scaling": True}
    if p.format != "mxfp8":
        arguments["fc1_expert_weights"] = p.w1.data.view(torch.int64)
        arguments["fc2_expert_weights"] = p.w2.data.view(torch.int64)
    return arguments
