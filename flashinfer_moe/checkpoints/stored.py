"""A block's routed experts, or its shared one, under whichever names they are stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from flashinfer_moe.checkpoints.block import Block, Dim
from flashinfer_moe.checkpoints.description import Quantization
from flashinfer_moe.checkpoints.int4_projection import projection_type
from flashinfer_moe.checkpoints.projection import BARE_DATA, MODULE_DATA, Projection
from flashinfer_moe.checkpoints.quantization import Schemes
from flashinfer_moe.core import Activation, Format, Weight, plain_format
from flashinfer_moe.core.matrix import COLUMNS, ROWS, Matrix, assemble
from flashinfer_moe.core.shard import Shard
from flashinfer_moe.experts import Experts
from flashinfer_moe.runtime import has_fp8_tables

# Gate, up and down; or the first two in one tensor.
_PROJECTIONS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("linear_gate", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
    ("fc1", "fc2"),
    ("w13_weight", "w2_weight"),
)
_ALWAYS_INTERLEAVED = "w13_weight"
_EACH = "{}."
_ROUTED = (f"experts.{_EACH}", "experts.")
_SHARED = ("shared_experts.", "shared_expert.", "shared_mlp.", "share_expert.")
_DATA = MODULE_DATA + BARE_DATA


class Names(NamedTuple):
    """Of an expert's projections, relative to the decoder layer."""

    module: str  # holds {} for the expert's index, unless its tensors hold every expert
    projections: Sequence[str]

    def of(self, expert: int) -> list[str]:
        return [self.module.format(expert) + projection for projection in self.projections]


