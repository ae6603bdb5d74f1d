"""Tensors of more than 2^31 elements, in each kernel. The quantisers' tests have their own."""

import os
from dataclasses import replace

import filelock
import pytest
import torch

import flashinfer_moe as fm
from flashinfer_moe.core import Call, Choices, Tokens
from tests.faults.harness import card_of, run_with
from tests.support import families
from tests.support.compare import assert_agrees, assert_same_bits
from tests.support.flashinfer import Problem
from tests.support.layers import (
    random_choices,
    random_experts,
    random_inputs,
    random_logits,
    random_tokens,
)
from tests.support.oracle import check_moe, expect, expected_routed_moe
from tests.support.recipes import MAIN_RECIPES, offered_tactics, usual_tactics

pytestmark = pytest.mark.gpu

LARGE = 2**31
PERIOD = 61  # of repeated rows: an offset that wraps lands on another of them

each_family = pytest.mark.parametrize(
    "name", ["bf16", "fp8_block", "nvfp4-relu2", "bf16-relu2-sm86", "nvfp4-w4a4"]
)


@pytest.fixture(autouse=True)
def _few_at_a_time(tmp_path_factory):
    """Each test takes up to 14 GB of a GPU that all the test processes share."""
    lane = os.getpid() % max(torch.cuda.get_device_properties(0).total_memory >> 35, 1)
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / f"large-tensors-{lane}.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def recipe(name, run_as):
    run_as(MAIN_RECIPES[name].run_as)
    return MAIN_RECIPES[name]


def repeated(rows, width):
    """Enough copies that rows of `width` pass LARGE by some hundreds."""
    return rows.cuda().repeat(LARGE // (PERIOD * width) + 9, 1)


def first_period(rows):
    """All the others must equal it."""
    periods = rows.unflatten(0, (-1, PERIOD))
    assert torch.stack([(part == periods[0]).all() for part in periods.chunk(8)]).all()
    return periods[0].cpu()


@each_family
@pytest.mark.parametrize(("hidden", "intermediate"), [(8192, 64), (64, 8192)])
def test_tokens_and_intermediates(recipe, hidden, intermediate):
    experts = recipe.experts(experts=2, hidden=hidden, intermediate=intermediate)
    inputs = random_tokens(PERIOD, experts), *random_choices(PERIOD, 1, experts=2)

    def call_of(experts, x, weights, ids, **options):
        choice = Choices(weights, ids)
        return Call(Tokens(x), experts, choice, x.dtype, w4a4=recipe.w4a4, **options)

    expected, experts = expect(call_of(experts, *inputs)), experts.to("cuda")
    shape = recipe.shape(experts, 1, card_of("cuda"))
    # The usual tiles gather their tokens, and leave block FP8 to the requantize kernel.
    widest = [
        max(t, key=lambda t: (t.tile.presorted, t.tile.tokens)) for t in offered_tactics(shape)
    ]
    for tactics in (usual_tactics(shape), tuple(widest)):
        x, *choice = (repeated(rows, 8192) for rows in inputs)
        size = fm.workspace_size(experts, fm.Routing(1), len(x))
        workspace = x.new_full([size], 0xFF, dtype=torch.uint8)  # an unwritten row gives NaNs
        run_with(call_of(experts, x, *choice, out=x, workspace=workspace), tactics)
        assert_agrees(first_period(x), expected)
        del x, workspace


def test_results_of_many_slots():
    tokens, hidden = 40_000, 7168  # with eight slots each, 2.3e9 values
    experts = random_experts(device="cuda", hidden=hidden)
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda")
    weights, ids = random_choices(tokens, 8, device="cuda")
    size = fm.workspace_size(experts, fm.Routing(8), tokens)
    workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
    result = fm.routed_moe(x, weights, ids, experts, workspace=workspace)
    some = slice(96, None, 97)
    expected = expected_routed_moe(x[some], weights[some], ids[some], experts)
    assert_agrees(result[some], expected)


@each_family
def test_weights(recipe):
    """Only the last of 1,024 experts is written, or chosen."""
    last = recipe.experts(device="cuda", experts=1, hidden=2080, intermediate=1056)

    def stacked(weight):
        tensors = {name: getattr(weight, name) for name in ("data", "scale", "block_scale")}
        stacks = {n: t.new_empty((1024, *t.shape[1:])) for n, t in tensors.items() if t is not None}
        for name, stack in stacks.items():
            stack[-1] = tensors[name][0]
        return replace(weight, **stacks)

    experts = replace(last, w13=stacked(last.w13), w2=stacked(last.w2))
    x, (weights, ids) = random_tokens(3, last), random_choices(3, 1, experts=1, device="cuda")
    call = Call(Tokens(x), last, Choices(weights, ids), x.dtype, w4a4=recipe.w4a4)
    tactics = usual_tactics(recipe.shape(experts, 1, card_of("cuda")))
    result = run_with(replace(call, experts=experts, choice=Choices(weights, ids + 1023)), tactics)
    assert_agrees(result, expect(call))


@families.each_family
def test_tokens_of_flashinfers_calls(kind):
    call, arguments = families.prepared(kind[0], Problem(*kind[1:], tokens=PERIOD), "cuda")
    expected = call()
    for name, value in arguments.items():
        if torch.is_tensor(value) and len(value) == PERIOD:
            arguments[name] = repeated(value, expected.shape[1])
    assert_same_bits(first_period(call()), expected)


@pytest.mark.parametrize(
    "kind",
    [("trtllm-routed", "bf16"), ("trtllm-routed", "nvfp4"), ("cutlass", "mxfp4")],
    ids=["k_blocked", "shuffled", "hopper_interleaved"],
)
def test_weights_in_flashinfers_layouts(kind):
    sizes = {"hidden": 2176, "intermediate": 1024, "experts": 1, "local": 1, "top_k": 1}
    call, arguments = families.prepared(kind[0], Problem(kind[1], tokens=3, **sizes), "cuda")
    expected = call()

    def last_of_many(value):
        if isinstance(value, list):
            return [last_of_many(each) for each in value]
        if not torch.is_tensor(value) or len(value) != 1:
            return value
        stack = value.new_empty((1024, *value.shape[1:]))
        stack[-1] = value[0]
        return stack

    arguments.update({name: last_of_many(value) for name, value in arguments.items()})
    if kind[0] == "cutlass":
        arguments["token_selected_experts"] += 1023
    else:
        arguments["topk_ids"] += 1023 << 16
        arguments.update(num_experts=1024, local_num_experts=1024)
    assert_same_bits(call(), expected)


def test_logits():
    logits, routing = random_logits(PERIOD, 1024).bfloat16(), fm.Routing(2)
    weights, ids = map(first_period, fm.route(repeated(logits, 1024), routing))
    expected_weights, expected_ids = fm.route(logits, routing)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights)


@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_rows_that_lie_gigabytes_apart(format):
    experts, routing = random_experts(format, device="cuda"), fm.Routing(4)
    x, logits = random_inputs(3, experts)
    memory = x.new_empty((3, LARGE * 5 // 8))
    x_view, out, logits_view = memory[:, :256], memory[:, 256:512], memory[:, 512:520]
    fm.moe(x_view.copy_(x), logits_view.copy_(logits), experts, routing, out=out)
    assert_same_bits(out, check_moe(x, logits.bfloat16(), experts, routing))
