"""Checkpoints that compressed-tensors quantised and packed, against its own decompression."""

import json

import pytest
import torch
from torch import nn

from flashinfer_moe import MoELayer
from flashinfer_moe.checkpoints import CheckpointError, describe_model
from tests.checkpoints.quantized_models import SIZES, load_and_compare, save_with_twin
from tests.checkpoints.tiny_models import (
    BLOCK,
    LAYER,
    edit_config,
    edit_tensors,
    load_tensors,
    save_tensors,
)

ct = pytest.importorskip("compressed_tensors.quantization")
ct_utils = pytest.importorskip("compressed_tensors.quantization.utils")
compressors = pytest.importorskip("compressed_tensors.compressors")

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
WHOLE_GROUPS = {"hidden_size": 256, "moe_intermediate_size": 128}
# It decompresses FP4 to BF16, and we round FP32 scales of INT4 to BF16.
BF16_ROUNDING = 2**-8
# Its preset: our format, and how closely the weights agree.
PRESETS = {
    "FP8": ("fp8_tensor", 1e-6),
    "FP8_DYNAMIC": ("fp8_channel", 1e-6),
    "FP8_BLOCK": ("fp8_block", 1e-6),
    "MXFP8": ("mxfp8", 1e-6),
    "NVFP4": ("nvfp4", BF16_ROUNDING),
    "NVFP4A16": ("nvfp4", BF16_ROUNDING),
    "MXFP4": ("mxfp4", 1e-6),
}


def as_modules(tensors):
    """A Linear for each matrix of the block. Their sizes differ, so that their scales do."""
    root = nn.Module()
    for name, weight in tensors.items():
        if name.startswith(BLOCK) and name.endswith(".weight"):
            *path, last = name.split(".")[:-1]
            parent = root
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, nn.Module())
                parent = getattr(parent, part)
            linear = nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
            linear.weight.copy_(weight * 4 ** torch.rand(()) / 8)
            parent.add_module(last, linear)
    return root


def calibrate(linear):
    """What a min-max observer does."""
    args, size = linear.quantization_scheme.weights, linear.weight.abs()
    if args.block_structure:
        amax = nn.functional.max_pool2d(size[None], 128, ceil_mode=True)[0]
    elif args.strategy == "tensor":
        amax = size.max()
    else:
        amax = size.unflatten(1, (-1, args.group_size or size.shape[1])).amax(2)
    if hasattr(linear, "weight_global_scale"):
        linear.weight_global_scale.copy_(ct_utils.generate_gparam(-size.max(), size.max()))
    global_scale = getattr(linear, "weight_global_scale", None)
    low = -amax if args.symmetric else -amax * 4 ** torch.randn(amax.shape).clamp(-1, 1)
    scale, zero_point = ct_utils.calculate_qparams(low, amax, args, global_scale)
    linear.weight_scale.copy_(scale)
    for name, parameter in linear.named_parameters():
        if name.startswith("input_"):
            parameter.fill_(0 if name.endswith("zero_point") else 0.25)
        elif name == "weight_zero_point":
            parameter.copy_(zero_point)


def compress(
    folder, groups, ignore=("re:.*mlp.gate$",), family="deepseek", sizes=SIZES, dtype=None
):
    @torch.no_grad()
    def convert(tensors):
        model = as_modules(tensors).to(dtype)
        config = ct.QuantizationConfig(config_groups=groups, ignore=list(ignore))
        ct.apply_quantization_config(model, config)
        for module in filter(ct_utils.is_module_quantized, model.modules()):
            calibrate(module)
        compressor = compressors.ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        compressor.update_config(folder)
        others = {name: t for name, t in tensors.items() if not name.endswith(".weight")}
        stored = others | {name: t.clone() for name, t in model.state_dict().items()}
        compressor.decompress_model(model)
        return stored, others | {n: t for n, t in model.state_dict().items() if n in tensors}

    quantized, twin = save_with_twin(family, folder, convert, sizes)
    edit_config(quantized, **json.loads((folder / "config.json").read_text()))
    return quantized, twin


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset(preset, tmp_path):
    format, tolerance = PRESETS[preset]
    folders = compress(tmp_path, {preset: ["Linear"]})
    layer = load_and_compare(*folders, tolerance)
    assert layer.experts.format == layer.shared_expert.format == format
    assert (layer.experts.w2.input_scale is not None) == (preset == "FP8")
    assert describe_model(str(folders[0])).format == format


def test_int4_in_groups_of_32(tmp_path):
    folders = compress(tmp_path, {"group_0": {"targets": ["Linear"], "weights": INT4}})
    assert load_and_compare(*folders, BF16_ROUNDING).experts.format == "mxint4"


