"""Time DeepSeek-V3's experts on batches, as DeepEP's low-latency mode fills them. Needs a GPU.

    python -m scripts.benchmark.batched --experts 8 32

If vLLM is installed, its batched DeepGEMM experts run on the same inputs.
"""

import argparse
import functools
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import Tensor

from flashinfer_moe import Routing, batched_moe
from flashinfer_moe.benchmarking import Rates, Workload
from flashinfer_moe.core import codecs
from scripts.benchmark.__main__ import checkpoint_workload, describe_case
from scripts.benchmark.dispatched import check_and_time
from scripts.benchmark.standings import OURS

_CALLS = 4


def ours(workload: Workload, x: Tensor, scales: Tensor, counts: Tensor, expected: int) -> Tensor:
    return batched_moe(x, counts, workload.experts, block_scale=scales, expected_count=expected)


def race(
    forwards: dict[str, Callable[..., Tensor]],
    workload: Workload,
    counts: Tensor,
    mean: int,
    capacity: int,
) -> dict[str, float]:
    experts = workload.experts
    x = torch.randn(len(counts), capacity, experts.hidden_size, device=experts.device).bfloat16()
    data, scales = codecs.quantize_fp8(x.float())
    arguments = data, scales.mT.contiguous().mT, counts, mean  # DeepEP's scales lie by block
    exact = workload.exact(x[:, 0], torch.eye(len(x), device=x.device))
    return check_and_time(forwards, workload, [arguments] * _CALLS, (slice(None), 0), exact)


def floor_us(workload: Workload, tokens: int, rates: Rates) -> float:
    """The weights, and the tokens in FP8 and their results in BF16."""
    experts = workload.experts
    weights = experts.w13.data.nbytes + experts.w2.data.nbytes
    return (weights + 3 * tokens * experts.hidden_size) / rates.bytes


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.benchmark.batched", description=__doc__)
    parser.add_argument("--experts", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--tokens", type=int, nargs="+", default=[8, 16, 32, 64, 128])
    parser.add_argument("--capacity", type=int, default=256)
    parser.add_argument("--uneven", action="store_true", help="counts vary as by chance")
    args = parser.parse_args()
    model, rates = describe_case("deepseek-v3-ep8:fp8_block"), Rates.measure()
    for local in args.experts:
        workload = checkpoint_workload(replace(model, experts=local, routing=Routing(1)), "cuda")
        forwards: dict[str, Callable[..., Tensor]] = {OURS: functools.partial(ours, workload)}
        if find_spec("vllm"):
            from scripts.benchmark.peers import vllm_layer

            forwards["vllm_deepgemm"] = vllm_layer.build_batched(workload, args.capacity)
        for mean in args.tokens:
            means = torch.full([local], float(mean))
            drawn = torch.poisson(means, torch.Generator().manual_seed(0)) if args.uneven else means
            counts = drawn.clamp(1, args.capacity).int().cuda()
            times = race(forwards, workload, counts, mean, args.capacity)
            floor = floor_us(workload, int(counts.sum()), rates)
            row = "".join(f"  {name} {us:.1f}" for name, us in times.items())
            print(f"{local:3} experts{mean:5} tokens each  floor {floor:.1f}{row}", flush=True)


if __name__ == "__main__":
    main()
