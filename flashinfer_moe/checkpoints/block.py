"""The tensors of one MoE block, each checked against the config as it is read."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flashinfer_moe.checkpoints.files import Checkpoint, CheckpointError
from flashinfer_moe.checkpoints.patterns import DECODER_PREFIX

# Only the decoder's own layers: not a vision tower's, nor those of multi-token prediction.
_ROUTER = re.compile(
    rf"(?P<block>{DECODER_PREFIX}layers\.(?P<layer>\d+)\.\w+\.)"
    r"(?P<router>gate|router|router\.layer)\.weight(?:_packed)?"
)


class Dim(NamedTuple):
    """A dimension of a tensor, and the setting that it follows from."""

    size: int
    origin: str


class Block:
    """Tensors are named relative to the block. `layer=None` is the first layer with experts."""

    def __init__(self, checkpoint: Checkpoint, layer: int | None) -> None:
        self._checkpoint = checkpoint
        self.prefix, self.router = _find_block(checkpoint, layer)
        self._names = {
            name.removeprefix(self.prefix)
            for name in checkpoint.file_of_tensor
            if name.startswith(self.prefix)
        }
        self._unread = set(self._names)

    def has(self, stem: str, suffixes: Sequence[str]) -> bool:
        return any(stem + suffix in self._names for suffix in suffixes)

    def find(self, stem: str, suffixes: Sequence[str]) -> str:
        """The first of a tensor's possible names that it has."""
        names = [stem + suffix for suffix in suffixes]
        for name in names:
            if name in self._names:
                return name
        wanted = " or ".join(self.prefix + name for name in names)
        raise CheckpointError(f"{self._checkpoint.source} has no tensor {wanted}")

    def view(self, name: str) -> Tensor:
        """The tensor where it lies in its file. Only the parts that are used are ever read."""
        self.skip(name)
        return self._checkpoint.read_tensor(self.prefix + name)

    def read(self, name: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[Dim]) -> Tensor:
        """A view in the first of `shapes` that fits. Writers differ on dimensions of 1."""
        tensor = self.view(name)
        if tensor.dtype not in dtypes:
            raise self.error(name, f"is {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
        for shape in shapes:
            sizes = [dim.size for dim in shape]
            if list(tensor.squeeze().shape) == [size for size in sizes if size != 1]:
                return tensor.view(sizes)
        expected = ", ".join(f"{size} ({origin})" for size, origin in shapes[0])
        raise self.error(name, f"has shape {list(tensor.shape)}, but the config gives [{expected}]")

    def skip(self, name: str) -> None:
        self._unread.discard(name)

    def skip_experts(self, experts: set[int]) -> None:
        modules = {f"experts.{expert}" for expert in experts}
        self._unread = {n for n in self._unread if ".".join(n.split(".")[:2]) not in modules}

    def check_all_read(self) -> None:
        """A tensor left over would be part of the maths that the layer leaves out."""
        if self._unread:
            raise self.error(
                min(self._unread),
                f"is in {self._checkpoint.source}, but its config describes a layer without it",
            )

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.prefix}{name} {problem}")


def _find_block(checkpoint: Checkpoint, layer: int | None) -> tuple[str, str]:
    """The prefix of a layer's MoE tensors, and its router's name."""
    matches = filter(None, map(_ROUTER.fullmatch, checkpoint.file_of_tensor))
    routers = {int(match["layer"]): match for match in matches}
    if not routers:
        raise CheckpointError(
            f"{checkpoint.source} has no router tensor, such as model.layers.0.mlp.gate.weight"
        )
    if layer is not None and layer not in routers:
        raise CheckpointError(
            f"layer must be one of {checkpoint.source}'s MoE layers, {sorted(routers)}; "
            f"got {layer!r}"
        )
    match = routers[min(routers) if layer is None else layer]
    return match["block"], match["router"]
