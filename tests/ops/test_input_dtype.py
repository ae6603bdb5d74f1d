"""FP8 inputs for 4-bit weights (W4A8), and 16-bit inputs for FP8 weights (W8A16)."""

import itertools
from dataclasses import replace

import pytest
import torch

import flashinfer_moe as fm
from flashinfer_moe.core import Call, Choices, Tokens, codecs
from flashinfer_moe.core.expert_set import FP8_INPUT_TOKENS
from flashinfer_moe.integrations.input_dtype import VARIABLE, chosen_input_dtype
from flashinfer_moe.integrations.serving.calls import takes_fp8_blocks
from flashinfer_moe.integrations.serving.scheme import Scheme
from flashinfer_moe.runtime.reference.agreement import token_errors
from tests.support import maths
from tests.support.batches import present, random_batches
from tests.support.compare import assert_agrees, assert_same_bits
from tests.support.layers import (
    PLAIN,
    STATIC_SCALES,
    in_layout,
    random_choices,
    random_experts,
    random_inputs,
    random_tokens,
    unpadded,
)
from tests.support.oracle import check_moe, expect, expected_routed_moe
from tests.support.pretend import PretendGpu

ROUTING = fm.Routing(top_k=4)
FOUR_BITS = ["nvfp4", "mxfp4", "mxint4", "int4"]
FP8 = ["fp8_tensor", "fp8_channel", "fp8_block"]
ODD_SIZES = {"hidden": 1120, "intermediate": 352}  # rows end inside a step
ENOUGH = 2 * FP8_INPUT_TOKENS  # of eight experts, each gets half


def check(experts, tokens=37, dtype=None):
    inputs = random_inputs(tokens, experts, dtype)
    return inputs, check_moe(*inputs, experts, ROUTING, batch_invariant=True)


@pytest.mark.parametrize("format", [*FOUR_BITS, *FP8])
def test_each_format(device, format):
    dtype = fm.Format(format).other_input_dtype
    check(random_experts(format, device=device, bias=torch.float32, input_dtype=dtype, **ODD_SIZES))


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_block"])
def test_fp8_weights_with_many_tokens(device, format):
    check(random_experts(format, device=device, input_dtype="bf16", **ODD_SIZES), 701)


@pytest.mark.parametrize(
    "groups",
    [*itertools.product([32, 64, 128, -1], [False, True], [torch.float16])],
    ids=str,
)
def test_int4_groups(device, groups):
    experts = random_experts("int4", device=device, groups=groups, input_dtype="fp8", **ODD_SIZES)
    inputs, result = check(experts)
    plain = in_layout(experts, PLAIN)
    assert_same_bits(fm.moe(*inputs, plain, ROUTING, batch_invariant=True), result)


@pytest.mark.parametrize("format", ["int4", "fp8_block"])
def test_the_batched_form(device, format):
    dtype, counts = fm.Format(format).other_input_dtype, [130, 0, 7]
    experts = random_experts(format, device=device, experts=3, input_dtype=dtype)
    x = random_batches(counts, 130, experts).to(device)
    on_device = torch.tensor(counts, dtype=torch.int32, device=device)
    result = fm.batched_moe(x, on_device, experts, expected_count=FP8_INPUT_TOKENS)
    rows, ids = x[present(on_device, 130)], torch.arange(3).repeat_interleave(torch.tensor(counts))
    choice = torch.ones(len(ids), 1, device=device), ids[:, None].int().to(device)
    expected = expected_routed_moe(rows, *choice, experts, invariant=True)
    assert_agrees(result[present(on_device, 130)], expected)


def test_quantised_tokens_cannot_have_16_bits():
    experts = random_experts("fp8_block", experts=1, input_dtype="bf16")
    data, scales = codecs.quantize_fp8(torch.randn(4, 256))
    with pytest.raises(ValueError, match=r"input_dtype.*already quantised"):
        fm.batched_moe(data[None], torch.tensor([4]).int(), experts, block_scale=scales[None])


def test_an_addend_for_the_up_gemm(device):
    experts = random_experts("nvfp4", device=device, input_dtype="fp8")
    x, (weights, ids) = random_tokens(37, experts), random_choices(37, 4, device=device)
    addend = torch.randn(37, 4, experts.w13.rows).to(x)
    options = {"up_addend": addend, "batch_invariant": True}
    expected = expect(Call(Tokens(x), experts, Choices(weights, ids), x.dtype, **options))
    assert_agrees(fm.routed_moe(x, weights, ids, experts, **options), expected)


def test_fp16_tokens(device):
    check(random_experts("nvfp4", device=device, input_dtype="fp8"), dtype=torch.float16)


