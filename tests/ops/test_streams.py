"""CUDA graphs, streams, threads and devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import flashinfer_moe as fm
from tests.support.compare import assert_agrees, assert_same_bits
from tests.support.layers import random_experts, random_inputs
from tests.support.oracle import check_moe, expected_moe
from tests.support.streams import delayed_side_stream, each_card

pytestmark = pytest.mark.gpu

ROUTING = fm.Routing(top_k=4)
TOKENS = 37


@pytest.mark.parametrize("tokens", [1, TOKENS, 600])
@pytest.mark.parametrize("format", ["bf16", "fp8_tensor", "fp8_block", "nvfp4"])
def test_graph_replays_on_new_inputs_and_weights(format, tokens):
    experts = random_experts(format, device="cuda")
    x, logits = random_inputs(tokens, experts)
    fm.moe(x, logits, experts, ROUTING)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fm.moe(x, logits, experts, ROUTING)

    for _ in range(3):
        for captured, fresh in zip((x, logits), random_inputs(tokens, experts), strict=True):
            captured.copy_(fresh)
        experts.w2.data.copy_(random_experts(format, device="cuda").w2.data)
        for _ in range(30):
            graph.replay()
        assert_same_bits(result, check_moe(x, logits, experts, ROUTING))


def test_warmup_is_enough_for_a_capture():
    experts = random_experts(activation="silu", device="cuda")
    fm.warmup(experts, ROUTING, max_tokens=TOKENS)
    for tokens in (1, 9, TOKENS):
        x, logits = random_inputs(tokens, experts)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = fm.moe(x, logits, experts, ROUTING)
        graph.replay()
        assert_agrees(result, expected_moe(x, logits, experts, ROUTING))


@pytest.mark.parametrize("tokens", [1, 600])
def test_a_chain_of_layers_sees_each_result_complete(tokens):
    """Dependent launch lets a layer start while the one before it still uses the workspace."""
    experts = random_experts(activation="identity", device="cuda")
    x, logits = random_inputs(tokens, experts)
    size = fm.workspace_size(experts, ROUTING, tokens)
    workspace = torch.empty(size, dtype=torch.uint8, device="cuda")

    def chain(between_layers):
        y = x
        for _ in range(12):
            y = fm.moe(y, logits, experts, ROUTING, workspace=workspace)
            between_layers()
        return y

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    graph.replay()
    assert_same_bits(result, expected)


def test_a_call_does_not_wait_for_the_gpu():
    experts = random_experts(device="cuda")
    arguments = (*random_inputs(TOKENS, experts), experts, ROUTING)
    fm.moe(*arguments)
    torch.cuda._sleep(10**9)  # about half a second
    slept = torch.cuda.Event()
    slept.record()
    fm.moe(*arguments)
    assert not slept.query()


@each_card
def test_a_side_stream_of_the_tensors_device(card):
    experts = random_experts(device=card)
    x, logits = random_inputs(TOKENS, experts)
    expected, late_x = check_moe(x, logits, experts, ROUTING), torch.zeros_like(x)
    with delayed_side_stream(card):
        late_x.copy_(x)
        result = fm.moe(late_x, logits, experts, ROUTING)
    assert_same_bits(result, expected)


def test_threads():
    layers = [random_experts(format, device="cuda") for format in ("bf16", "bf16", "nvfp4") * 2]
    calls = [(*random_inputs(TOKENS, experts), experts, ROUTING) for experts in layers]
    torch.cuda.synchronize()

    def repeat(arguments):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [fm.moe(*arguments) for _ in range(50)]

    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(repeat, calls))
    torch.cuda.synchronize()
    for arguments, repeats in zip(calls, results, strict=True):
        expected = check_moe(*arguments)
        assert_same_bits(torch.stack(repeats), expected.expand(50, -1, -1))
