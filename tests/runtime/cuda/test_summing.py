"""The down GEMM that sums: when it is planned, and that it gives the bits of GEMM and finalize."""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import flashinfer_moe as fm
from flashinfer_moe.core import Call, Choices, Tokens
from flashinfer_moe.kernels.gemm import Tile
from flashinfer_moe.runtime.cuda import Batch, LayerShape, tiles, variants_for_all_sizes
from flashinfer_moe.runtime.cuda.strategies import grouped, strategy_for, summing
from tests.faults.harness import Guards, run_with, small_card
from tests.runtime.cuda.shapes import layer_shape
from tests.support.compare import assert_agrees, assert_same_bits
from tests.support.layers import random_choices, random_experts, random_tokens
from tests.support.oracle import expect
from tests.support.plans import names_of, native_plans

DEEPSEEK_SHARD = layer_shape("fp8_block", sizes=(7168, 256, 256, 8))


@pytest.mark.parametrize("tokens", [2048, 4096, 16384])
def test_it_takes_many_tokens_of_narrow_experts(tokens):
    assert strategy_for(Batch(DEEPSEEK_SHARD, tokens)) is summing


@pytest.mark.parametrize(
    ("layer", "batch"),
    [
        ({}, {"tokens": 64}),
        ({}, {"finalize": False}),
        ({}, {"invariant": True}),
        ({}, {"hooks": True}),
        ({"intermediate": 384}, {}),
        ({"hidden": 7168 + 64}, {}),
        ({"arch": "sm_89"}, {}),
        ({"routed_experts": 2048}, {"tokens": 16384}),  # its spans would have too few rows
    ],
)
def test_it_leaves_the_rest_to_the_grouped_gemm(layer, batch):
    shape = replace(DEEPSEEK_SHARD, **layer)
    assert strategy_for(Batch(shape, **{"tokens": 4096} | batch)) is grouped


def test_a_wheel_for_any_model_has_it():
    planned = summing.plan(Batch(DEEPSEEK_SHARD, 4096)).variants
    assert names_of(planned) <= names_of(variants_for_all_sizes(layer_shape("fp8_block")))


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 70000), st.integers(1, 1024), st.integers(1, 16), st.integers(1, 200))
def test_spans_cover_the_batch_and_their_tiles_fit(tokens, experts, slots, multiprocessors):
    shape = replace(DEEPSEEK_SHARD, experts=experts, slots=slots)
    batch = Batch(shape, tokens, multiprocessors=multiprocessors)
    assume(summing.can_run(batch))
    spans = summing.Spans.of(batch)
    assert (spans.number - 1) * spans.tokens < tokens <= spans.number * spans.tokens
    assert 8 * spans.number * spans.most_tiles <= summing.buffers(shape, tokens)["span_tiles"]


def check(tokens=701, slots=2, experts=5, multiprocessors=4, dtype=torch.bfloat16, **layer):
    weighs_input = layer.pop("scales_on_input", False)
    layer = {"hidden": 1152, "intermediate": 256} | layer
    held = random_experts("fp8_block", device="cuda", experts=experts, **layer)
    x = random_tokens(tokens, held, dtype)
    weights, ids = random_choices(tokens, slots, experts, "cuda")
    # At first a block's rows fit in shared memory, and later one expert has too many.
    ids[tokens // 2 :] = 1
    ids[::7, -1], ids[5], ids[-1, 0] = experts, -1, 0
    call = Call(Tokens(x), held, Choices(weights, ids), dtype, scales_on_input=weighs_input)
    guards = Guards("cuda")
    with guards.around_new_tensors(), native_plans() as plans:
        result = run_with(call, None, multiprocessors)
    guards.check()
    assert plans[0].launches[-1].variant.entry == "finish"
    assert_agrees(result, expect(call))

    with small_card(multiprocessors):
        up, _ = tiles.choose_tactics(LayerShape.of_call(call), tokens)
    separate = up, tiles.Tactic(Tile(128, 2, 2, tokens_on_m=True))
    assert_same_bits(result, run_with(call, separate))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"tokens": 17},
        {"intermediate": 128, "hidden": 128},
        {"intermediate": 144, "bias": torch.float32},
        {"slots": 9, "experts": 12, "scales_on_input": True},
        {"slots": 16, "experts": 100, "tokens": 300},
        {"dtype": torch.float16, "multiprocessors": 132},
        {"layout": fm.Layout("up_gate", shuffle=16, k_blocked=True), "bias": torch.bfloat16},
    ],
    ids=str,
)
def test_results(case):
    check(**case)


@pytest.mark.gpu
def test_blocks_that_cannot_all_run_at_once():
    check(tokens=2000, multiprocessors=300)


@pytest.mark.gpu
def test_summers_that_never_wait(monkeypatch):
    monkeypatch.setattr(summing, "_MOST_POLLS", 1)
    check(multiprocessors=64)
