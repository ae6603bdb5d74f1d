"""How the parameters of a layer become `Experts`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from flashinfer_moe.core import Activation, Format, GateOrder, Weight, layouts
from flashinfer_moe.experts import Experts
from flashinfer_moe.integrations.input_dtype import input_dtype_on

_PREFIXES = ("w13", "w2")


@dataclass(frozen=True)
class Scheme:
    """One way in which checkpoints store a format.

    Args:
        format: of the weights.
        names: for each tensor of a `Weight`, its parameter's name after `w13_` or `w2_`.
        conversions: for any of those tensors, what makes it of the loaded parameter. They may
            change shape and dtype, but keep experts first, and must run on meta tensors.
        zero_points: the name of their parameter, which the conversion of block scales also gets.
        group_size: of a format whose weights each have their own.
        w4a8: whether the checkpoint asks for FP8 inputs.
    """

    format: Format
    names: Mapping[str, str]
    conversions: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)
    zero_points: str | None = None
    group_size: int | None = None
    w4a8: bool = False

    @property
    def block_columns(self) -> int:
        """A shard begins at a multiple of this."""
        return max(self.group_size or 0, self.format.spec.block[1], 1)

    def converted(self, load: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The parameters that the kernels read in another form than a checkpoint's, by name."""
        for role, suffix in self.names.items():
            swizzles = role == "block_scale" and layouts.repacked(self.format).swizzled_scales
            convert = self.conversions.get(role)
            sources = [suffix, self.zero_points if role == "block_scale" else None]
            for prefix in _PREFIXES if swizzles or convert else ():
                loaded = [load(f"{prefix}_{source}") for source in sources if source]
                tensor = convert(*loaded) if convert else loaded[0]
                yield f"{prefix}_{suffix}", _swizzle(tensor) if swizzles else tensor

    def read(
        self, layer: nn.Module, activation: Activation, order: GateOrder, expert_map: Tensor | None
    ) -> Experts:
        """Of a converted layer. They hold only views of its parameters, so writes show in them."""
        w13, w2 = self._weight(layer, "w13", order), self._weight(layer, "w2", GateOrder.GATE_UP)
        b13, b2 = (getattr(layer, f"{prefix}_bias", None) for prefix in _PREFIXES)
        experts = Experts(w13, w2, activation, b13, b2, expert_map=expert_map)
        return experts.with_input_dtype(input_dtype_on(experts.device, self.format, self.w4a8))

    def _weight(self, layer: nn.Module, prefix: str, order: GateOrder) -> Weight:
        tensors: dict[str, Any] = {
            role: parameter.data
            for role, suffix in self.names.items()
            if (parameter := getattr(layer, f"{prefix}_{suffix}")) is not None
        }
        if "scale" in tensors:
            tensors["scale"] = tensors["scale"].squeeze(-1)  # [E, 1] without a gate
        if "input_scale" in tensors and prefix == "w13":
            tensors["input_scale"] = tensors["input_scale"][:1]  # they have been made equal
        layout = layouts.repacked(self.format, order)
        return Weight(format=self.format, layout=layout, group_size=self.group_size, **tensors)


def _swizzle(scales: Tensor) -> Tensor:
    paddable = scales.view(torch.uint8) if scales.itemsize == 1 else scales
    swizzled = layouts.swizzle_scales(paddable.flatten(2))  # a zero point is one more column
    return swizzled.view(*swizzled.shape[:2], -1, *scales.shape[3:]).view(scales.dtype)