@pytest.mark.parametrize("tokens", [37, 2000])
def test_nvfp4_in_an_odd_number_of_groups(device, tokens):
    padded = random_experts("nvfp4", device=device, hidden=288, intermediate=176, input_dtype="fp8")
    experts = unpadded(padded, 176)
    inputs, result = check(experts, tokens)
    for same in (padded, in_layout(experts, PLAIN)):
        assert_same_bits(fm.moe(*inputs, same, ROUTING, batch_invariant=True), result)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4"])
def test_every_entry_of_the_tables(device, format):
    """One-hot tokens copy a decoded w2 to the result. Its scales span more than a table holds."""
    size, format = 256, fm.Format(format)
    identity = fm.Experts(*[torch.eye(size, dtype=torch.bfloat16)[None]] * 2, "identity")
    experts = in_layout(identity.quantize(format), PLAIN)
    codes, scales = (torch.arange(size) % 16).repeat(size, 1), experts.w2.block_scale.clone()
    if format == "int4":
        scales[..., 0] = torch.randn(size, 2) * 2.0 ** torch.randint(-16, 0, (size, 2))
        scales[..., 1] = (torch.arange(size)[:, None] + torch.arange(2)) % 16
    else:
        scales.view(torch.uint8).random_(0 if format == "nvfp4" else 105, 127)
    w2 = fm.Weight(codecs.pack_nibbles(codes.byte())[None], format, block_scale=scales)
    experts = replace(experts, w2=w2, input_dtype="fp8").repack().to(device)
    x, ids = torch.eye(size, dtype=torch.bfloat16), torch.zeros(size, 1, dtype=torch.int32)
    result = fm.routed_moe(x.to(device), None, ids.to(device), experts).cpu().double()
    # Whatever a 1 has become on its way through w13, it is the same in every token.
    one = maths.bf16(maths.as_weights(in_layout(experts, PLAIN).w13, "fp8")[0, 0, 0])
    expected = torch.from_numpy(maths.as_weights(w2, "fp8")[0].T * one)
    torch.testing.assert_close(result, expected, rtol=2**-8, atol=0)


def test_scales_may_change_in_place(device):
    experts = random_experts("mxint4", device=device, input_dtype="fp8")
    inputs, result = check(experts)
    experts.w2.block_scale.mul_(2**20)
    assert_same_bits(fm.moe(*inputs, experts, ROUTING, batch_invariant=True), result * 2**20)


def test_only_large_batches_get_fp8_inputs_unless_they_are_invariant(device):
    usual = random_experts("nvfp4", device=device)
    experts, (x, logits) = usual.with_input_dtype("fp8"), random_inputs(ENOUGH, usual)
    assert_same_bits(
        fm.moe(x[1:], logits[1:], experts, ROUTING), fm.moe(x[1:], logits[1:], usual, ROUTING)
    )
    large = check_moe(x, logits, experts, ROUTING)
    assert 0.02 < token_errors(large, fm.moe(x, logits, usual, ROUTING)).median() < 0.08
    assert_same_bits(fm.moe(x[:3], logits[:3], experts, ROUTING, batch_invariant=True), large[:3])


@pytest.mark.parametrize(("dispatched", "expected"), [(False, None), (True, "fp8")])
def test_dispatched_tokens_stand_for_those_of_all_ranks(dispatched, expected):
    experts = random_experts("nvfp4", experts=2, input_dtype="fp8")
    # Of sixteen experts, the two here get every token that arrives, and not an eighth.
    x, ids = random_tokens(ENOUGH, experts), torch.arange(ENOUGH)[:, None] % 2
    choice = Choices(None, ids, num_experts=16, dispatched=dispatched)
    call = Call(Tokens(x), experts, choice, x.dtype)
    assert call.input_dtype == expected
    # A tuning bucket counts them already, and its trials are not dispatched.
    enough = 16 * FP8_INPUT_TOKENS
    assert [call.input_dtype_at(bucket) for bucket in (enough - 1, enough)] == [None, "fp8"]


@pytest.mark.parametrize("format", FP8)
def test_fp8_weights_lose_little_with_16_bit_inputs(format):
    experts = random_experts(format)
    inputs = random_inputs(37, experts)
    exact = fm.moe(inputs[0].float(), inputs[1], experts.quantize("fp32"), ROUTING)
    errors = [
        token_errors(fm.moe(*inputs, experts.with_input_dtype(dtype), ROUTING), exact).max()
        for dtype in ("bf16", "fp8")
    ]
    assert errors[0] < 0.01 < errors[1]


