"""Every tile that a default or the autotuner can pick is right, and those of one kind agree."""

import pytest
import torch

import flashinfer_moe as fm
from flashinfer_moe.core import Call, Logits, Tokens
from flashinfer_moe.jit import build_jit_specs
from flashinfer_moe.runtime import cuda
from flashinfer_moe.runtime.cuda import tiles
from tests.support.compare import assert_agrees, assert_same_bits
from tests.support.layers import STATIC_SCALES, random_experts, random_inputs
from tests.support.oracle import check_moe, expected_moe
from tests.support.plans import native_plans, specs_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("role", ["up", "down"])
@pytest.mark.parametrize(
    ("format", "activation", "arch"),
    [
        ("bf16", "swiglu", None),
        ("fp8_tensor", "relu2", None),
        ("fp8_block", "swiglu", None),
        ("nvfp4", "relu2", None),
        ("mxfp4", "swiglu", None),
        ("int4", "swiglu", None),
        ("int4 fp8", "swiglu", None),
        ("bf16", "relu2", "8.6"),
        ("bf16", "swiglu", "10.0"),
        ("nvfp4", "swiglu", "8.0"),
        ("fp8_block", "swiglu", "8.9"),
    ],
)
def test_all_tactics_agree(format, activation, arch, role, run_as):
    if arch:
        run_as(arch)
    format, _, input_dtype = format.partition(" ")
    scales = STATIC_SCALES if format == "fp8_tensor" else None
    experts = random_experts(
        format, activation, device="cuda", hidden=608, intermediate=352, input_scales=scales
    ).with_input_dtype(input_dtype or None)
    # From an expert that nearly every token takes, down to one with a few and one with none.
    x, logits = random_inputs(701, experts)
    logits += torch.tensor([9, 3, 1.5, 0, -1.5, -3, -4.5, -99], device="cuda")
    routing = fm.Routing(2)
    expected = check_moe(x, logits, experts, routing, batch_invariant=True)
    bounds = expected_moe(x, logits, experts, routing)

    call = Call(Tokens(x), experts, Logits(logits, routing), x.dtype)
    shape = cuda.LayerShape.of_call(call)
    up, down = tiles.choose_tactics(shape, len(x), cuda.Batch(shape, len(x), invariant=True).allows)
    offered = [tiles.candidates(shape, 4**power)[role == "down"] for power in range(10)]
    by_tile = {tactic.tile: tactic for tactics in offered for tactic in tactics}
    pairs = [(tactic, down) if role == "up" else (up, tactic) for tactic in by_tile.values()]
    build_jit_specs(specs_of(shape, len(x), pair)[role] for pair in pairs)
    for pair in pairs:
        result = cuda.run(call, lambda *_, pair=pair: pair)
        if any(tactic.tile.tokens_on_m for tactic in pair):
            assert_agrees(result, bounds)
        else:
            assert_same_bits(result, expected)


@pytest.mark.parametrize(("shuffle", "activation"), [(16, "swiglu"), (32, "relu2")])
def test_tokens_on_m_undo_a_shuffle(shuffle, activation):
    sizes = {"hidden": 608, "intermediate": 352, "bias": torch.float32}
    layout = fm.Layout("up_gate", shuffle=shuffle)
    experts = random_experts("fp8_block", activation, device="cuda", layout=layout, **sizes)
    (x, logits), routing = random_inputs(701, experts), fm.Routing(2)
    call = Call(Tokens(x), experts, Logits(logits, routing), x.dtype)
    offers = tiles.candidates(cuda.LayerShape.of_call(call), 1 << 16)
    pair = tuple(next(own for own in offer if own.tile.tokens_on_m) for offer in offers)
    assert_agrees(cuda.run(call, lambda *_: pair), expected_moe(x, logits, experts, routing))


@pytest.mark.parametrize("format", ["mxint4", "int4", "nvfp4"])
@pytest.mark.parametrize("intermediate", [96, 256])
@pytest.mark.parametrize(("tokens", "kernel"), [(1, "short"), (8, "n8_w2b2r2"), (80, "n24_w2b2r2")])
def test_the_down_kernels_of_a_narrow_shard(format, intermediate, tokens, kernel):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these are Hopper's defaults")
    sizes = {"experts": 64, "hidden": 4384, "intermediate": intermediate, "bias": torch.float32}
    experts = random_experts(format, device="cuda", **sizes)
    with native_plans() as plans:
        check_moe(*random_inputs(tokens, experts), experts, fm.Routing(8))
    assert any(kernel in variant.spec.name for variant in plans[0].variants)
