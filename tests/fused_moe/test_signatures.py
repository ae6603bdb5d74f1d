"""FlashInfer's callers pass by position and by keyword, so names, order and defaults are fixed."""

import importlib
import inspect
from enum import IntEnum

import pytest

COMMON = (
    "num_experts, top_k, n_group, topk_group, intermediate_size, local_expert_offset, "
    "local_num_experts, routed_scaling_factor"
)
ACTIVATION = "gemm1_alpha=None, gemm1_beta=None, gemm1_clamp_limit=None"
VALID = "valid_hidden_size=None, valid_intermediate_size=None"
LOCALIZED = "localized_weights=None, localized_streams=None, localized_sm_count=None"
BF16 = f"""hidden_states, gemm1_weights, gemm2_weights, {COMMON}=None, routing_method_type=0,
    use_shuffled_weight=True, weight_layout=2, do_finalize=True, enable_pdl=True"""
FP8_TENSOR = f"""routing_bias, hidden_states, gemm1_weights, output1_scales_scalar,
    output1_scales_gate_scalar, gemm2_weights, output2_scales_scalar, {COMMON},
    use_routing_scales_on_input, routing_method_type=0, do_finalize=True, enable_pdl=None,
    tune_max_num_tokens=8192, activation_type=3"""
FP8_BLOCK = f"""routing_bias, hidden_states, hidden_states_scale, gemm1_weights,
    gemm1_weights_scale, gemm2_weights, gemm2_weights_scale, {COMMON}, routing_method_type=0,
    use_shuffled_weight=False, weight_layout=0, do_finalize=True, enable_pdl=None"""
FP4 = f"""routing_bias, hidden_states, hidden_states_scale, gemm1_weights, gemm1_weights_scale,
    gemm1_bias, gemm1_alpha, gemm1_beta, gemm1_clamp_limit, gemm2_weights, gemm2_weights_scale,
    gemm2_bias, output1_scale_scalar, output1_scale_gate_scalar, output2_scale_scalar, {COMMON},
    routing_method_type=0, do_finalize=True, enable_pdl=None, activation_type=3,
    per_token_scale=None, output=None, tune_max_num_tokens=8192"""
MXINT4 = f"""hidden_states, gemm1_weights, gemm1_weights_scale, gemm1_alpha, gemm1_beta,
    gemm1_clamp_limit, gemm2_weights, gemm2_weights_scale, {COMMON}, routing_method_type=0,
    do_finalize=True, enable_pdl=None"""
B12X_TENSORS = """x, w1_weight, w1_weight_sf, w2_weight, w2_weight_sf, token_selected_experts,
    token_final_scales"""
B12X_SCALES = "w1_alpha, w2_alpha, fc2_input_scale=None, input_global_scale=None"
B12X_OPTIONS = """activation='silu', swiglu_alpha=1.702, swiglu_beta=1.0, swiglu_limit=None,
    activation_precision='fp4', quant_mode=None, source_format='modelopt'"""
MMA = "m, k, num_groups=1, sf_vec_size=16"

