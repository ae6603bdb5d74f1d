"""Several ranks on one machine: as processes over gloo, or as streams of one process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing

from tests.comm.cases import workspace_for

TIMEOUT = 20  # seconds that a test's kernel may wait


def in_processes(count, folder, function, *arguments):
    """Calls `function(rank, *arguments)` in each process of a new group."""
    torch.multiprocessing.spawn(_in_group, (count, folder / "store", function, arguments), count)


def _in_group(rank, count, store, function, arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), count, rank)
    function(rank, *arguments)
    dist.barrier()
    dist.destroy_process_group()


class Meeting:
    """A rendezvous of threads."""

    def __init__(self, ranks):
        self._barrier = threading.Barrier(ranks, timeout=120)
        self._offers = [None] * ranks
        self._local = threading.local()

    def run(self, function):
        """The results of `function(rank)`, each from its own thread."""

        def as_rank(rank):
            self._local.rank = rank
            return function(rank)

        with ThreadPoolExecutor(len(self._offers)) as pool:
            return list(pool.map(as_rank, range(len(self._offers))))

    def allgather(self, data):
        self._offers[self._local.rank] = data
        self._barrier.wait()
        offers = list(self._offers)
        self._barrier.wait()
        return offers


def stream_ranks(ranks, tokens, hidden, dtype=torch.bfloat16):
    """A workspace and a stream for each rank."""
    meeting = Meeting(ranks)
    torch.cuda.init()
    workspaces = meeting.run(
        lambda rank: workspace_for(tokens, hidden, dtype, ranks, rank, comm_backend=meeting)
    )
    for workspace in workspaces:
        assert (workspace.path, workspace.reason) == ("peer_memory", None)
        workspace.timeout = TIMEOUT
    return [(workspace, torch.cuda.Stream()) for workspace in workspaces]
