"""Mixed calls from several threads and streams keep their bits, and take no more memory."""

import gc
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

import flashinfer_moe as fm
from tests.faults.harness import THOROUGH
from tests.support.cutlass import cutlass_arguments
from tests.support.flashinfer import Problem, b12x_tensors, on, trtllm_call
from tests.support.layers import random_choices, random_experts, random_inputs

pytestmark = pytest.mark.gpu

CALLS = 100_000 if THOROUGH else 4_000
THREADS = 4
CALLS_BETWEEN_REPLAYS = 10
ROUTING = fm.Routing(top_k=4)


def mixed_calls():
    calls = []
    formats = {"bf16": None, "fp8_tensor": None, "fp8_block": None, "int4": "fp8", "nvfp4": None}
    for format, input_dtype in formats.items():
        experts = random_experts(format, device="cuda", input_dtype=input_dtype)
        for tokens in (1, 37, 600):
            x, logits = random_inputs(tokens, experts)
            calls.append(partial(fm.moe, x, logits, experts, ROUTING))
        routed = partial(fm.routed_moe, x, *random_choices(600, 4, device="cuda"), experts)
        calls.append(routed)
    addend, router = x.new_ones(600, 4, experts.w13.rows), x[:8].clone()
    counts = torch.full([8], 75, dtype=torch.int32, device="cuda")
    trtllm, arguments = trtllm_call(Problem("fp8_block", "fp8_block"))
    narrow = random_experts("fp8_block", device="cuda", experts=128, hidden=2048, intermediate=128)
    b12x = on("cuda", b12x_tensors(Problem("nvfp4")))
    return [
        *calls,
        partial(routed, up_addend=addend),
        partial(fm.batched_moe, x.view(8, 75, -1), counts, experts),
        partial(fm.moe_block, x[:1], router, experts, ROUTING),
        partial(fm.moe, *random_inputs(4096, narrow), narrow, ROUTING),  # its down GEMM sums
        partial(fm.route, logits, ROUTING),
        partial(fm.mxfp4_quantize, x),
        partial(trtllm, **on("cuda", arguments)),
        partial(fm.cutlass_fused_moe, **on("cuda", cutlass_arguments(Problem()))),
        partial(fm.b12x_fused_moe, num_experts=8, top_k=2, quant_mode="w4a16", **b12x),
    ]


def bits(result):
    return (result if isinstance(result, torch.Tensor) else result[0]).view(torch.int16)


class Server:
    """A stream and a graph. It gathers the bits that ever differed, and never waits for the GPU."""

    def __init__(self, calls, expected, number):
        self.stream, self.random = torch.cuda.Stream(), random.Random(number)
        self.checks = [(c, e, torch.zeros_like(e)) for c, e in zip(calls, expected, strict=True)]
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.run(self.checks[number::THREADS])

    def serve(self, count):
        with torch.cuda.stream(self.stream):
            for _ in range(count // CALLS_BETWEEN_REPLAYS):
                self.run(self.random.sample(self.checks, CALLS_BETWEEN_REPLAYS))
                self.graph.replay()

    @staticmethod
    def run(checks):
        for call, expected, flipped in checks:
            flipped |= bits(call()).bitwise_xor_(expected)


def memory():
    torch.cuda.synchronize()
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "GPU bytes in use": torch.cuda.memory_allocated(),
        "GPU bytes reserved": torch.cuda.memory_reserved(),
        "host bytes": pages * os.sysconf("SC_PAGE_SIZE"),
        "Python objects": sys.getallocatedblocks(),
    }


def test_soak():
    calls = mixed_calls()
    expected = [bits(call()) for call in calls]
    servers = [Server(calls, expected, number) for number in range(THREADS)]
    torch.cuda.synchronize()

    with ThreadPoolExecutor(THREADS) as pool:

        def memory_after(count):
            list(pool.map(lambda server: server.serve(count // THREADS), servers))
            return memory()

        warm, soaked = memory_after(2_000), memory_after(CALLS)
    growth = {name: soaked[name] - warm[name] for name in warm}
    print(f"growth over {CALLS} calls: {growth}")
    assert not any(flipped.any() for server in servers for *_, flipped in server.checks)
    assert growth["GPU bytes in use"] <= 0
    assert growth["GPU bytes reserved"] <= 0
    # The interpreter and malloc drift a little.
    assert growth["Python objects"] < 1_000
    assert growth["host bytes"] < 16 << 20
