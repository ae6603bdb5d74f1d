"""What scripts/sanitize runs: `python -m tests.faults.sanitized FAMILY`.

The sizes are small and no tile divides them. Inputs and expected results are made on the CPU, so
that the sanitizer has little else to watch than our kernels.
"""

import itertools
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

import flashinfer_moe as fm
from flashinfer_moe import comm
from flashinfer_moe.core import Call, Choices, Format, Tokens, round_up
from flashinfer_moe.jit import JitSpec
from flashinfer_moe.kernels.comm import gen_allreduce_module
from flashinfer_moe.kernels.quantize import gen_quantize_module
from flashinfer_moe.runtime.cuda.device import RUN_AS_VARIABLE, device_of
from flashinfer_moe.runtime.cuda.launches.routing import choice_variant
from flashinfer_moe.runtime.cuda.plan import BlockShape
from flashinfer_moe.runtime.reference.agreement import expect
from tests.comm import cases as comm_cases
from tests.faults.harness import card_of, run_with, small_card
from tests.support.batches import expected_batches, present, random_batches
from tests.support.compare import assert_agrees, assert_same_bits
from tests.support.layers import random_choices, random_logits, random_tokens
from tests.support.plans import specs_of
from tests.support.recipes import MAIN_RECIPES, RECIPES, offered_tactics, usual_tactics

_MULTIPROCESSORS = 4  # so that blocks take several tiles, and their rings of stages wrap
_SLOTS, _CAPACITY = 2, 45


class Job(NamedTuple):
    """Nothing runs or compiles until it is asked to."""

    specs: list[JitSpec]
    run: Callable[[str], None]  # on a device


def layers(*names):
    def jobs(card):
        for name in names:
            recipe = RECIPES[name]
            # Only rows of whole cache lines are discarded by finalize.
            wanted = 328 if name in MAIN_RECIPES else 320, 136
            hidden, intermediate = (round_up(n, recipe.size_step) for n in wanted)
            sizes = {"experts": 3, "hidden": hidden, "intermediate": intermediate}
            experts = recipe.experts(bias=torch.float32, **sizes)
            shape = recipe.shape(experts, _SLOTS, card)
            for tactics in (
                _distinct_tactics(shape) if name in MAIN_RECIPES else [usual_tactics(shape)]
            ):
                tokens = max(tactic.tile.tokens for tactic in tactics) + 5
                specs = specs_of(shape, tokens, tactics).values()
                yield Job([*specs], partial(_run_layer, recipe, experts, tokens, tactics))

    return jobs


def _distinct_tactics(shape):
    """Pairs that hold a narrow and a wide tile of each arrangement of warps, teams and clusters."""
    ups, downs = (
        list({replace(t.tile, tokens=t.tile.tokens > 64): t for t in reversed(tactics)}.values())
        for tactics in offered_tactics(shape)
    )
    pairs = zip(itertools.cycle(ups), itertools.cycle(downs))
    return itertools.islice(pairs, max(len(ups), len(downs)))


def _run_layer(recipe, experts, tokens, tactics, device):
    x, (weights, ids) = random_tokens(tokens, experts), random_choices(tokens, _SLOTS, experts=3)
    ids[:, 0] = 2  # more than a tile's worth
    ids[::3, 1], ids[1] = 2**31 - 1, -1
    x[-1, ::2], x[-2] = torch.nan, torch.inf
    _check(recipe, experts, (x, weights, ids), tactics, device, finite=tokens - 2)


def _check(recipe, experts, inputs, tactics, device, finite=None):
    """Only the `finite` first tokens are compared."""
    os.environ[RUN_AS_VARIABLE] = recipe.run_as
    device_of.cache_clear()

    def call_on(device, count):
        x, *choice = (tensor[:count].to(device) for tensor in inputs)
        return Call(Tokens(x), experts.to(device), Choices(*choice), x.dtype, **recipe.options)

    result = run_with(call_on(device, None), tactics, _MULTIPROCESSORS)
    assert_agrees(result.cpu()[:finite], expect(call_on("cpu", finite)))


def summed(card):
    recipe = RECIPES["fp8_block"]
    experts = recipe.experts(experts=3, hidden=640, intermediate=144, bias=torch.float32)
    for tokens in (37, 300):
        with small_card(_MULTIPROCESSORS):
            shape = recipe.shape(experts, _SLOTS, card)
            specs = specs_of(shape, tokens, multiprocessors=_MULTIPROCESSORS).values()
        yield Job([*specs], partial(_run_layer, recipe, experts, tokens, None))