SIGNATURES = {
    "fused_moe:trtllm_bf16_moe": f"""routing_logits, routing_bias, {BF16},
        tune_max_num_tokens=8192, activation_type=3, norm_topk_prob=True, routing_replay_out=None,
        {ACTIVATION}, output=None, workspace_buffer=None""",
    "fused_moe:trtllm_bf16_routed_moe": f"""topk_ids, {BF16}, gemm1_lora_delta=None,
        tune_max_num_tokens=8192, activation_type=3, routing_replay_out=None, {ACTIVATION},
        output=None, workspace_buffer=None""",
    "fused_moe:trtllm_fp8_per_tensor_scale_moe": f"""routing_logits, {FP8_TENSOR},
        norm_topk_prob=True, routing_replay_out=None, output=None, gemm1_clamp_limit=None,
        workspace_buffer=None""",
    "fused_moe:trtllm_fp8_per_tensor_scale_routed_moe": f"""topk_ids, {FP8_TENSOR},
        routing_replay_out=None, output=None, gemm1_clamp_limit=None, workspace_buffer=None""",
    "fused_moe:trtllm_fp8_block_scale_moe": f"""routing_logits, {FP8_BLOCK},
        tune_max_num_tokens=8192, fp8_quantization_type=1, num_fused_shared_experts=None,
        activation_type=3, norm_topk_prob=True, routing_replay_out=None, {ACTIVATION}, output=None,
        {VALID}, *, gemm1_bias=None, gemm2_bias=None, workspace_buffer=None""",
    "fused_moe:trtllm_fp8_block_scale_routed_moe": f"""topk_ids, {FP8_BLOCK},
        gemm1_lora_delta=None, output=None, tune_max_num_tokens=8192, fp8_quantization_type=1,
        activation_type=3, {ACTIVATION}, {VALID}, workspace_buffer=None""",
    "fused_moe:trtllm_fp4_block_scale_moe": f"""routing_logits, {FP4}, norm_topk_prob=True,
        routing_replay_out=None, num_fused_shared_experts=None, {VALID},
        hidden_states_scale_layout=None, workspace_buffer=None, nvfp4_4over6=<unset>, {LOCALIZED},
        fc2_input_out=None""",
    "fused_moe:trtllm_fp4_block_scale_routed_moe": f"""topk_ids, {FP4}, gemm1_lora_delta=None,
        {VALID}, num_fused_shared_experts=None, hidden_states_scale_layout=None,
        workspace_buffer=None, nvfp4_4over6=<unset>, routing_metadata=None, {LOCALIZED},
        fc2_input_out=None""",
    "fused_moe:trtllm_mxint4_block_scale_moe": f"""routing_logits, routing_bias, {MXINT4},
        output=None, tune_max_num_tokens=8192, norm_topk_prob=True, routing_replay_out=None,
        {VALID}, workspace_buffer=None""",
    "fused_moe:trtllm_mxint4_block_scale_routed_moe": f"""topk_ids, {MXINT4},
        gemm1_lora_delta=None, output=None, tune_max_num_tokens=8192, {VALID},
        workspace_buffer=None""",
    "fused_moe:cutlass_fused_moe": """input, token_selected_experts, token_final_scales,
        fc1_expert_weights, fc2_expert_weights, output_dtype, quant_scales, fc1_expert_biases=None,
        fc2_expert_biases=None, input_sf=None, swiglu_alpha=None, swiglu_beta=None,
        swiglu_limit=None, tp_size=1, tp_rank=0, ep_size=1, ep_rank=0, cluster_size=1,
        cluster_rank=0, output=None, enable_alltoall=False, use_deepseek_fp8_block_scale=False,
        use_w4_group_scaling=False, use_mxfp8_act_scaling=False, min_latency_mode=False,
        use_packed_weights=False, use_wfp4afp8_humming=False, tune_max_num_tokens=8192,
        enable_pdl=None, activation_type=3, swizzled_input_sf=True, use_fused_finalize=None,
        profile_ids=None, workspace_buffer=None, *, clamped_relu2_limit=None, situ_beta=None,
        situ_linear_beta=None, backend='cutlass', nvfp4_4over6=<unset>""",
    "fused_moe:b12x_fused_moe": f"""{B12X_TENSORS}, num_experts, top_k, *, {B12X_SCALES},
        num_local_experts=None, expert_map=None, output=None, output_dtype=torch.bfloat16,
        {B12X_OPTIONS}""",
    "fused_moe:B12xMoEWrapper": f"""num_experts, top_k, hidden_size, intermediate_size, *,
        use_cuda_graph=False, max_num_tokens=4096, num_local_experts=None, expert_map=None,
        output_dtype=torch.bfloat16, device='cuda', {B12X_OPTIONS}, shared_static_workspace=None,
        shared_dynamic_workspace=None, shared_output=None""",
    "fused_moe:B12xMoEWrapper.run": f"self, {B12X_TENSORS}, *, {B12X_SCALES}, out=None",
    "fused_moe:fused_topk_deepseek": """scores, bias, n_group, topk_group, topk,
        routed_scaling_factor, topk_values, topk_indices, launch_with_pdl=True,
        routing_replay_out=None, *, backend='default'""",
    "fused_moe:reorder_rows_for_gated_act_gemm": "x",
    "fused_moe:convert_to_block_layout": "input_tensor, blockK",
    "fused_moe:interleave_moe_scales_for_sm90_mixed_gemm": "scales, group_size=32",
    "fused_moe:interleave_moe_weights_for_sm90_mixed_gemm": "weight, quant_type='fp4'",
    "fused_moe.core:_maybe_get_cached_w3_w1_permute_indices": """_cache_permute_indices,
        dst_w3_w1_weight, epilogue_tile_m, num_elts_per_sf=None, is_gated_act_gemm=True""",
    "fused_moe.core:get_w2_permute_indices_with_cache": """_cache_permute_indices, dst_w2_weight,
        epilogue_tile_m, num_elts_per_sf=None, is_gated_act_gemm=None""",
    "fp4_quantization:fp4_quantize": """input, global_scale=None, sf_vec_size=16,
        sf_use_ue8m0=False, is_sf_swizzled_layout=True, is_sf_8x4_layout=False,
        is_global_scale_inversed=False, enable_pdl=None, backend='auto', nvfp4_4over6=<unset>, *,
        batch_invariant=False""",
    "fp4_quantization:nvfp4_quantize": """a, a_global_sf, sfLayout=0, do_shuffle=False,
        sf_vec_size=16, enable_pdl=None, backend='auto', per_token_activation=False,
        expanded_idx_to_permuted_idx=None, out_scale=None, nvfp4_4over6=<unset>, *,
        batch_invariant=False""",
    "fp4_quantization:mxfp4_quantize": """a, backend='auto', enable_pdl=None, sfLayout=0, *,
        batch_invariant=False""",
    "fp4_quantization:mxfp4_dequantize": "a_fp4, a_sf, sfLayout=0",
    "fp4_quantization:e2m1_and_ufp8sf_scale_to_float": """e2m1_tensor, ufp8_scale_tensor,
        global_scale_tensor=None, sf_vec_size=16, ufp8_type=1, is_sf_swizzled_layout=True,
        is_sf_8x4_layout=False""",
    "fp4_quantization:block_scale_interleave": "unswizzled_sf, *, out=None",
    "fp4_quantization:nvfp4_block_scale_interleave": "unswizzled_sf, *, out=None",
    "fp4_quantization:shuffle_matrix_a": "input_tensor, epilogue_tile_m",
    "fp4_quantization:shuffle_matrix_sf_a": "input_tensor, epilogue_tile_m, num_elts_per_sf=16",
    "fp8_quantization:mxfp8_quantize": """input, is_sf_swizzled_layout=True, alignment=32,
        enable_pdl=None, backend='auto', sf_swizzle_layout=None, *, batch_invariant=False""",
    "fp8_quantization:mxfp8_dequantize_host": """input, scale_tensor, is_sf_swizzled_layout=True,
        sf_swizzle_layout=None""",
    "cute_dsl.utils:convert_sf_to_mma_layout": f"sf, {MMA}",
    "cute_dsl.utils:convert_sf_from_mma_layout": f"sf_6d, {MMA}",
    "cute_dsl.utils:get_mma_sf_shape": MMA,
    "jit.core:gen_jit_spec": """name, sources, extra_cflags=None, extra_cuda_cflags=None,
        extra_ldflags=None, extra_include_paths=None, needs_device_linking=False, *, arch,
        use_fast_math=False""",
    "jit.core:build_jit_specs": "specs, verbose=False, skip_prebuilt=True, *, progress=None",
    "jit.core:clear_cache_dir": "",
}