@pytest.mark.parametrize(
    ("size", "symmetric", "dtype"),
    [
        (32, False, torch.bfloat16),
        (64, True, torch.float16),
        (64, False, torch.float16),
        (128, True, torch.bfloat16),
        (128, False, torch.bfloat16),
        (None, True, torch.bfloat16),
        (None, False, torch.float16),
    ],
)
def test_other_int4_has_the_very_same_weights(size, symmetric, dtype, tmp_path):
    weights = INT4 | {"group_size": size, "symmetric": symmetric}
    group = {"targets": ["Linear"], "weights": weights | ({} if size else {"strategy": "channel"})}
    folders = compress(tmp_path, {"group_0": group}, sizes=WHOLE_GROUPS, dtype=dtype)
    layer, twin = load_and_compare(*folders, BF16_ROUNDING), MoELayer.from_pretrained(folders[1])
    for ours, theirs in ((layer.experts, twin.experts), (layer.shared_expert, twin.shared_expert)):
        assert (ours.format, ours.w13.group_size) == ("int4", size or 256)
        assert torch.equal(ours.w13.dequantize(dtype).float(), theirs.w13.data)
        assert torch.equal(ours.w2.dequantize(dtype).float(), theirs.w2.data)


@pytest.mark.parametrize(
    ("size", "inputs", "input_dtype"),
    [(128, "float", "fp8"), (128, "int", None), (32, "float", None)],
)
def test_int4_with_fp8_activations_asks_for_w4a8(size, inputs, input_dtype, tmp_path, monkeypatch):
    tokens = {"num_bits": 8, "type": inputs, "strategy": "token", "dynamic": True}
    group = {"targets": ["Linear"], "weights": INT4 | {"group_size": size}}
    groups = {"group_0": group | {"input_activations": tokens, "format": "pack-quantized"}}
    folder, _ = compress(tmp_path, groups, sizes=WHOLE_GROUPS)
    assert describe_model(str(folder)).quantization.input_dtype == input_dtype
    assert MoELayer.from_pretrained(folder).experts.input_dtype == input_dtype
    monkeypatch.setattr("flashinfer_moe.checkpoints.stored.has_fp8_tables", lambda device: False)
    assert MoELayer.from_pretrained(folder).experts.input_dtype is None


def test_groups_and_exclusions_mix_formats(tmp_path):
    groups = {"FP8_BLOCK": ["Linear"], "NVFP4": [r"re:.*\.experts\..*"]}
    folders = compress(tmp_path, groups, ["re:.*gate$"], "qwen2")
    layer = load_and_compare(*folders, BF16_ROUNDING)
    assert (layer.experts.format, layer.shared_expert.format) == ("nvfp4", "fp8_block")


def test_an_ignored_shared_expert_and_a_quantised_router(tmp_path):
    layer = load_and_compare(*compress(tmp_path, {"MXFP4": ["Linear"]}, ["re:.*shared_experts"]))
    assert (layer.experts.format, layer.shared_expert.format) == ("mxfp4", "bf16")


@pytest.mark.parametrize("preset", ["FP8", "FP8_BLOCK", "NVFP4", "W4A16_ASYM"])
@pytest.mark.parametrize("fuse_gate_up", [True, False])
def test_experts_that_it_has_stacked(preset, fuse_gate_up, tmp_path):
    converters = pytest.importorskip("compressed_tensors.entrypoints.convert.converters")
    quantized, twin = compress(
        tmp_path,
        {preset: ["Linear"]},
        family="qwen3",
        sizes=SIZES if preset in PRESETS else WHOLE_GROUPS,
    )
    packer = converters.MoEExpertPacker.from_pretrained(quantized, fuse_gate_up=fuse_gate_up)
    tensors = packer.process(load_tensors(quantized))
    assert len(tensors) < 16
    save_tensors(quantized, tensors)
    load_and_compare(quantized, twin, PRESETS[preset][1] if preset in PRESETS else BF16_ROUNDING)


@pytest.mark.parametrize(
    ("weights", "changes", "message"),
    [
        ({}, {"weight_g_idx": torch.arange(192) % 6}, "weight_g_idx is in .* without it"),
        ({"symmetric": False}, {"weight_g_idx": torch.arange(192) % 6}, "weight_g_idx reorders"),
        ({"symmetric": False}, {"weight_zero_point": None}, "up_proj.weight_zero_point$"),
        ({"symmetric": False}, {"weight_shape": torch.tensor([160, 190])}, "weight_shape is"),
        ({"num_bits": 8}, {}, r"num_bits, .* got \('int', 8, 32\)"),
    ],
)
def test_what_would_change_the_maths_is_refused(weights, changes, message, tmp_path):
    folder, _ = compress(tmp_path, {"group_0": {"targets": ["Linear"], "weights": INT4 | weights}})
    edit_tensors(folder, {f"experts.2.up_proj.{name}": t for name, t in changes.items()})
    with pytest.raises(CheckpointError, match=message):
        MoELayer.from_pretrained(folder, LAYER)
