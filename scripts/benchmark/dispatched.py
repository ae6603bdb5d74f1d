"""Time one rank's experts as an all-to-all dispatcher feeds them. Needs a GPU.

    python -m scripts.benchmark.dispatched --skew 0.4

Tokens arrive in block FP8 with eight ids each, of which six are foreign. If vLLM is installed,
its DeepGEMM experts run on the same inputs.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from flashinfer_moe import ops
from flashinfer_moe.benchmarking import Workload, token_errors
from flashinfer_moe.core import Call, Choices, Format, Tokens, codecs
from flashinfer_moe.dispatch import execute
from flashinfer_moe.tuning.timing import time_in_turns
from scripts.benchmark.__main__ import checkpoint_workload, describe_case
from scripts.benchmark.standings import OURS

CASES = "deepseek-v3-ep8:fp8_block,qwen3-235b-ep8:fp8_block"
_SLOTS, _RANKS = 8, 8
_CALLS, _ROUNDS, _CHECKED_TOKENS = 2, 7, 128


def dispatch(workload: Workload, x: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
    """The tokens, their scales, and the weights and ids of their slots."""
    data, scales = codecs.quantize_fp8(x.float())
    weights, ids = ops.route(logits, workload.routing)
    foreign, order = (0, _SLOTS - ids.shape[1]), torch.rand(len(x), _SLOTS).argsort().to(x.device)
    weights, ids = F.pad(weights, foreign), F.pad(ids, foreign, value=workload.experts.num_experts)
    return data, scales, weights.gather(1, order), ids.gather(1, order)


def ours(workload: Workload, x: Tensor, scales: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    routed = _RANKS * workload.experts.num_experts
    choice = Choices(weights, ids, num_experts=routed, dispatched=True)
    tokens = Tokens(x, Format.FP8_BLOCK, scales)
    y: Tensor = execute(Call(tokens, workload.experts, choice, torch.bfloat16))
    return y


def check_and_time(
    forwards: dict[str, Callable[..., Tensor]],
    workload: Workload,
    calls: Sequence[Sequence[Any]],
    checked: Any,
    exact: Tensor,
) -> dict[str, float]:
    """Microseconds for a call. The first one's result, indexed by `checked`, must be `exact`."""
    replays = []
    for name, forward in forwards.items():
        error = token_errors(forward(*calls[0])[checked], exact).max()
        if not error <= workload.tolerance:
            raise SystemExit(f"{name} gave a wrong result: a token is off by {error:.2%}")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for arguments in calls:
                forward(*arguments)
        replays.append(graph.replay)
    times = time_in_turns(replays, workload.experts.device, _ROUNDS, warmup=2)
    return {name: us / len(calls) for name, us in zip(forwards, times, strict=True)}


def race(
    forwards: dict[str, Callable[..., Tensor]], workload: Workload, tokens: int, skew: float
) -> dict[str, float]:
    inputs = [workload.inputs(tokens, seed, skew) for seed in range(_CALLS)]
    arrived, checked = [dispatch(workload, *pair) for pair in inputs], slice(_CHECKED_TOKENS)
    exact = workload.exact(*(part[checked] for part in inputs[0]))
    return check_and_time(forwards, workload, arrived, checked, exact)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.benchmark.dispatched", description=__doc__)
    parser.add_argument("--cases", default=CASES, help="MODEL:fp8_block, ...")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 4096, 16384])
    parser.add_argument("--skew", type=float, nargs="+", default=[0.0])
    args = parser.parse_args()
    for case in args.cases.split(","):
        workload = checkpoint_workload(describe_case(case), "cuda")
        forwards: dict[str, Callable[..., Tensor]] = {OURS: functools.partial(ours, workload)}
        if find_spec("vllm"):
            from scripts.benchmark.peers import vllm_layer

            forwards["vllm_deepgemm"] = vllm_layer.build_dispatched(workload, "deep_gemm")
        for tokens, skew in ((tokens, skew) for tokens in args.tokens for skew in args.skew):
            times = race(forwards, workload, tokens, skew)
            row = "".join(f"  {name} {us:.1f}" for name, us in times.items())
            print(f"{case:28}{tokens:6}  skew {skew}{row}", flush=True)


if __name__ == "__main__":
    main()