ENUMS = {
    "ActivationType": """Gelu Relu Silu Swiglu Geglu SwigluBias Relu2 SwigluStep GegluTanh Identity
        Situ InvalidType ClampedRelu2 PowLU""",
    "RoutingMethodType": """Default Renormalize DeepSeekV3 Llama4 RenormalizeNaive TopK
        SigmoidRenorm MiniMax2 Sigmoid TopKSigmoid Unspecified LogitBiasSigmoidRenorm
        LogitBiasSigmoid""",
    "WeightLayout": "MajorK MajorMn BlockMajorK",
    "Fp8QuantizationType": "NoneFp8 DeepSeekFp8 MxFp8 PerTensorFp8 PerChannelFp8",
    "SfLayout": "layout_128x4 layout_8x4 layout_linear",
}


def find(path):
    module, _, attributes = path.partition(":")
    found = importlib.import_module(f"flashinfer_moe.{module}".rstrip("."))
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    return found


def starting(*prefixes):
    return [path for path in SIGNATURES if path.startswith(prefixes) and not path.endswith(".run")]


MOE_ENUMS = [f"tllm_enums:{name}" for name in ENUMS if name != "SfLayout"]
QUANTIZATION = starting("fp4_quantization", "fp8_quantization")
CORE = starting("fused_moe:trtllm", "fused_moe:cutlass", "fused_moe:reorder", "fused_moe:convert")
TOP_LEVEL = [
    *starting("fused_moe:trtllm_bf16", "fused_moe:trtllm_fp", "fused_moe:cutlass"),
    *starting("fused_moe:b12x", "fused_moe:B12x", "fused_moe:reorder"),
    *QUANTIZATION,
    "tllm_enums:ActivationType",
    "tllm_enums:RoutingMethodType",
    "tllm_enums:SfLayout",
    "tllm_enums:is_gated_activation",
]
JIT_OBJECTS = "JitSpec JitSpecRegistry JitSpecStatus MissingJITCacheError jit_spec_registry"
OTHER_IMPORT_PATHS = {
    "": TOP_LEVEL,
    "fused_moe": MOE_ENUMS,
    "fused_moe.core": CORE + MOE_ENUMS,
    "quantization": QUANTIZATION,
    "jit": starting("jit.core") + [f"jit.core:{name}" for name in JIT_OBJECTS.split()],
    "dsv3_ops": ["fused_moe:fused_topk_deepseek"],
}