def single_tokens(*names):
    """On so small a card, the down GEMV is the light one. In 4 bits, 256 columns are short."""

    def jobs(card):
        for name, columns in itertools.product(names, (256, 512)):
            experts = RECIPES[name].experts(experts=3, hidden=1024, intermediate=columns)
            shape = RECIPES[name].shape(experts, _SLOTS, card)
            specs = specs_of(shape, 1, multiprocessors=_MULTIPROCESSORS).values()
            inputs = random_tokens(1, experts), *random_choices(1, _SLOTS, experts=3)
            yield Job([*specs], partial(_check, RECIPES[name], experts, inputs, None))

    return jobs


def blocks(*pairs):
    def jobs(card):
        for names in pairs:
            routed, shared = (RECIPES[name] for name in names)
            experts = routed.experts(experts=3, hidden=384, intermediate=160, bias=torch.float32)
            beside = shared.experts(experts=1, hidden=384, intermediate=1056)
            block = BlockShape(shared.shape(beside, 1, card))
            specs = specs_of(routed.shape(experts, _SLOTS, card), 3, block=block).values()
            yield Job([*specs], partial(_run_block, experts, beside))

    return jobs


def _run_block(experts, shared, device):
    os.environ[RUN_AS_VARIABLE] = ""
    device_of.cache_clear()
    x, router, gate = random_tokens(3, experts), torch.randn(3, 384), torch.randn(1, 384) / 16
    x[-1, ::2] = torch.nan

    def run_on(device):
        parts = (part.to(device) for part in (x, router, experts))
        beside = {"shared_expert": shared.to(device), "shared_gate": gate.to(device)}
        return fm.moe_block(*parts, fm.Routing(_SLOTS), **beside).cpu()[:-1].float()

    # The CPU does not round tokens to FP8. tests/ops/test_block.py has the close comparison.
    found, expected = run_on(device), run_on("cpu")
    assert (found - expected).norm() < 0.1 * expected.norm()


def serving(*names):
    def jobs(card):
        for name in names:
            recipe = RECIPES[name]
            hidden, intermediate = (round_up(n, recipe.size_step) for n in (328, 136))
            experts = recipe.experts(experts=3, hidden=hidden, intermediate=intermediate)
            batched = specs_of(
                recipe.shape(experts, 1, card), 3 * _CAPACITY, likely=3 * 16, batched=True
            )
            yield Job([*batched.values()], partial(_run_batched, experts, _CAPACITY, 16))
            hooked = specs_of(recipe.shape(experts, _SLOTS, card), _CAPACITY, hooks=True)
            yield Job([*hooked.values()], partial(_run_hooks, experts))

    return jobs


def full_batches(card):
    """Those of block FP8 have tiles of their own."""
    recipe, capacity = RECIPES["fp8_block"], 197
    experts = recipe.experts(experts=3, hidden=640, intermediate=144)
    for expected in (64, 128):
        with small_card(_MULTIPROCESSORS):
            shape = recipe.shape(experts, 1, card)
            specs = specs_of(shape, 3 * capacity, likely=3 * expected, batched=True).values()
        run = small_card(_MULTIPROCESSORS)(_run_batched)
        yield Job([*specs], partial(run, experts, capacity, expected))


def _run_batched(experts, capacity, expected, device):
    counts = torch.tensor([2**31 - 1, -1, 5], dtype=torch.int32)
    x, exists = random_batches(counts, capacity, experts), present(counts, capacity)
    given = x.to(device, copy=True)
    fm.batched_moe(given, counts.to(device), experts.to(device), expected_count=expected, out=given)
    assert_agrees(given.cpu()[exists], expected_batches(x, counts, experts))


def _run_hooks(experts, device):
    x, (weights, ids) = random_tokens(_CAPACITY, experts), random_choices(_CAPACITY, _SLOTS, 3)
    ids[::3, 1] = -1
    addend = torch.randn(*ids.shape, experts.w13.rows).to(x.dtype)
    activations = x.new_zeros(*ids.shape, experts.intermediate_size)
    hooks = {"up_addend": addend.to(device), "activations_out": activations.to(device)}
    result = fm.routed_moe(*(given.to(device) for given in (x, weights, ids, experts)), **hooks)
    call = Call(Tokens(x), experts, Choices(weights, ids), x.dtype, up_addend=addend)
    assert_agrees(result.cpu(), expect(call))


