"""What a server does to FlashInfer's calls: padding rows, odd ids, dirty memory and graphs."""

from unittest import mock

import pytest
import torch
from torch.nn import functional as F

import flashinfer_moe as fm
from flashinfer_moe import ops
from flashinfer_moe.backends.reference.agreement import expect
from flashinfer_moe.dsv3_ops import fused_topk_deepseek
from tests.support.compare import assert_agrees, assert_close_per_token, assert_same_bits
from tests.support.cutlass import cutlass_arguments
from tests.support.flashinfer import Problem, b12x_tensors, on, trtllm_call
from tests.support.layers import in_layout, random_choices, random_experts, random_tokens
from tests.support.oracle import expected_routed_moe

# The family of calls, and the formats of the weights and of the tokens.
ROUTED = [
    ("trtllm-routed", "bf16", "bf16"),
    ("trtllm-routed", "fp8_block", "fp8_block"),
    ("trtllm-routed", "nvfp4", "nvfp4"),
    ("cutlass", "bf16", "bf16"),
    ("cutlass", "fp8_tensor", "fp8_tensor"),
    ("cutlass", "fp8_block", "bf16"),
    ("cutlass", "mxfp4", "mxfp8"),
    ("b12x", "nvfp4", "bf16"),
]
CALLS = [*ROUTED, ("trtllm", "fp8_tensor", "fp8_tensor"), ("trtllm", "mxfp4", "mxfp8")]
DEEPSEEK = {"routing_method_type": 2, "n_group": 4, "topk_group": 2}

each_call = pytest.mark.parametrize("kind", CALLS, ids="-".join)
each_routed_call = pytest.mark.parametrize("kind", ROUTED, ids="-".join)


def prepared(family, problem, device, **options):
    """A call that gives its [T, H] result, and its arguments."""
    torch.manual_seed(1)  # for the scales that are drawn on the way
    if family == "cutlass":
        function, arguments = fm.cutlass_fused_moe, cutlass_arguments(problem)
    elif family == "b12x":
        sizes = {"num_experts": problem.experts, "top_k": problem.top_k, "quant_mode": "w4a16"}
        function, arguments = fm.b12x_fused_moe, b12x_tensors(problem) | sizes
    else:
        function, arguments = trtllm_call(problem, routed=family == "trtllm-routed")
    arguments = on(device, arguments) | options

    def call():
        result = function(**arguments)
        return result[0] if isinstance(result, list) else result

    return call, arguments


def run(family, problem, device, **options):
    return prepared(family, problem, device, **options)[0]()


def check(family, problem, device, **options):
    """Plain maths judges the translation on the CPU, and the reference judges the kernels."""
    with mock.patch.object(ops, "execute", wraps=ops.execute) as execute:
        result = run(family, problem, device, **options)
    if device == "cpu":
        problem.check(result)
    else:
        assert_agrees(result, expect(*execute.call_args.args))
    return result


def fill_with_nans(*tensors):
    for tensor in tensors:
        if tensor is not None:
            tensor.view(torch.uint8).fill_(0xFF)


@each_call
def test_padding_rows_do_not_reach_the_others(kind, device):
    family, problem = kind[0], Problem(*kind[1:])
    clean, scales = run(family, problem, device), problem.data_scales
    fill_with_nans(problem.data[9:], None if scales is None else scales[9:])
    problem.logits[10], problem.logits[11:], problem.weights[11:] = torch.inf, torch.nan, torch.nan
    assert_same_bits(run(family, problem, device)[:9], clean[:9])


@each_routed_call
def test_odd_ids_and_a_dirty_output(kind, device):
    family, problem = kind[0], Problem(*kind[1:])
    problem.ids %= 7
    problem.ids[:4] = torch.tensor([[3, 3], [-1, 2], [8, -1], [32767, -32768]])
    fill_with_nans(
        *(t[7] for w in (problem.w1, problem.w2) for t in (w.data, w.scales) if t is not None)
    )
    output = torch.full((13, 256), torch.nan, dtype=torch.bfloat16, device=device)
    assert check(family, problem, device, output=output).data_ptr() == output.data_ptr()
    assert not output[2:4].any()


@each_routed_call
@pytest.mark.parametrize("tokens", [0, 13])
def test_no_tokens_and_all_on_one_expert(kind, tokens, device):
    problem = Problem(*kind[1:], tokens=tokens)
    problem.ids[:] = 5
    check(kind[0], problem, device)