def plain(parameter):
    default = parameter.default
    default = int(default) if isinstance(default, IntEnum) else default
    return parameter.replace(annotation=parameter.empty, default=default)


@pytest.mark.parametrize("path", SIGNATURES)
def test_signature(path):
    parameters = inspect.signature(find(path)).parameters.values()
    found = inspect.Signature([plain(parameter) for parameter in parameters])
    assert str(found) == f"({' '.join(SIGNATURES[path].split())})"


@pytest.mark.parametrize("module", OTHER_IMPORT_PATHS)
def test_other_import_paths_give_the_same_objects(module):
    for path in OTHER_IMPORT_PATHS[module]:
        assert find(f"{module}:{path.partition(':')[2]}") is find(path)


@pytest.mark.parametrize("name", ENUMS)
def test_enum_values(name):
    enum = find(f"tllm_enums:{name}")
    assert issubclass(enum, IntEnum)
    assert {item.value: item.name for item in enum} == dict(enumerate(ENUMS[name].split()))


def test_the_folders_of_jit_env_follow_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FLASHINFER_MOE_CACHE_DIR", str(tmp_path))
    folders = [find(f"jit.env:FLASHINFER_{name}_DIR") for name in ("CACHE", "WORKSPACE", "JIT")]
    assert folders == [tmp_path, tmp_path, tmp_path / "cubins"]
    with pytest.raises(AttributeError, match="FLASHINFER_GEN_SRC_DIR"):
        find("jit.env:FLASHINFER_GEN_SRC_DIR")


def test_gated_activations():
    is_gated = find("tllm_enums:is_gated_activation")
    for activation in find("tllm_enums:ActivationType"):
        expected = activation in (3, 4, 5, 7, 8, 10, 13)
        assert activation.is_gated == is_gated(activation) == is_gated(int(activation)) == expected
    with pytest.raises(ValueError, match=r"activation_type is 14.*Swiglu \(3\)"):
        is_gated(14)
