"""Small checkpoints whose experts decide the logits, in each format that the plugin runs."""

import json
from dataclasses import replace

import torch
import transformers
from safetensors.torch import save_file

import flashinfer_moe as fm
from flashinfer_moe.checkpoints import int4
from flashinfer_moe.core import layouts
from scripts.benchmark.end_to_end import dense_modules
from tests.support.layers import STATIC_SCALES, random_experts

VOCABULARY, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 256, 512, 256, 16, 4
RANK = 16

_DENSE = dense_modules(layers=1)
_SCALE_DTYPES = {"nvfp4": torch.float8_e4m3fn}


def _compressed(format, weights, activations):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"experts": group},
        "ignore": _DENSE,
    }


_FP8 = {"type": "float", "num_bits": 8}
_FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_DYNAMIC = {"dynamic": True}
_FP8_GROUPS = _FP8 | _DYNAMIC | {"strategy": "group", "group_size": 128}
_DEEPSEEK = {"quant_method": "fp8", "modules_to_not_convert": _DENSE}
_MODELOPT = {"quant_method": "modelopt", "ignore": _DENSE}
_SCALED = {"data": "weight", "block_scale": "weight_scale"}
_PACKED = _SCALED | {"data": "weight_packed"}
_STATIC = {"data": "weight", "scale": "weight_scale", "input_scale": "input_scale"}
_AWQ = {"quant_method": "awq", "bits": 4, "zero_point": True, "modules_to_not_convert": _DENSE}
_GPTQ = {"quant_method": "gptq", "bits": 4, "sym": True, "desc_act": False}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group"}

# Name: the packing, the group size and whether there are zero points.
INT4 = {
    "int4_awq": (int4.AWQ, 128, True),
    "int4_gptq": (int4.GPTQ, 64, False),
    "int4_compressed": (int4.COMPRESSED_TENSORS, 32, False),
    "int4_zeros_compressed": (int4.COMPRESSED_TENSORS, 128, True),
    "int4_rows_compressed": (int4.COMPRESSED_TENSORS, -1, False),
    "int4_w4a8_compressed": (int4.COMPRESSED_TENSORS, 128, False),
}


def _int4_config(name):
    packing, size, zeros = INT4[name]
    if packing is int4.COMPRESSED_TENSORS:
        groups = {"group_size": size} if size > 0 else {"strategy": "channel"}
        tokens = _FP8 | _DYNAMIC | {"strategy": "token"} if "w4a8" in name else None
        return _compressed("pack-quantized", _INT4 | groups | {"symmetric": not zeros}, tokens)
    return (_AWQ if packing is int4.AWQ else _GPTQ) | {"group_size": size}


# Name: our format, the `quantization_config`, and the name of each field of a Weight on disk.
CHECKPOINTS = {
    "bf16": ("bf16", None, {"data": "weight"}),
    "fp8_block": (
        "fp8_block",
        _DEEPSEEK | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        {"data": "weight", "block_scale": "weight_scale_inv"},
    ),
    "fp8_block_compressed": (
        "fp8_block",
        _compressed(
            "float-quantized",
            _FP8 | {"strategy": "block", "block_structure": [128, 128]},
            _FP8_GROUPS,
        ),
        _SCALED,
    ),
    "fp8_static": ("fp8_tensor", _DEEPSEEK | {"activation_scheme": "static"}, _STATIC),
    "fp8_dynamic": (
        "fp8_tensor",
        _DEEPSEEK | {"activation_scheme": "dynamic"},
        {"data": "weight", "scale": "weight_scale"},
    ),
    "fp8_static_compressed": (
        "fp8_tensor",
        _compressed("float-quantized", *[_FP8 | {"strategy": "tensor"}] * 2),
        _STATIC,
    ),
    "fp8_modelopt": ("fp8_tensor", _MODELOPT | {"quant_algo": "FP8"}, _STATIC),
    "fp8_compressed": (
        "fp8_channel",
        _compressed(
            "float-quantized",
            _FP8 | {"strategy": "channel"},
            _FP8 | _DYNAMIC | {"strategy": "token"},
        ),
        _SCALED,
    ),
    "mxfp8_modelopt": ("mxfp8", _MODELOPT | {"quant_algo": "MXFP8"}, _SCALED),
    "mxfp8_compressed": (
        "mxfp8",
        _compressed("mxfp8-quantized", _MX | _FP8, _MX | _FP8 | _DYNAMIC),
        _SCALED,
    ),
    "nvfp4_modelopt": (
        "nvfp4",
        _MODELOPT | {"quant_algo": "NVFP4"},
        _SCALED | {"scale": "weight_scale_2", "input_scale": "input_scale"},
    ),
    "nvfp4_compressed": (
        "nvfp4",
        _compressed("nvfp4-pack-quantized", _FP4, _FP4 | {"dynamic": "local"}),
        _PACKED | {"scale": "weight_global_scale", "input_scale": "input_global_scale"},
    ),
    "mxfp4_compressed": (
        "mxfp4",
        _compressed("mxfp4-pack-quantized", _MX | {"num_bits": 4}, None),
        _PACKED,
    ),
    "mxfp4_w4a8_compressed": (
        "mxfp4",
        _compressed("mxfp4-pack-quantized", _MX | {"num_bits": 4}, _FP8_GROUPS),
        _PACKED,
    ),
    "mxfp4_gpt_oss": (
        "mxfp4",
        {"quant_method": "mxfp4"},
        {"data": "blocks", "block_scale": "scales"},
    ),
    **{name: ("int4", _int4_config(name), {}) for name in INT4},
}


