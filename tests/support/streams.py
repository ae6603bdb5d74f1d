"""Shows on which device and stream a call ran."""

from contextlib import contextmanager

import pytest
import torch

_NEEDS_TWO = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

each_card = pytest.mark.parametrize("card", ["cuda:0", pytest.param("cuda:1", marks=_NEEDS_TWO)])


@contextmanager
def delayed_side_stream(card):
    """A launch on any other stream runs too early. The current device is always the first."""
    torch.cuda.synchronize(card)
    with torch.cuda.stream(torch.cuda.Stream(card)):
        torch.cuda._sleep(10**8)
        with torch.cuda.device(0):
            yield
    torch.cuda.synchronize(card)