@dataclass(frozen=True, eq=False)
class StoredExperts:
    """Nothing is read until it is asked for, and no view of a file is kept."""

    block: Block
    schemes: Schemes
    count: Dim | None  # None for the shared expert
    hidden: Dim
    intermediate: Dim
    activation: Activation
    biased: bool = False
    interleaved: bool = False  # gate and up alternate, if the stack is a bare parameter

    def __len__(self) -> int:
        return self.count.size if self.count else 1

    @cached_property
    def names(self) -> Names:
        """Those of which the fewest are missing, so that an error names what is."""
        block = self.block
        modules = (
            [*block.spellings(_ROUTED), block.name] if self.count else block.spellings(_SHARED)
        )
        rows = _PROJECTIONS if self.activation.gated else [row[1:] for row in _PROJECTIONS[:2]]

        def missing(names: Names) -> int:
            present = sum(block.has(name, _DATA) for name in names.of(0))
            return len(names.projections) - present if present else len(_PROJECTIONS)

        return min((Names(module, row) for module in modules for row in rows), key=missing)

    @property
    def is_stacked(self) -> bool:
        return self.count is not None and _EACH not in self.names.module

    @property
    def is_fused(self) -> bool:
        """Whether gate and up share a tensor."""
        return self.activation.gated and len(self.names.projections) == 2

    @cached_property
    def is_transposed(self) -> bool:
        """Sizes can make the shape of one stack ambiguous, but never those of both."""
        if not (self.is_stacked and self.is_fused):
            return False
        stacks = (self.block.view(self.block.find(name, _DATA)) for name in self.names.of(0))
        columns = [stack.shape[2:] for stack in stacks]
        return columns == [(2 * self.intermediate.size,), (self.hidden.size,)]

    @cached_property
    def quantization(self) -> Quantization | None:
        """That of every projection."""
        if len(self._quantizations) > 1:
            (one, first), (other, name) = list(self._quantizations.items())[:2]
            raise self.block.error(
                name,
                f"is {_spelt(other)} by the config, but {first} is {_spelt(one)}; "
                "a layer's routed experts must all be quantised alike",
            )
        return next(iter(self._quantizations))

    @property
    def is_uniform(self) -> bool:
        return len(self._quantizations) == 1

    def tensors(self, experts: Sequence[int]) -> set[str]:
        """The names of all that is stored for those experts."""
        return self.block.within({name for expert in experts for name in self.names.of(expert)})

    def projections(self, expert: int) -> list[Projection]:
        """Gate and up, together or apart, and then down."""
        *up, down = self.names.of(expert)
        halves = 2 if self.is_fused else 1
        interleaved = up[0].endswith(_ALWAYS_INTERLEAVED) or (
            self.is_fused and self.interleaved and self.block.has(up[0], BARE_DATA)
        )

        def projection(name: str, rows: Dim, columns: Dim, halves: int) -> Projection:
            quantization = self._quantization_of(name)
            return projection_type(quantization)(
                self.block,
                name,
                rows,
                columns,
                quantization,
                self.biased,
                self.count if self.is_stacked else None,
                halves,
                interleaved and halves == 2,
                self.is_transposed,
            )

        first = [projection(name, self.intermediate, self.hidden, halves) for name in up]
        return [*first, projection(down, self.hidden, self.intermediate, 1)]

    def matrices(self, expert: int) -> list[Matrix]:
        """Any gate, then up and down. Input scales are left out."""
        projections = self.projections(expert)
        for projection in projections:
            projection.skip_input_scale()
        return [matrix for projection in projections for matrix in projection.whole(expert)]

    def load(self, shard: Shard, device: torch.device, dtype: torch.dtype | None) -> Experts:
        """`dtype` is for weights that are not quantised; None keeps their own."""
        count, held = len(self), shard.experts(len(self))
        stored = self._all_projections()
        format = self._format(stored[held[0]][0], dtype)
        features = shard.features(self.intermediate.size, format)

        first_names: dict[torch.dtype, str] = {}

        def read(expert: int, dim: int) -> list[Matrix]:
            projections = stored[expert][:-1] if dim == ROWS else stored[expert][-1:]
            matrices = []
            for projection in projections:
                matrices += projection.matrices(expert, dim, features)
                self._check_scale_dtype(projection.name, matrices[-1], first_names)
            return matrices if format.quantized else [m.to(format) for m in matrices]

        w13, b13 = assemble(partial(read, dim=ROWS), held, ROWS, device)
        w2, b2 = assemble(partial(read, dim=COLUMNS), held, COLUMNS, device)
        if self.quantization and self.quantization.static_scales:
            # The tokens are cast once for all the experts, and alike on every rank.
            up = [p.input_scale(e) for e in range(count) for p in stored[e][:-1]]
            w13 = _with_input_scale(w13, torch.stack(up).max())
            w2 = _with_input_scale(w2, torch.stack([stored[e][-1].input_scale(e) for e in held]))
        if not self.is_stacked:
            self.block.used |= self.tensors([e for e in range(count) if e not in held])
        b2 = b2 if shard.adds_down_bias else None
        experts = Experts(w13, w2, self.activation, b13, b2, first_expert=held.start).repack()
        if self.quantization and self.quantization.input_dtype and has_fp8_tables(experts.device):
            return experts.with_input_dtype(self.quantization.input_dtype)
        return experts

    @cached_property
    def _quantizations(self) -> dict[Quantization | None, str]:
        """Each that occurs, and the first projection that has it."""
        found: dict[Quantization | None, str] = {}
        for expert in range(1 if self.is_stacked else len(self)):
            for name in self.names.of(expert):
                found.setdefault(self._quantization_of(name), name)
        return found

    def _quantization_of(self, name: str) -> Quantization | None:
        """AWQ and GPTQ pass over modules without listing them, which then keep their `weight`."""
        quantization = self.schemes.of(self.block.prefix + name)
        if quantization and quantization.packing and quantization.packing.data == ".qweight":
            return None if self.block.has(name, [".weight"]) else quantization
        return quantization

    def _check_scale_dtype(self, name: str, matrix: Matrix, seen: dict[torch.dtype, str]) -> None:
        """`seen` has the first projection with each dtype. Stacking would round to one of them."""
        if matrix.block_scale is not None:
            seen.setdefault(matrix.block_scale.dtype, name)
        if len(seen) > 1:
            (one, first), (other, _) = seen.items()
            raise self.block.error(name, f"has scales in {other}, but {first} has them in {one}")

    def _all_projections(self) -> list[list[Projection]]:
        if self.is_stacked:  # its scales are then checked once
            return [self.projections(0)] * len(self)
        return [self.projections(expert) for expert in range(len(self))]

    def _format(self, projection: Projection, dtype: torch.dtype | None) -> Format:
        if self.quantization is None:
            return plain_format(dtype) if dtype else projection.format
        if dtype == torch.float32:
            raise ValueError(
                f"dtype is torch.float32, but {self.block.prefix}{projection.name} is "
                f"{projection.format}, which takes BF16 or FP16 tokens"
            )
        return projection.format


def _with_input_scale(weight: Weight, scale: Tensor) -> Weight:
    return replace(weight, input_scale=scale.to(weight.data.device))


def _spelt(quantization: Quantization | None) -> str:
    if quantization is None:
        return "not quantised"
    if groups := quantization.groups:
        zeros = " with zero points" if groups.zero_points else ""
        inputs = " for FP8 inputs" if quantization.input_dtype else ""
        return f"{quantization.format} in groups of {groups.size}{zeros}{inputs}"
    return f"{quantization.format}{' with static scales' if quantization.static_scales else ''}"
