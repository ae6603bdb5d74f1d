"""What the plugin does without vLLM. `scripts/test-vllm` runs the tests that need it."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import flashinfer_moe as fm
from flashinfer_moe.core import GateOrder, Tokens, codecs
from flashinfer_moe.integrations import vllm as plugin
from flashinfer_moe.integrations.serving import calls
from flashinfer_moe.integrations.serving.scheme import Scheme
from flashinfer_moe.integrations.serving.setting import Setting, read_setting
from flashinfer_moe.integrations.serving.state import ConvertedState
from tests.support.compare import assert_same_bits
from tests.support.layers import PLAIN, random_choices, random_experts, random_tokens
from tests.support.pretend import PretendGpu

ROOT = Path(fm.__file__).parents[1]


def test_no_framework_is_imported_unless_asked_for():
    code = """import sys, flashinfer_moe.integrations.vllm as plugin
plugin.register()
assert not {"transformers", "vllm", plugin.__name__ + ".hooks"} & set(sys.modules)"""
    environment = os.environ | {plugin.VARIABLE: ""}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)


@pytest.mark.parametrize(
    ("value", "setting"),
    [
        ("0", None),
        ("1", Setting()),
        ("force", Setting(force=True)),
        ("strict", Setting(strict=True)),
        ("strict, force", Setting(force=True, strict=True)),
    ],
)
def test_settings(monkeypatch, value, setting):
    monkeypatch.setenv(plugin.VARIABLE, value)
    assert read_setting(plugin.VARIABLE) == setting


@pytest.mark.parametrize("value", ["yes", "0,strict"])
def test_an_unknown_setting_is_refused(monkeypatch, value):
    monkeypatch.setenv(plugin.VARIABLE, value)
    with pytest.raises(ValueError, match=f"FLASHINFER_MOE_VLLM is '{value}'"):
        plugin.register()


@pytest.mark.parametrize("version", ["0.32.0+cpu", "0.36.0", "0.350.1"])
def test_another_release_gets_one_message(monkeypatch, version):
    monkeypatch.setenv(plugin.VARIABLE, "1")
    monkeypatch.setitem(sys.modules, "vllm.version", SimpleNamespace(__version__=version))
    with pytest.raises(ValueError, match=r"written for vLLM 0\.35, and this is") as raised:
        plugin.register()
    assert f"{version}; install vllm==0.35.*" in str(raised.value)


# No engine has this one. Its data changes dtype and shape, as that of integer formats does.
WORDS = Scheme(
    fm.Format.NVFP4,
    {"data": "words", "block_scale": "blocks", "scale": "divisor"},
    {"data": lambda words: words.mT.contiguous().view(torch.uint8), "scale": torch.reciprocal},
)


def layer_of_words(experts):
    layer = nn.Module()
    for prefix, weight in (("w13", experts.w13), ("w2", experts.w2)):
        scale = weight.scale.view(experts.num_experts, -1) if prefix == "w13" else weight.scale
        stored = (weight.data.view(torch.int32).mT, weight.block_scale, 1 / scale)
        for suffix, tensor in zip(WORDS.names.values(), stored, strict=True):
            parameter = nn.Parameter(tensor.contiguous().clone(), requires_grad=False)
            layer.register_parameter(f"{prefix}_{suffix}", parameter)
    return layer


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
def test_the_state_of_any_scheme_loads_into_a_new_layer(activation):
    options = {"hidden": 160, "intermediate": 96, "layout": PLAIN}
    experts, other = (random_experts("nvfp4", activation, **options) for _ in range(2))
    saved, new = layer_of_words(experts), layer_of_words(other)
    first, second = ConvertedState(saved, WORDS), ConvertedState(new, WORDS)
    for name, tensor in layer_of_words(experts).named_parameters():
        getattr(saved, name).copy_(tensor)
    assert not first.adopt(saved)
    for name, tensor in WORDS.converted(lambda name: getattr(saved, name).data):
        getattr(saved, name).data = tensor
    first.mark(saved)

    for name, tensor in new.state_dict().items():
        tensor.copy_(saved.state_dict()[name])
    assert second.adopt(new)
    read = WORDS.read(new, experts.activation, GateOrder.GATE_UP, None)
    for actual, expected in ((read.w13, experts.w13), (read.w2, experts.w2)):
        torch.testing.assert_close(actual.dequantize(), expected.dequantize(), rtol=1e-6, atol=0)


def run_on_fp8(x, weights, ids, experts, ranks=1):
    data, scales = (t.flatten(0, 1) for t in codecs.quantize_fp8_rows(x.float().view(-1, 2, 128)))
    tokens = Tokens(data.view(x.shape), "fp8_block", scales.view(-1, 2))
    size = fm.workspace_size(experts, fm.Routing(2), len(x))
    out, workspace = torch.empty_like(x), x.new_empty(size, dtype=torch.uint8)
    options = (ranks * experts.num_experts, out, workspace, False, ranks > 1)
    calls.run_experts(tokens.data, tokens.block_scale, weights, ids, experts, *options)
    return out


def test_tokens_that_arrive_in_fp8_give_what_our_own_quantising_does():
    experts = random_experts("fp8_block")
    call = random_tokens(9, experts), *random_choices(9)
    assert_same_bits(run_on_fp8(*call, experts), fm.routed_moe(*call, experts))


def test_adapters_and_batches_need_no_kernel_after_their_warm_ups(monkeypatch):
    experts, gpu = random_experts("nvfp4"), PretendGpu(monkeypatch)
    calls.warm_up(experts, 2, 8, 600, torch.bfloat16, fp8_blocks=False, hooks=True)
    calls.warm_up_batches(experts, torch.bfloat16, fp8_blocks=False)
    for tokens in (1, 17, 600):
        x = random_tokens(tokens, experts)
        addend = x.new_zeros(tokens, 2, experts.w13.rows)
        fm.routed_moe(x, *random_choices(tokens), experts, up_addend=addend)
        batches, counts = x.new_zeros(8, 600, x.shape[1]), torch.zeros(8, dtype=torch.int32)
        fm.batched_moe(batches, counts, experts, expected_count=tokens)
    assert len(gpu.builds) == 2


@pytest.mark.parametrize("ranks", [1, 32])
def test_tokens_in_fp8_need_no_kernel_after_the_warm_up_and_run_in_one_piece(monkeypatch, ranks):
    experts, gpu = random_experts("fp8_block"), PretendGpu(monkeypatch)
    calls.warm_up(experts, 2, 8 * ranks, 2000, torch.bfloat16, True, dispatched=ranks > 1)
    for tokens in (1, 17, 300, 2000):
        gpu.launches.clear()
        run_on_fp8(random_tokens(tokens, experts), *random_choices(tokens), experts, ranks)
        assert sum("up" in name.split("_")[:2] for name, _ in gpu.launches) == 1
    assert len(gpu.builds) == 1


def test_tokens_that_an_all_to_all_picked_get_the_tiles_for_their_load(monkeypatch):
    """On one of 32 ranks, 1,000 that arrive are about 16,250 in all."""
    experts, gpu = random_experts("fp8_block"), PretendGpu(monkeypatch)

    def gemms_of(run, tokens, **options):
        gpu.launches.clear()
        run(random_tokens(tokens, experts), *random_choices(tokens), experts, **options)
        return [name for name, _ in gpu.launches if name.startswith(("up", "down"))]

    picked = gemms_of(run_on_fp8, 1000, ranks=32)
    assert picked == gemms_of(fm.routed_moe, 16250, num_experts=256)
    assert picked != gemms_of(fm.routed_moe, 1000, num_experts=256)