def test_a_traced_call_keeps_the_option(device):
    experts = random_experts("nvfp4", device=device, input_dtype="fp8")
    inputs = random_inputs(ENOUGH, experts)
    traced = torch.compile(fm.moe, backend="eager", fullgraph=True)
    assert_same_bits(traced(*inputs, experts, ROUTING), fm.moe(*inputs, experts, ROUTING))


def test_conversions_keep_the_option_but_for_quantising():
    experts = random_experts("int4", input_dtype="fp8")
    kept = experts.repack(), experts.to("cpu"), experts.shard(0, 2, "intermediate")
    assert [own.input_dtype for own in kept] == ["fp8"] * 3
    assert experts.quantize("nvfp4").input_dtype is None


def test_warmup_and_the_workspace_cover_batches_of_either_dtype(monkeypatch):
    gpu, experts = PretendGpu(monkeypatch), random_experts("int4", input_dtype="fp8")
    fm.warmup(experts, ROUTING, ENOUGH)
    workspace = torch.empty(fm.workspace_size(experts, ROUTING, ENOUGH), dtype=torch.uint8)
    builds = len(gpu.builds)
    for tokens, invariant in itertools.product((5, ENOUGH - 1, ENOUGH), (False, True)):
        gpu.launches.clear()
        inputs = random_inputs(tokens, experts)
        fm.moe(*inputs, experts, ROUTING, workspace=workspace, batch_invariant=invariant)
        [up] = (name for name, _ in gpu.launches if name.startswith("up_"))
        assert ("w4a8" in up) == (invariant or tokens == ENOUGH)
    assert len(gpu.builds) == builds


@pytest.mark.parametrize(
    ("format", "dtype"), [("bf16", "fp8"), ("bf16", "bf16"), ("mxfp8", "fp8"), ("int4", "int8")]
)
def test_what_is_no_choice_is_refused(format, dtype):
    with pytest.raises(ValueError, match="input_dtype"):
        random_experts(format, input_dtype=dtype)


def test_static_scales_go_only_when_asked_to():
    experts = random_experts("fp8_tensor").quantize("fp8_tensor", input_scales=STATIC_SCALES)
    with pytest.raises(ValueError, match=r"input_dtype.*input_scale"):
        replace(experts, input_dtype="bf16")
    assert experts.with_input_dtype("bf16").w13.input_scale is None


def test_other_cards_refuse_w4a8_at_any_batch_size(monkeypatch):
    PretendGpu(monkeypatch, "sm_89")
    experts = random_experts("nvfp4", input_dtype="fp8")
    with pytest.raises(ValueError, match=r"input_dtype is fp8.*Hopper"):
        fm.moe(*random_inputs(1, experts), experts, ROUTING)
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_experts": 8, "top_k": 4}
    asked = {**sizes, "format": "nvfp4", "input_dtype": "fp8"}
    assert "Hopper" in fm.why_unsupported(arch="8.9", **asked)
    assert fm.why_unsupported(arch="9.0a", **asked) is None
    assert "input_dtype" in fm.why_unsupported(arch="9.0a", **asked | {"format": "bf16"})


@pytest.mark.parametrize(
    ("setting", "format", "default", "expected"),
    [
        ("", "int4", None, None),
        ("", "int4", "fp8", "fp8"),
        ("bf16", "int4", "fp8", None),
        ("FP8", "nvfp4", None, "fp8"),
        ("fp8", "bf16", None, None),
        ("bf16", "fp8_block", None, "bf16"),
    ],
)
def test_the_plugins_variable(monkeypatch, setting, format, default, expected):
    monkeypatch.setenv(VARIABLE, setting)
    assert chosen_input_dtype(fm.Format(format), default) == expected


@pytest.mark.parametrize("setting", ["", "bf16"])
def test_the_engines_layers_and_dispatchers_follow_the_variable(monkeypatch, setting):
    monkeypatch.setenv(VARIABLE, setting)
    experts, layer = random_experts("fp8_block"), torch.nn.Module()
    for prefix, weight in (("w13", experts.w13), ("w2", experts.w2)):
        layer.register_buffer(f"{prefix}_weight", weight.data)
        layer.register_buffer(f"{prefix}_scales", weight.block_scale)
    scheme = Scheme(experts.format, {"data": "weight", "block_scale": "scales"})
    read = scheme.read(layer, experts.activation, fm.GateOrder.GATE_UP, None)
    assert read.input_dtype == (setting or None)
    assert takes_fp8_blocks(experts.format, experts.hidden_size) == (not setting)


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv(VARIABLE, "int8")
    with pytest.raises(ValueError, match=VARIABLE):
        chosen_input_dtype(fm.Format.BF16)