@pytest.mark.parametrize("kind", CALLS[1::3], ids="-".join)
def test_a_token_alone_has_the_bits_that_it_has_in_a_batch(kind, device):
    family, problem = kind[0], Problem(*kind[1:], tokens=512)
    batch = run(family, problem, device)
    problem.tokens = 1
    for name in ("logits", "weights", "ids"):
        setattr(problem, name, getattr(problem, name)[:1])
    assert_same_bits(run(family, problem, device), batch[:1])


@pytest.mark.gpu
@each_call
def test_calls_and_replays_repeat_and_see_new_weights(kind):
    call, arguments = prepared(kind[0], Problem(*kind[1:]), "cuda")
    first, results = call(), []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = call()
    for _ in range(100):
        graph.replay()
        results += call(), replayed.clone()
    assert_same_bits(torch.stack(results), first.expand(200, -1, -1))

    [name] = arguments.keys() & {"gemm2_weights", "fc2_expert_weights", "w2_weight"}
    arguments[name].view(torch.uint8).zero_()
    graph.replay()
    assert first.any()
    assert not replayed.any()
    assert not call().any()


@pytest.mark.parametrize("kind", [k for k in CALLS if k[0] != "b12x"], ids="-".join)
def test_a_limit_clamps_real_values(kind, device):
    problem = Problem(*kind[1:], parameters={"limit": 0.5})
    check(kind[0], problem, device)
    clamped, problem.parameters = problem.expected(), {}
    assert (problem.expected() - clamped).norm() > 0.3 * clamped.norm()


def test_strided_logits(device):
    problem = Problem()
    wide = F.pad(problem.logits, (0, 3), value=99).to(device)
    problem.check(run("trtllm", problem, device, routing_logits=wide[:, :8]))


@pytest.mark.parametrize(
    ("logits", "bias"),
    [
        (torch.arange(8) / 4 - 50, None),
        (torch.arange(8) / 4, torch.full((8,), -2.0)),
        (1 + torch.arange(8) * 1e-5, torch.zeros(8)),
        (torch.zeros(8), 1 + torch.arange(8) * 1e-5),
    ],
    ids=["far below zero", "negative bias", "logits finer than bf16", "bias finer than bf16"],
)
def test_the_true_top_k_is_chosen(logits, bias, device):
    logits, bias = logits.repeat(13, 1).to(device), None if bias is None else bias.to(device)
    replay = torch.zeros(13, 2, dtype=torch.int16, device=device)
    routing = {"routing_logits": logits, "routing_bias": bias, "routing_replay_out": replay}
    run("trtllm", Problem(), device, **routing, **DEEPSEEK)
    ids = torch.zeros_like(replay, dtype=torch.int32)
    fused_topk_deepseek(logits, bias, 4, 2, 2, 1.0, torch.empty_like(ids, dtype=torch.float32), ids)
    assert replay.tolist() == ids.tolist() == [[7, 6]] * 13


def test_the_scaling_factor_counts_once_and_spares_the_shared_expert(device):
    problem = Problem("nvfp4", "nvfp4", experts=8, local=9)
    scores = problem.logits.gather(1, problem.ids.long()).sigmoid()
    options = {"local_num_experts": 8, "num_fused_shared_experts": 1, "routed_scaling_factor": 2.5}
    result = run("trtllm", problem, device, routing_method_type=2, **options)
    problem.ids = F.pad(problem.ids, (0, 1), value=8)
    problem.weights = F.pad(2.5 * scores / scores.sum(1, keepdim=True), (0, 1), value=1)
    assert_close_per_token(result, problem.expected(), 0.01)


@pytest.mark.parametrize(("format", "intermediate"), [("bf16", 232), ("fp8_block", 192)])
def test_ragged_sizes(format, intermediate, device):
    experts = random_experts(
        format, device=device, experts=2, hidden=2880, intermediate=intermediate
    )
    x, (weights, ids) = random_tokens(13, experts), random_choices(13, experts=2, device=device)
    stored, tiled = in_layout(experts, fm.Layout("up_gate")), format == "fp8_block"
    [result] = fm.cutlass_fused_moe(
        *(x, ids, weights, stored.w13.data, stored.w2.data, x.dtype),
        [stored.w13.block_scale, stored.w2.block_scale] if tiled else None,
        use_deepseek_fp8_block_scale=tiled,
    )
    assert_agrees(result, expected_routed_moe(x, weights, ids, experts))