def checkpoint_experts(name, seed=0, hidden=HIDDEN, intermediate=INTERMEDIATE):
    """Every scale differs from expert to expert, and from gate to up."""
    format, _, fields = CHECKPOINTS[name]
    gpt_oss, (first, second) = name.endswith("gpt_oss"), STATIC_SCALES
    static = format == "fp8_tensor" and "input_scale" in fields
    torch.manual_seed(seed)
    return random_experts(
        format,
        fm.Activation("swiglu", 1.702, 1.0, 7.0) if gpt_oss else "swiglu",
        experts=EXPERTS,
        hidden=hidden,
        intermediate=intermediate,
        bias=torch.bfloat16 if gpt_oss else None,
        input_scales=(first, second * torch.linspace(1, 1.9, EXPERTS)) if static else None,
        layout=fm.Layout("gate_up_interleaved" if gpt_oss else "gate_up"),
        groups=(*INT4[name][1:], torch.bfloat16) if name in INT4 else None,
    )


def save_checkpoint(name, folder, seed=0, zero_experts=False, family="qwen3_moe"):
    """Returns the same model in transformers, in FP32. Only the experts depend on `seed`."""
    experts = checkpoint_experts(name, seed)
    if (scale := experts.w13.scale) is not None:  # vLLM's own kernels take one for gate and up
        experts = replace(experts, w13=replace(experts.w13, scale=scale[:, [0, 0]]))
    if zero_experts:
        (experts.w2.block_scale if name in INT4 else experts.w2.data).view(torch.uint8).zero_()
    return save_with_experts(name, folder, experts, family)


def save_with_experts(name, folder, experts, family="qwen3_moe"):
    _, quantization, fields = CHECKPOINTS[name]
    gpt_oss = name.endswith("gpt_oss")
    model = _model("gpt_oss" if gpt_oss else family, experts)
    tensors = {k: v.bfloat16() for k, v in model.state_dict().items() if ".experts." not in k}
    stored = (_fused_tensors if gpt_oss else _split_tensors)(experts, fields)
    if name in INT4:
        stored = _packed_tensors(experts, INT4[name][0])
    tensors |= {f"model.layers.0.mlp.experts.{key}": tensor for key, tensor in stored}
    _fill(model.model.layers[0].mlp.experts, experts)
    folder.mkdir(exist_ok=True)
    save_file({key: t.clone() for key, t in tensors.items()}, folder / "model.safetensors")
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__]}
    config |= {"dtype": "bfloat16"} | (
        {"quantization_config": quantization} if quantization else {}
    )
    (folder / "config.json").write_text(json.dumps(config))
    return model


def random_adapter(experts, seed):
    """LoRA's factors A and B of gate, down and up. Each term is about as large as the weights."""
    torch.manual_seed(seed)
    hidden, intermediate = experts.hidden_size, experts.intermediate_size
    adapter = {}
    for name, weight, rows, columns in (
        ("gate", experts.w13, intermediate, hidden),
        ("down", experts.w2, hidden, intermediate),
        ("up", experts.w13, intermediate, hidden),
    ):
        a = torch.randn(EXPERTS, RANK, columns) * weight.dequantize().std()
        adapter[name] = a.bfloat16(), (torch.randn(EXPERTS, rows, RANK) * RANK**-0.5).bfloat16()
    return adapter


