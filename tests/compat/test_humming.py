"""MXFP4 weights for FP8 activations: their preprocessing, and `cutlass_fused_moe` on them."""

import itertools

import pytest
import torch

import flashinfer_moe as fm
from flashinfer_moe import preprocess_moe_weights_for_sm90_mixed_gemm_humming as preprocess
from flashinfer_moe.core.expert_set import FP8_INPUT_TOKENS
from flashinfer_moe.runtime.reference.agreement import token_errors
from tests.support.compare import assert_agrees
from tests.support.cutlass import cutlass_arguments
from tests.support.flashinfer import E2M1, Problem, on, tensor_work_of
from tests.support.oracle import expected_routed_moe


def unpacked(packed):
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2).long()


def values_of(weight, raw_scale):
    codes, offsets, residuals = preprocess(weight, raw_scale, interleave=False)
    steps = offsets.double().exp2().repeat_interleave(32, -1)
    return E2M1[unpacked(codes)] * steps * residuals[:, None, None]


def humming_arguments(problem, **options):
    (q1, o1, r1), (q2, o2, r2) = (
        preprocess(w.data, w.scales, **options) for w in (problem.w1, problem.w2)
    )
    scales = [o1.view(torch.int32), 64 * r1, torch.ones(()), o2.view(torch.int32), 64 * r2]
    own = {"fc1_expert_weights": q1, "fc2_expert_weights": q2, "quant_scales": scales}
    return cutlass_arguments(problem) | own | {"use_wfp4afp8_humming": True}


def test_offsets_and_residuals(device):
    raw = torch.tensor([[120, 121, 125, 120], [130, 100, 119, 126], [0, 0, 1, 0]]).byte()[:, None]
    weight = torch.zeros(3, 1, 64, dtype=torch.uint8, device=device)
    _, offsets, residuals = preprocess(weight, raw.to(device), interleave=False)
    assert offsets[:, 0].tolist() == [[1, 2, 6, 1], [12, 1, 1, 8], [1, 1, 2, 1]]
    assert residuals.tolist() == [2**-8, 2**-9, 2**-128]
    assert (offsets.dtype, residuals.dtype) == (torch.uint8, torch.float32)


def test_blocks_below_the_range_are_rounded_with_ties_away_from_zero(device):
    shifts = [0, 1, 2, 3, 4, 5, 130]
    block = torch.arange(16).repeat(2)
    weight = (block[::2] + 16 * block[1::2]).byte().repeat(1, len(shifts), 1)
    raw = 200 - torch.tensor(shifts).byte()[None, :, None]
    codes, offsets, _ = preprocess(weight.to(device), raw.to(device), 0, interleave=False)
    assert (offsets == 1).all()
    for (row, shift), code in itertools.product(enumerate(shifts), range(16)):
        size = abs(E2M1[code].item()) / 2**shift
        nearest = min(range(8), key=lambda i: (abs(E2M1[i].item() - size), -i))
        assert unpacked(codes)[0, row, code] == nearest + 8 * (code > 8), (shift, code)


def test_the_layer(device):
    problem = Problem("mxfp4", parameters={"limit": 1.2}, biased=True, local=4, first=4)
    for w in (problem.w1, problem.w2):
        assert torch.equal(values_of(w.data, w.scales), w.values)
        w.scales[1::2, ::3] -= 13  # beyond the range
        w.values = values_of(w.data, w.scales)
    [result] = fm.cutlass_fused_moe(**on(device, humming_arguments(problem)))
    problem.check(result)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_large_batch_gets_fp8_inputs(device, compiled):
    problem = Problem("mxfp4", tokens=4 * FP8_INPUT_TOKENS)
    arguments, function = on(device, humming_arguments(problem)), fm.cutlass_fused_moe
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    [result] = function(**arguments)

    w13 = fm.Weight(problem.w1.data, "mxfp4", None, problem.w1.scales, layout=fm.Layout("up_gate"))
    w2 = fm.Weight(problem.w2.data, "mxfp4", None, problem.w2.scales)
    experts = fm.Experts(w13, w2, input_dtype="fp8")
    assert_agrees(
        result.cpu(), expected_routed_moe(problem.data, problem.weights, problem.ids, experts)
    )
    assert token_errors(result.cpu(), problem.expected()).median() > 0.02  # more than BF16's


@pytest.mark.gpu
def test_other_cards_keep_bf16_inputs(run_as):
    run_as("8.0")
    problem = Problem("mxfp4", tokens=4 * FP8_INPUT_TOKENS)
    problem.check(fm.cutlass_fused_moe(**on("cuda", humming_arguments(problem)))[0])


def test_translation_only_takes_views(monkeypatch):
    arguments = humming_arguments(Problem("mxfp4"))
    assert tensor_work_of(lambda: fm.cutlass_fused_moe(**arguments), monkeypatch) == []


def test_weights_that_were_not_interleaved_are_refused():
    with pytest.raises(ValueError, match=r"^sf1 of quant_scales has shape.*interleave=True"):
        fm.cutlass_fused_moe(**humming_arguments(Problem("mxfp4"), interleave=False))


@pytest.mark.parametrize(
    ("shapes", "max_range", "message"),
    [
        (((2, 128, 64), (2, 128, 4)), 12, "max_range is 12"),
        (((2, 32, 64), (2, 32, 4)), 11, "weight has shape.*128 rows"),
        (((2, 128, 32), (2, 128, 2)), 11, "weight has shape.*64 columns"),
        (((2, 128, 64), (2, 128, 8)), 11, "raw_scale has shape"),
    ],
)
def test_bad_values(shapes, max_range, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        preprocess(*(torch.zeros(shape, dtype=torch.uint8) for shape in shapes), max_range)
