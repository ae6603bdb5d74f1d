"""One MoE layer's tensors, under each family's names, checked against the config."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from flashinfer_moe.checkpoints.config import read_description
from flashinfer_moe.checkpoints.files import Checkpoint, CheckpointError
from flashinfer_moe.experts import Experts
from flashinfer_moe.model import Routing, Scoring

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# Only the decoder's own layers: not a vision tower's, nor those of multi-token prediction.
_ROUTER = re.compile(
    r"(?P<block>(?:(?:model|backbone|language_model)\.)*layers\.(?P<layer>\d+)\.\w+\.)"
    r"(?P<router>gate|router|router\.layer)\.weight"
)

# A shape's dimensions, each with the settings that it follows from.
_Shape = Sequence[tuple[int, str]]


class LayerReader:
    """Reads the parts of one layer. Tensors are named relative to its MoE block.

    `layer=None` is the first layer that has experts; `dtype=None` keeps the experts' own.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        layer: int | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        if dtype is not None and dtype not in _FLOATS:
            raise ValueError(f"dtype must be one of {_FLOATS}, got {dtype!r}")
        self._model = model = read_description(checkpoint)
        if model.quantization:
            raise CheckpointError(
                f"{checkpoint.source} is quantised to {model.format.value}, and only unquantised "
                "checkpoints are read: load the original, then quantise its experts"
            )
        self._checkpoint, self._device, self._dtype = checkpoint, device, dtype
        self._block, self._router = _find_block(checkpoint, layer)
        self._unread = {
            name.removeprefix(self._block)
            for name in checkpoint.file_of_tensor
            if name.startswith(self._block)
        }
        self._count = (model.experts, "number of experts")
        self._hidden = (model.hidden, "hidden_size")
        self._expert_hidden = (model.latent, "moe_latent_size") if model.latent else self._hidden

    def router(self) -> nn.Linear:
        return self._linear(self._router, self._count, self._hidden, torch.float32)

    def routing(self) -> Routing:
        if self._model.routing.scoring is not Scoring.SIGMOID:
            return self._model.routing
        bias = self._read(f"{self._router}.e_score_correction_bias", [self._count])
        return replace(self._model.routing, bias=self._own(bias, torch.float32))

    def experts(self) -> Experts:
        if self._model.family == "gpt_oss":
            return self._gpt_oss_experts()
        up_name = "experts.gate_up_proj" if self._model.activation.gated else "experts.up_proj"
        for up, down in (
            ("input_linear.weight", "output_linear.weight"),
            (up_name, "experts.down_proj"),
        ):
            if up in self._unread:
                return self._stacked_experts(up, down)
        names = [f"experts.{expert}" for expert in range(self._model.experts)]
        return self._separate_experts(
            names, (self._model.intermediate, "intermediate size"), self._expert_hidden
        )

    def shared_expert(self) -> Experts | None:
        size = self._model.shared_intermediate
        if not size:
            return None
        name = "shared_expert" if self._model.family.startswith("qwen") else "shared_experts"
        return self._separate_experts([name], (size, "shared expert's size"), self._hidden)

    def shared_gate(self) -> nn.Linear | None:
        if not (self._model.shared_intermediate and self._model.family.startswith("qwen")):
            return None
        return self._linear("shared_expert_gate", (1, "one gate"), self._hidden, torch.float32)

    def latent_projections(self) -> tuple[nn.Linear, nn.Linear] | None:
        if not self._model.latent:
            return None
        return (
            self._linear("fc1_latent_proj", self._expert_hidden, self._hidden, self._dtype),
            self._linear("fc2_latent_proj", self._hidden, self._expert_hidden, self._dtype),
        )

    def check_all_read(self) -> None:
        """A tensor left over would be part of the maths that the layer leaves out."""
        if self._unread:
            raise CheckpointError(
                f"{self._block}{min(self._unread)} is in {self._checkpoint.source}, "
                "but its config describes a layer without it"
            )

    def _stacked_experts(self, up: str, down: str) -> Experts:
        up_shape, down_shape = self._stacked_shapes()
        w13, w2 = self._read(up, up_shape), self._read(down, down_shape)
        return Experts(self._own(w13), self._own(w2), activation=self._model.activation)

    def _gpt_oss_experts(self) -> Experts:
        """Stored transposed, with gate and up alternating; returned in the plain layout."""

        def gate_then_up(rows: Tensor) -> Tensor:
            return self._own(rows.unflatten(1, (-1, 2)).transpose(1, 2)).flatten(1, 2)

        (count, rows, hidden), (_, _, intermediate) = self._stacked_shapes()
        return Experts(
            gate_then_up(self._read("experts.gate_up_proj", [count, hidden, rows]).mT),
            self._own(self._read("experts.down_proj", [count, intermediate, hidden]).mT),
            activation=self._model.activation,
            b13=gate_then_up(self._read("experts.gate_up_proj_bias", [count, rows])),
            b2=self._own(self._read("experts.down_proj_bias", [count, hidden])),
        )

    def _stacked_shapes(self) -> tuple[_Shape, _Shape]:
        size = self._model.intermediate
        rows = (self._model.up_rows(size), f"intermediate size of {size}")
        return (
            [self._count, rows, self._expert_hidden],
            [self._count, self._expert_hidden, (size, "intermediate size")],
        )

    def _separate_experts(
        self, names: Sequence[str], intermediate: tuple[int, str], hidden: tuple[int, str]
    ) -> Experts:
        if f"{names[0]}.w1.weight" in self._unread:
            gate, up, down = "w1", "w3", "w2"
        else:
            gate, up, down = "gate_proj", "up_proj", "down_proj"
        halves = (gate, up) if self._model.activation.gated else (up,)
        w13 = self._stack(
            [f"{name}.{half}" for name in names for half in halves], intermediate, hidden
        )
        w2 = self._stack([f"{name}.{down}" for name in names], hidden, intermediate)
        return Experts(w13.view(len(names), -1, hidden[0]), w2, activation=self._model.activation)

    def _stack(self, modules: Sequence[str], *shape: tuple[int, str]) -> Tensor:
        """Like torch.stack of the modules' weights, but holding only one of them at a time."""
        first = self._own(self._read(f"{modules[0]}.weight", shape))
        stacked = first.new_empty(len(modules), *first.shape)
        stacked[0] = first
        for index, module in enumerate(modules[1:], start=1):
            stacked[index] = self._read(f"{module}.weight", shape)
        return stacked

    def _linear(
        self, name: str, rows: tuple[int, str], columns: tuple[int, str], dtype: torch.dtype | None
    ) -> nn.Linear:
        tensors = {"weight": self._read(f"{name}.weight", [rows, columns])}
        if f"{name}.bias" in self._unread or self._model.biased:
            tensors["bias"] = self._read(f"{name}.bias", [rows])
        linear = nn.Linear(columns[0], rows[0], bias="bias" in tensors, device="meta")
        linear.load_state_dict({k: self._own(t, dtype) for k, t in tensors.items()}, assign=True)
        return linear.requires_grad_(False)

    def _read(self, name: str, shape: _Shape) -> Tensor:
        tensor = self._checkpoint.read_tensor(self._block + name)
        self._unread.discard(name)
        if tensor.dtype not in _FLOATS:
            raise CheckpointError(
                f"{self._block}{name} is {tensor.dtype}, but the config has no quantization_config"
            )
        if tensor.shape != tuple(size for size, _ in shape):
            expected = ", ".join(f"{size} ({origin})" for size, origin in shape)
            raise CheckpointError(
                f"{self._block}{name} has shape {list(tensor.shape)}, "
                f"but the config gives [{expected}]"
            )
        return tensor

    def _own(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A dense copy on the device: a view of the file is neither aligned nor ours to change."""
        dtype = dtype or self._dtype or tensor.dtype
        return torch.empty(tensor.shape, dtype=dtype, device=self._device).copy_(tensor)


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
