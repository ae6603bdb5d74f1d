"""Sequences of calls that would show a stale or overwritten inbox."""

import torch

from flashinfer_moe import comm
from tests.comm.cases import Case

# Pattern, tokens, hidden, use_oneshot: neighbours differ in grid, protocol and size.
_CHANGING = [
    (7, 1, 7168, None),
    (1, 300, 2048, False),
    (0, 3, 8, True),
    (5, 150, 1056, True),
    (11, 1, 4096, False),
    (7, 141, 2880, False),
    (6, 2, 2048, True),
    (0, 299, 2048, True),
    (9, 7, 4096, False),
    (14, 17, 20480, None),
    (4, 33, 264, False),
]


def changing_cases(ranks):
    for n, (pattern, tokens, hidden, one_shot) in enumerate(_CHANGING):
        options = {
            "use_oneshot": one_shot,
            "fp32_acc": n % 3 == 0,
            "launch_with_pdl": n % 4 != 0,
            "trigger_completion_at_end": n % 2 == 0,
        }
        yield Case(pattern, tokens, hidden, ranks=ranks, options=options)


class Replayed:
    """A graph that sums new values in each replay, and counts the wrong ones on the GPU."""

    def __init__(self, workspace, calls):
        self._workspace = workspace
        self._replays, self._wrong = torch.zeros(2, dtype=torch.int64, device="cuda")
        generator = torch.Generator().manual_seed(0)
        starts = [
            torch.randint(29, (workspace.world_size, tokens, hidden), generator=generator).cuda()
            for tokens, hidden, _ in calls
        ]
        self._starts = starts  # the graph holds only their addresses
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self._replays += 1
            # Small integers, whose sums BF16 holds exactly.
            terms = [((start + self._replays) % 29).bfloat16() for start in starts]
            sums = [
                comm.allreduce_fusion(
                    term[workspace.rank], workspace, 0, True, False, use_oneshot=one_shot
                )
                for term, (_, _, one_shot) in zip(terms, calls, strict=True)
            ]
            for term, found in zip(terms, sums, strict=True):
                self._wrong += (found != term.sum(0)).sum()

    def check(self, replays):
        self._workspace.synchronize()
        assert (self._replays.item(), self._wrong.item()) == (replays, 0)
