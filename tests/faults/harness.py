"""What the searches for faults have in common."""

import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch

from flashinfer_moe.dispatch import execute
from flashinfer_moe.kernels.hardware import HOPPER
from flashinfer_moe.runtime import cuda
from flashinfer_moe.runtime.cuda import prepared
from flashinfer_moe.runtime.cuda.device import device_of
from flashinfer_moe.runtime.cuda.strategies import grouped, summing
from flashinfer_moe.runtime.cuda.tiles import problem

THOROUGH = os.environ.get("THOROUGH_TESTS") == "1"

_GUARD_BYTES = 1 << 16  # more than a tile's worth of short rows
_POISON = 0xFF  # NaN in every float format, and -1 as an id


def card_of(device):
    """The architecture that `device` has, before any stand-in. The CPU plans as Hopper would."""
    if device == "cpu":
        return HOPPER
    return device_of(torch.device("cuda", torch.cuda.current_device())).arch.rpartition("_on_")[2]


def run_with(call, tactics, multiprocessors=None):
    """With few multiprocessors, a small layer runs as a real one does.

    Each block gets many tiles, the GEMMs overlap, and the results are summed slab by slab.
    """
    if not call.tokens.data.is_cuda:
        return execute(call)
    with small_card(multiprocessors) if multiprocessors else nullcontext():
        return cuda.run(call, lambda *_: tactics)


@contextmanager
def small_card(multiprocessors):
    def plan(batch):
        return cuda.make_plan.__wrapped__(batch._replace(multiprocessors=multiprocessors))

    def slabs(batch):
        columns, width = range(batch.shape.hidden), 256 if batch.finalize else batch.shape.hidden
        return [columns[first : first + width] for first in columns[::width]]

    with (
        mock.patch.object(prepared, "make_plan", plan),
        mock.patch.object(problem, "_WAVE", 0.01),
        mock.patch.object(grouped, "slabs", slabs),
        mock.patch.object(summing, "_pays", return_value=True),
    ):
        yield


class Guards:
    """Tensors that lie in poison. A stray read spoils a result, and `check` finds a stray write."""

    def __init__(self, device):
        self.device = device
        self._held = []

    def empty(self, shape, dtype, gap=0, offset=0):
        """With `gap` bytes between its rows, and `offset` bytes past an aligned address."""
        *leading, columns = (shape,) if isinstance(shape, int) else shape
        wide = torch.Size((*leading, columns + gap // dtype.itemsize))
        start, size = _GUARD_BYTES + offset, wide.numel() * dtype.itemsize
        memory = torch.full(
            (start + size + _GUARD_BYTES,), _POISON, dtype=torch.uint8, device=self.device
        )
        rows = memory[start : start + size].view(*leading, wide[-1] * dtype.itemsize)
        row_bytes = columns * dtype.itemsize
        self._held += memory[:start], rows[..., row_bytes:], memory[start + size :]
        return memory[start : start + size].view(dtype).view(wide)[..., :columns]

    def copy(self, tensor, gap=0):
        if tensor is None:
            return None
        if tensor.ndim == 0:
            return tensor.to(self.device)
        return self.empty(tensor.shape, tensor.dtype, gap).copy_(tensor)

    @contextmanager
    def around_new_tensors(self):
        """Guards the results and the scratch memory that a call allocates itself."""

        def empty(*shape, dtype, device):
            return self.empty(shape, dtype)

        with mock.patch.object(
            prepared, "torch", SimpleNamespace(**vars(torch) | {"empty": empty})
        ):
            yield

    def check(self):
        guards = torch.cat([guard.flatten() for guard in self._held])
        assert (guards == _POISON).all(), f"{(guards != _POISON).sum()} guard bytes were written"