def routers(card):
    grouped = {"scoring": "sigmoid", "groups": 5, "top_groups": 2, "shared_experts": 1}
    rules = {7: {}, 160: grouped, 385: grouped, 1023: {"renormalize": False}, 2045: grouped}
    for experts, rule in rules.items():
        yield Job([choice_variant(experts, card).spec], partial(_run_router, experts, rule))


def _run_router(experts, rule, device):
    logits, routing = random_logits(19, experts), fm.Routing(5, **rule)
    logits[-3:] = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]])
    ids = fm.route(logits.to(device), routing)[1].cpu()
    assert torch.equal(ids[:-3], fm.route(logits[:-3], routing)[1])
    assert ((ids >= 0) & (ids <= experts)).all()


def quantizers(card):
    functions = {
        Format.NVFP4: lambda x, layout: fm.nvfp4_quantize(x, None, layout),
        Format.MXFP4: lambda x, layout: fm.mxfp4_quantize(x, sfLayout=layout),
        Format.MXFP8: lambda x, layout: fm.mxfp8_quantize(x, sf_swizzle_layout=layout),
    }
    for format, function in functions.items():
        yield Job(
            [gen_quantize_module(Format.BF16, format, card).spec], partial(_run_quantizer, function)
        )


def masked_quantizer(card):
    yield Job([gen_quantize_module(Format.BF16, Format.NVFP4, card).spec], _run_masked_quantizer)


def _run_masked_quantizer(device):
    given = torch.randn(3, 11, 160).bfloat16(), torch.tensor([99, 0, 5]).int(), torch.ones(3)
    _, scales = fm.scaled_fp4_grouped_quantize(*(tensor.to(device) for tensor in given))
    assert_same_bits(scales.cpu(), fm.scaled_fp4_grouped_quantize(*given)[1])


def _run_quantizer(function, device):
    x = torch.randn(11, 160).bfloat16()
    for layout in fm.SfLayout:
        for found, expected in zip(
            function(x.to(device), layout), function(x, layout), strict=True
        ):
            assert_same_bits(found.cpu(), expected)


def all_reduces(card):
    # The longer rows are split over a cluster.
    for pattern, size in itertools.product((0, 4, 6, 7, 9, 11, 14), ((3, 160), (2, 4128))):
        case = comm_cases.Case(pattern, *size)
        yield Job(
            [gen_allreduce_module(Format.BF16, False, card).spec], partial(_run_all_reduce, case)
        )


def _run_all_reduce(case, device):
    workspace, arguments = (
        comm_cases.workspace_for(case.tokens, case.hidden),
        case.arguments(device),
    )
    comm.allreduce_fusion(workspace=workspace, **arguments)
    case.check(arguments)
    workspace.destroy()


# Every layer also runs route and finalize, and most run sort.
FAMILIES = {
    "wgmma-direct": [layers("bf16", "bf16-trtllm")],
    "wgmma-fp8": [layers("fp8_block", "fp8_channel", "fp8_tensor-static-relu2")],  # and requantize
    "wgmma-decoded": [layers("mxfp4", "nvfp4-checkpoint", "mxfp4-cutlass", "mxfp8", "mxint4")],
    "int4": [layers("int4", "int4-rows-checkpoint", "int4-32-sm86")],
    "input-dtypes": [layers("int4-w4a8", "nvfp4-w4a8", "mxfp4-checkpoint-w4a8", "fp8_block-w8a16")],
    "mma": [layers("bf16-relu2-sm86", "fp8_block-sm80", "nvfp4-sm80", "nvfp4-checkpoint-sm86")],
    "mma-w4a4": [layers("nvfp4-w4a4", "mxfp4-relu2-w4a4")],
    "summing": [summed],
    "few-tokens": [
        blocks(("fp8_block", "fp8_block"), ("mxfp4", "bf16"), ("int4", "fp8_channel")),
        single_tokens("nvfp4", "fp8_block-trtllm"),
    ],
    "batched-lora": [serving("bf16", "fp8_block", "mxfp4"), full_batches],
    "route-quantize-comm": [routers, quantizers, masked_quantizer, all_reduces],
}


def jobs_of(family, device="cuda"):
    torch.manual_seed(0)
    card = card_of(device)
    return [job for source in FAMILIES[family] for job in source(card)]


if __name__ == "__main__":
    jobs = jobs_of(sys.argv[1])
    for number, job in enumerate(jobs, start=1):
        print(f"job {number} of {len(jobs)}:", *(spec.name for spec in job.specs), flush=True)
        job.run("cuda")
    print("all jobs gave the right results")
