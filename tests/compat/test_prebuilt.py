"""A build made ahead of time holds every kernel that a call then asks for."""

import functools

import pytest
import torch

import flashinfer_moe as fm
from flashinfer_moe.catalogue import select_specs
from flashinfer_moe.core.codecs import E4M3
from flashinfer_moe.cute_dsl.blockscaled_gemm import grouped_gemm_nt_masked
from tests.compat import test_humming, test_lora_delta, test_masked_gemm, test_per_channel
from tests.support.cute_dsl import QUANT_MODES, cute_dsl_call
from tests.support.flashinfer import Problem
from tests.support.layers import random_experts
from tests.support.pretend import PretendGpu


@functools.cache
def built(format, **selection):
    return {spec.name for spec in select_specs(["9.0a"], format=format, **selection)}


@pytest.fixture
def gpu(monkeypatch):
    return PretendGpu(monkeypatch)


def check(gpu, format, **selection):
    assert gpu.launches
    assert gpu.loaded - built(format, **{"flashinfer_layouts": True} | selection) == set()


@pytest.mark.parametrize("mode", [("bf16", "bf16"), *QUANT_MODES], ids="-".join)
@pytest.mark.parametrize("tokens", [1, 300])
def test_the_cute_dsl_layers(gpu, mode, tokens):
    function, arguments = cute_dsl_call(Problem(*mode, tokens=tokens))
    function(**arguments)
    check(gpu, mode[0])


@pytest.mark.parametrize("tokens", [1, 1000])
def test_mxfp4_with_fp8_inputs(gpu, tokens):
    fm.cutlass_fused_moe(**test_humming.humming_arguments(Problem("mxfp4", tokens=tokens)))
    check(gpu, "mxfp4")


def test_per_channel_fp8(gpu):
    _, function, arguments = test_per_channel.call_of()
    function(**arguments)
    check(gpu, "fp8_channel")


@pytest.mark.parametrize("format", ["bf16", "mxfp4"])
def test_a_lora_delta(gpu, format):
    _, function, arguments = test_lora_delta.call_of("cpu", format)
    function(**arguments)
    check(gpu, format, lora=True)


@pytest.mark.parametrize(("format", "gated"), [("nvfp4", False), ("nvfp4", True), ("mxfp8", False)])
def test_the_masked_gemm(gpu, format, gated):
    grouped_gemm_nt_masked(**test_masked_gemm.call_of(format, gated)[0])
    check(gpu, format)


@pytest.mark.parametrize("for_model", [False, True])
def test_the_batched_form(gpu, for_model, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(
        '{"model_type": "mixtral", "num_experts_per_tok": 2, "hidden_size": 256,'
        '"intermediate_size": 128, "num_local_experts": 16}'
    )
    experts, counts = random_experts("fp8_block"), torch.zeros(8, dtype=torch.int32)
    x, scales = torch.zeros(8, 2000, 256, dtype=torch.bfloat16), torch.ones(8, 2000, 2)
    for count in (None, 1, 9, 100, 700, 2000):
        fm.batched_moe(x, counts, experts, expected_count=count)
        fm.batched_moe(x.to(E4M3), counts, experts, expected_count=count, block_scale=scales)
    model = {"model": str(config), "expert_parallel": 2} if for_model else {}
    check(gpu, "fp8_block", flashinfer_layouts=False, **model)