def merged(experts, adapter):
    """In FP32."""
    gate, down, up = (b.float() @ a.float() for a, b in adapter.values())
    w13 = experts.w13.dequantize() + torch.cat((gate, up), dim=1)
    plain = experts.rearrange(fm.Layout(), fm.Layout())
    return fm.Experts(w13, experts.w2.dequantize() + down, experts.activation, plain.b13, plain.b2)


def save_adapter(adapter, folder):
    """As PEFT does."""
    prefix = "base_model.model.model.layers.0.mlp.experts"
    tensors = {
        f"{prefix}.{expert}.{name}_proj.lora_{letter}.weight": matrix.clone()
        for name, factors in adapter.items()
        for letter, factor in zip("AB", factors, strict=True)
        for expert, matrix in enumerate(factor)
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": [f"{n}_proj" for n in adapter]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def _model(family, experts):
    sizes = {"num_experts": EXPERTS, "norm_topk_prob": True}
    sizes |= {"moe_intermediate_size": experts.intermediate_size}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        hidden_size=experts.hidden_size,
        intermediate_size=experts.intermediate_size,
        num_hidden_layers=1,  # its rounding could tip the choices of a second one
        num_attention_heads=experts.hidden_size // 64 if family == "olmoe" else 4,  # its norms ask
        num_key_value_heads=2,
        head_dim=64,
        num_experts_per_tok=TOP_K,
        **{"num_local_experts": EXPERTS, "swiglu_limit": 7.0} if family == "gpt_oss" else sizes,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.bfloat16())
    return model.eval()


def _split_tensors(experts, fields):
    for weight, projections in ((experts.w13, ("gate", "up")), (experts.w2, ("down",))):
        for field, name in fields.items():
            tensor = getattr(weight, field)
            if field == "input_scale":
                tensor = _input_scales(tensor)[:, None].expand(-1, len(projections))
            if "global" in name:
                tensor = tensor.reciprocal()
            if field == "block_scale" and weight.format.group_size:
                tensor = tensor.view(_SCALE_DTYPES.get(weight.format, torch.uint8))
            for expert, whole in enumerate(tensor):
                parts = torch.atleast_1d(whole).chunk(len(projections))
                for projection, part in zip(projections, parts, strict=True):
                    yield (
                        f"{expert}.{projection}_proj.{name}",
                        part.squeeze(0) if part.ndim == 1 else part,
                    )


def _packed_tensors(experts, packing):
    for weight, projections in ((experts.w13, ("gate", "up")), (experts.w2, ("down",))):
        for expert, whole in enumerate(zip(weight.data, weight.block_scale, strict=True)):
            parts = (tensor.chunk(len(projections)) for tensor in whole)
            for projection, data, scales in zip(projections, *parts, strict=True):
                if packing is int4.GPTQ:  # it stores zero points although they are all 8
                    scales = torch.stack((scales, torch.full_like(scales, 8)), dim=-1)
                tensors = packing.pack(data, scales)
                if packing is int4.COMPRESSED_TENSORS:
                    tensors[".weight_shape"] = torch.tensor([len(data), weight.columns])
                yield from ((f"{expert}.{projection}_proj{s}", t) for s, t in tensors.items())


def _input_scales(scale):
    """Where the experts share one, it is the last one's, and the widest."""
    if scale is not None and scale.numel() > 1:
        return scale
    return torch.linspace(0.3, 1, EXPERTS) * (0.01 if scale is None else scale)


def _fused_tensors(experts, fields):
    for name, weight, bias in (
        ("gate_up", experts.w13, experts.b13),
        ("down", experts.w2, experts.b2),
    ):
        yield f"{name}_proj_{fields['data']}", weight.data.unflatten(2, (-1, 16))
        yield f"{name}_proj_{fields['block_scale']}", weight.block_scale.view(torch.uint8)
        yield f"{name}_proj_bias", bias


def _fill(module, experts):
    for name, weight, bias in (
        ("gate_up", experts.w13, experts.b13),
        ("down", experts.w2, experts.b2),
    ):
        values = layouts.store_rows(weight.layout, weight.dequantize(), dim=1)
        getattr(module, f"{name}_proj").data = values.mT if module.is_transposed else values
        if bias is not None:
            getattr(module, f"{name}_proj_bias").data = bias.float()
