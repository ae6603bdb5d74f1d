"""A plan is a list of launches and the scratch buffers between them. No GPU is involved."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from flashinfer_moe.core import Call, door, round_up
from flashinfer_moe.core.block import Block
from flashinfer_moe.jit import Grid, Late
from flashinfer_moe.kernels.gemm import Tile
from flashinfer_moe.kernels.params import Fields
from flashinfer_moe.kernels.source import Variant
from flashinfer_moe.runtime.cuda.shape import LayerShape
from flashinfer_moe.runtime.cuda.tiles import Tactics

BUFFER_ALIGNMENT = 256
SMALLEST_CARD, LARGEST_CARD = 1, 1 << 20  # multiprocessors, to plan for either extreme

Buffers = Mapping[str, int]
"""Bytes of scratch memory by name. They hold anything when a plan starts."""
Locate = Callable[[Tensor], tuple[int, int]]
"""Which of a launch's addresses a tensor of the call lies at, and how many bytes past it."""


class BlockShape(NamedTuple):
    shared: LayerShape | None = None
    gated: bool = False  # the shared expert is


class Batch(NamedTuple):
    """All that a plan goes by."""

    shape: LayerShape
    tokens: int
    finalize: bool = True
    invariant: bool = False
    tactics: Tactics | None = None  # in place of the defaults
    multiprocessors: int = 132
    block: BlockShape | None = None  # if the logits are still to be worked out
    hooks: bool = False  # the up GEMM takes an addend, or gives its activations
    likely: int | None = None  # see `Call.likely_tokens`; by default, `tokens`
    batched: bool = False  # the tokens lie in a batch for each expert
    up_only: bool = False  # in the batched form

    @property
    def likely_tokens(self) -> int:
        return self.likely or self.tokens

    @property
    def likely_rows(self) -> float:
        """The slots whose expert is local."""
        return self.shape.mean_load(self.likely_tokens) * self.shape.experts

    def allows(self, tile: Tile) -> bool:
        if tile.tokens_on_m and (self.invariant or self.hooks):
            return False
        return not (self.batched and tile.presorted)  # batches are read where they lie


class Launch(NamedTuple):
    variant: Variant
    grid: Grid
    argument: Callable[[Chunk], Fields]


class Plan(NamedTuple):
    launches: Sequence[Launch]
    buffers: Buffers

    @property
    def variants(self) -> tuple[Variant, ...]:
        return tuple(dict.fromkeys(launch.variant for launch in self.launches))


class Rows(NamedTuple):
    start: Late | None = None
    stride: int = 0  # bytes

    def after(self, rows: int) -> Rows:
        return Rows(self.start and self.start.plus(rows * self.stride), self.stride)


class Chunk(NamedTuple):
    """Where the tokens of a call from `first` on, which a plan runs together, find their data.

    Every address is late, so the packed arguments serve any call with the same signature.
    """

    call: Call
    locate: Locate
    first: int
    scratch: Mapping[str, Late]
    out: Rows  # from `first` on: the sums, or the results of all slots
    weights_out: Late | None = None  # the rest of an Unfinalized
    row_of_slot: Late | None = None
    block: Block | None = None

    def address(self, tensor: Tensor | None, name: str = "", alignment: int = 0) -> Late | None:
        if tensor is not None and alignment:
            door.admit(name, tensor, alignment)
        return None if tensor is None else Late(*self.locate(tensor))

    def rows(self, tensor: Tensor | None) -> Rows:
        """Those of this chunk, in a tensor with one for each token."""
        return rows_of(tensor, self.locate).after(self.first)


def rows_of(tensor: Tensor | None, locate: Locate) -> Rows:
    if tensor is None:
        return Rows()
    # PyTorch lets a single row have any stride.
    return Rows(Late(*locate(tensor)), tensor.stride(0) * tensor.itemsize * (len(tensor) > 1))


def offsets(buffers: Buffers) -> list[int]:
    """Of each buffer, and of their end."""
    sizes = (round_up(size, BUFFER_ALIGNMENT) for size in buffers.values())
    return list(itertools.accumulate(sizes, initial=0))
