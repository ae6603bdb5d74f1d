"""The exchange through peer memory, with the ranks as streams that really run side by side."""

import random
import time

import pytest
import torch

from flashinfer_moe import comm
from tests.comm.cases import OUTPUTS, Case, raw
from tests.comm.exchanges import Replayed, changing_cases
from tests.comm.ranks import in_processes, stream_ranks

pytestmark = pytest.mark.gpu


@pytest.fixture
def in_a_new_process(tmp_path, monkeypatch):
    """Streams that share a hardware queue wait for each other, and CUDA counts those only once."""
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    return lambda function, *arguments: in_processes(1, tmp_path, function, *arguments)


def run_rounds(ranks, rounds):
    """Each round has the arguments of each rank. A random rank lags, and nothing synchronises."""
    lags = random.Random(0)
    torch.cuda._sleep(1)  # loading its kernel later would wait for ours
    torch.cuda.synchronize()
    for arguments in rounds:
        for (workspace, stream), own in zip(ranks, arguments, strict=True):
            with torch.cuda.stream(stream):
                if lags.random() < 0.3:
                    torch.cuda._sleep(lags.randrange(2_000_000))
                comm.allreduce_fusion(workspace=workspace, **own)
    for workspace, _ in ranks:
        workspace.synchronize()


def check_cases(ranks, cases):
    rounds = [[case.arguments("cuda", rank) for rank in range(len(ranks))] for case in cases]
    run_rounds(ranks, rounds)
    for case, (first, *others) in zip(cases, rounds, strict=True):
        case.check(first)
        for name in set(first) & set(OUTPUTS):
            assert all((raw(other[name]) == raw(first[name])).all() for other in others), name


def check_every_bit_pattern(ranks):
    """Each rank in turn sends them all, and the others -0, which changes no sum."""
    patterns = (
        torch.arange(-(2**15), 2**15, device="cuda").short().view(torch.bfloat16).view(64, -1)
    )
    zeros = torch.full_like(patterns, -0.0)
    rounds = [
        [
            {"input": patterns if rank == sender else zeros, "output": torch.ones_like(zeros)}
            | {"pattern": 0, "use_oneshot": one_shot}
            for rank in range(len(ranks))
        ]
        for sender in range(len(ranks))
        for one_shot in (True, False)
    ]
    run_rounds(ranks, rounds)
    for found in (arguments["output"] for each in rounds for arguments in each):
        same_bits = found.view(torch.int16) == patterns.view(torch.int16)
        assert torch.where(patterns.isnan(), found.isnan(), same_bits).all()


def check_replays(ranks):
    # An odd count, so that each call meets both inboxes.
    calls = [(1, 7168, True), (150, 512, False), (20, 1024, True)]
    graphs = [Replayed(workspace, calls) for workspace, _ in ranks]
    torch.cuda.synchronize()
    for _ in range(1000):
        for replayed, (_, stream) in zip(graphs, ranks, strict=True):
            with torch.cuda.stream(stream):
                replayed.graph.replay()
    for replayed in graphs:
        replayed.check(1000)


def exchange(_, count):
    ranks = stream_ranks(count, 300, 2048)
    cases = list(changing_cases(count))
    check_cases(ranks, cases)
    check_every_bit_pattern(ranks)
    check_replays(ranks)
    check_cases(ranks, cases[:3])
    for dtype in (torch.float16, torch.float32):
        options = [{"use_oneshot": one_shot} for one_shot in (True, False)]
        cases = [Case(11, 50, 2048, dtype, count, options=each) for each in options]
        check_cases(stream_ranks(count, 50, 2048, dtype), cases)


@pytest.mark.parametrize("count", [2, 4, 8])
def test_changing_sizes_any_payload_and_1000_replays(in_a_new_process, count):
    in_a_new_process(exchange, count)


def check_missing_peer(one_shot):
    *present, (late, _) = ranks = stream_ranks(3, 100, 2048)
    case = Case(1, 100, 2048, ranks=3, options={"use_oneshot": one_shot})
    check_cases(ranks, [case])
    arguments = [case.arguments("cuda", rank) for rank in range(3)]
    torch.cuda.synchronize()

    began = time.monotonic()
    for _ in range(40):
        for workspace, stream in present:
            workspace.timeout = 1
            with torch.cuda.stream(stream):
                comm.allreduce_fusion(workspace=workspace, **arguments[workspace.rank])
    for workspace, _ in present:
        with pytest.raises(comm.MissingPeerError, match="rank 2 did not arrive"):
            workspace.synchronize()
        with pytest.raises(comm.MissingPeerError):
            comm.allreduce_fusion(workspace=workspace, **arguments[workspace.rank])
        assert arguments[workspace.rank]["norm_out"].isnan().all()
    assert 1 <= time.monotonic() - began < 10, "the queue of calls should cost one timeout"

    comm.allreduce_fusion(workspace=late, **arguments[2])
    with pytest.raises(comm.MissingPeerError, match="rank 0 had given up"):
        late.synchronize()
    for workspace, _ in ranks:
        workspace.destroy()
    check_cases(stream_ranks(3, 100, 2048), [case])


def missing_peer(_):
    for one_shot in (True, False):
        check_missing_peer(one_shot)


def test_a_missing_peer_is_an_error_that_spares_the_gpu(in_a_new_process):
    in_a_new_process(missing_peer)
