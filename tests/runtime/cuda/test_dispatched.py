"""Many tokens as an all-to-all delivers them: in block FP8, and with mostly foreign ids."""

from dataclasses import replace

import pytest
import torch

from flashinfer_moe.core import Call, Choices, Tokens, codecs
from flashinfer_moe.kernels.gemm import Tile
from flashinfer_moe.runtime.cuda.tiles import Tactic
from tests.faults.harness import run_with
from tests.support.compare import assert_agrees, assert_same_bits
from tests.support.layers import random_choices, random_experts, random_tokens
from tests.support.oracle import expect

pytestmark = pytest.mark.gpu

TOKENS, ROUTED = 1003, 64


@pytest.mark.parametrize("slots", [1, 3, 8, 11, 32])
def test_sums_of_tokens_with_no_local_slot_with_some_and_with_all(slots):
    experts = random_experts("bf16", device="cuda", experts=8)
    weights, ids = random_choices(TOKENS, slots, ROUTED, "cuda")
    ids[8:16] %= 8
    ids[17::5], ids[-1] = ROUTED - 1, -1
    x = random_tokens(TOKENS, experts)
    call = Call(Tokens(x), experts, Choices(weights, ids, num_experts=ROUTED), x.dtype)
    result = run_with(replace(call, out=torch.full_like(x, torch.nan)), None)
    assert_agrees(result, expect(call))
    assert not result[17::5].any()


@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("tile", [Tile(96, 2, 2), Tile(128, 2, 2, tokens_on_m=True)], ids=str)
def test_presorted_tokens_keep_their_scales(tile, by_block):
    experts = random_experts("fp8_block", device="cuda", experts=8, hidden=33 * 128)
    blocks = random_tokens(TOKENS, experts).float().view(TOKENS, -1, 128)
    data, scales = codecs.quantize_fp8_rows(blocks * torch.rand_like(blocks[..., :1]))
    scales = scales.view(TOKENS, -1)
    tokens = Tokens(data.flatten(1), "fp8_block", scales.T.contiguous().T if by_block else scales)
    choice = Choices(*random_choices(TOKENS, 8, ROUTED, "cuda"), num_experts=ROUTED)
    call, down = Call(tokens, experts, choice, torch.bfloat16), Tactic(Tile(112, 2, 2))
    gathered = run_with(call, (Tactic(tile), down))
    assert_agrees(gathered, expect(call))
    assert_same_bits(run_with(call, (Tactic(replace(tile, presorted=True)), down)), gathered)
