"""One call of a layer, as a backend receives it, and its unfinalized result."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from flashinfer_moe.core import checks, flat
from flashinfer_moe.core.activation import Activation
from flashinfer_moe.core.errors import BadValue
from flashinfer_moe.core.expert_set import (
    ExpertSet,
    FoldedScales,
    differentiable_parts,
    input_dtype_at,
)
from flashinfer_moe.core.formats import Format, InputDtype, Precision, ceil_div
from flashinfer_moe.core.layouts import Layout
from flashinfer_moe.core.routing import Choice, Choices, Counts, Logits, Routing, sent_from
from flashinfer_moe.core.tokens import Tokens
from flashinfer_moe.core.weight import Weight

# What errors call a tensor, where that is not the name of its field.
_NAMES = {
    "tokens.data": "x",
    "tokens.block_scale": "the block scale of x",
    "tokens.scale": "the scale of x",
    **{f"{weight}.data": weight for weight in ("w13", "w2")},
}


class Unfinalized(NamedTuple):
    """Each slot's result, before the weighted sum over a token's slots."""

    rows: Tensor  # [T * k, H]; the rows of empty slots hold anything
    weights: Tensor  # [T, k]
    row_of_slot: Tensor  # int32 [T, k]: t * k + j, or -1 for an empty slot


@dataclass(eq=False)
class Call:
    """The arguments of one call. Constructing it checks that they fit together."""

    tokens: Tokens
    experts: ExpertSet
    choice: Choice
    out_dtype: torch.dtype
    out: Tensor | None = None  # may alias the tokens
    workspace: Tensor | None = None
    finalize: bool = True
    scales_on_input: bool = False
    batch_invariant: bool = False
    dependent_launch: bool = True
    tune_max_num_tokens: int | None = None  # the largest batch that autotuning tries
    # Tokens and intermediates are quantised to the weights' format, NVFP4 or MXFP4. Tokens are
    # first divided by any `fp4_divisor` (FP32, one element or [E]), which the up GEMM then undoes.
    w4a4: bool = False
    fp4_divisor: Tensor | None = None
    # LoRA's hooks, by token and slot. The addend goes into the activation, in real units.
    up_addend: Tensor | None = None  # [T, k, rows of w13]
    activations_out: Tensor | None = None  # [T, k, I]
    addend_up_first: bool = False
    up_only: bool = (
        False  # with Counts: `activations_out` is all that is wanted, and w2 is not read
    )

    def __post_init__(self) -> None:
        checks.check_type("experts", self.experts, ExpertSet)
        # A flag that is a tensor is read here, as its value is no part of a signature.
        self.finalize, self.scales_on_input = bool(self.finalize), bool(self.scales_on_input)
        self.batch_invariant, device = bool(self.batch_invariant), self.experts.device
        self._check_tokens(device)
        self._check_choice(device)
        self._check_hooks(device)
        if self.w4a4 or self.fp4_divisor is not None:
            self._check_w4a4(device)
        if self.out is not None:
            if not self.finalize:
                raise BadValue("out", "was given, but finalize=False gives no [tokens, hidden] sum")
            checks.check_tensor("out", self.out, (self.out_dtype,), device)
            checks.check_shape("out", self.out, self.out_shape)
            checks.check_rows("out", self.out)
        if self.workspace is not None:
            checks.check_tensor("workspace", self.workspace, (torch.uint8,), device)
            checks.check_contiguous("workspace", self.workspace)
            if self.workspace.ndim != 1:
                raise checks.shape_error("workspace", self.workspace, "[bytes]")

    @property
    def differentiable(self) -> dict[str, Tensor | None]:
        """The tensors of which a caller might expect a gradient."""
        parts = self.choice.differentiable | differentiable_parts(self.experts)
        hooks = {"up_addend": self.up_addend, "activations_out": self.activations_out}
        return {"x": self.tokens.data, **parts, **hooks, "out": self.out}

    @property
    def out_shape(self) -> tuple[int, int]:
        return 0 if self.up_only else self.tokens.count, self.experts.hidden_size

    @property
    def has_hooks(self) -> bool:
        return self.up_addend is not None or self.activations_out is not None

    def _check_hooks(self, device: torch.device) -> None:
        for name, tensor, width in (
            ("up_addend", self.up_addend, self.experts.w13.rows),
            ("activations_out", self.activations_out, self.experts.intermediate_size),
        ):
            if tensor is not None:
                shape = (self.tokens.count, self.choice.slots, width)
                checks.check_dense(name, tensor, (self.out_dtype,), shape, device)

    @property
    def routed_experts(self) -> int | None:
        """Those of the whole layer, if the call shows them."""
        choice, table = self.choice, self.experts.expert_map
        routed = choice.logits.shape[1] if isinstance(choice, Logits) else choice.num_experts
        return table.shape[0] if routed is None and table is not None else routed

    @property
    def precision(self) -> Precision:
        if self.w4a4:
            return Precision.FP4
        other = self.input_dtype
        return other.precision if other else self.experts.format.spec.precision

    def likely_tokens(self, tokens: int) -> int:
        """How many tokens, routed evenly, would load the experts as so many of this call's do."""
        choice, local = self.choice, self.experts.num_experts
        if isinstance(choice, Counts):
            return min(ceil_div(tokens * choice.expected, max(choice.capacity, 1)), tokens)
        if isinstance(choice, Choices) and choice.dispatched:
            return sent_from(tokens, choice.slots, local / (self.routed_experts or local))
        return tokens

    @property
    def input_dtype(self) -> InputDtype | None:
        """None stands for the format's own."""
        return self.input_dtype_at(self.likely_tokens(self.tokens.count))

    def input_dtype_at(self, tokens: int) -> InputDtype | None:
        """That of such a call with so many likely tokens."""
        mean = tokens * self.choice.slots / (self.routed_experts or self.experts.num_experts)
        return input_dtype_at(self.experts, math.inf if self.batch_invariant else mean)

    def _check_tokens(self, device: torch.device) -> None:
        tokens, experts = self.tokens, self.experts
        checks.check_device("x", tokens.data.device, device)
        check_token_format("x", tokens.format, experts.format)
        if tokens.width != experts.hidden_size:
            columns = experts.hidden_size // tokens.format.packing
            raise checks.shape_error("x", tokens.data, f"[tokens, {columns}]")
        quantized = tokens.format.quantized
        dtypes = (torch.bfloat16, torch.float16) if quantized else (tokens.data.dtype,)
        if self.out_dtype not in dtypes:
            raise BadValue(
                "the output dtype",
                f"is {self.out_dtype}; {tokens.format} tokens give "
                + " or ".join(str(dtype) for dtype in dtypes),
            )
        if quantized and experts.w13.input_scale is not None:
            raise BadValue("w13.input_scale", "was given, but x is already quantised")
        if tokens.format.fp8_activations and experts.input_dtype is InputDtype.BF16:
            raise BadValue("input_dtype", "is bf16, but x is already quantised")

    def _check_w4a4(self, device: torch.device) -> None:
        format = self.experts.format
        if not format.has_fp4_mma or self.tokens.data.dtype is not torch.bfloat16:
            raise BadValue("w4a4", "is set; it takes bf16 tokens, and nvfp4 or mxfp4 weights")
        if self.fp4_divisor is None:
            return
        if not self.w4a4 or format.spec.headroom is None:
            raise BadValue("fp4_divisor", "was given; only w4a4 with nvfp4 weights takes one")
        checks.check_per_expert("fp4_divisor", self.fp4_divisor, self.experts.num_experts, device)

    def _check_choice(self, device: torch.device) -> None:
        choice, experts = self.choice, self.experts
        if isinstance(choice, Counts):
            checks.check_dense(
                "counts", choice.counts, (torch.int32,), (experts.num_experts,), device
            )
            return
        name, rows = (
            ("ids", choice.ids) if isinstance(choice, Choices) else ("logits", choice.logits)
        )
        checks.check_device(name, rows.device, device)
        if rows.shape[0] != self.tokens.count:
            raise checks.shape_error(name, rows, f"{self.tokens.count} rows, like the tokens")
        if isinstance(choice, Choices):
            return
        shared = choice.routing.shared_experts
        if experts.expert_map is None:
            needed = experts.first_expert + experts.num_experts - shared
            if rows.shape[1] < needed:
                raise checks.shape_error(name, rows, f"at least {needed} columns, one per expert")
        elif experts.expert_map.shape[0] < rows.shape[1] + shared:
            expected = f"an entry for each of the {rows.shape[1] + shared} experts"
            raise checks.shape_error("expert_map", experts.expert_map, expected)


def check_token_format(name: str, tokens: Format, weights: Format) -> None:
    if tokens not in weights.token_formats:
        accepted = " or ".join(weights.token_formats)
        raise BadValue(name, f"is {tokens}; {weights} weights take {accepted} tokens")


def tensors_of(call: object) -> dict[str, Tensor]:
    """By the names that errors use."""
    named = {}
    for path, tensor in flat.named_tensors("call", call):
        *_, owner, field = path.split(".")
        name = f"{owner}.{field}" if owner in ("tokens", "w13", "w2") else field
        prefix = "shared_expert." if ".shared_expert." in path else ""
        named[prefix + _NAMES.get(name, name)] = tensor
    return named


WRITTEN = ("out", "workspace", "ids_out", "activations_out")
flat.register(Call, Tokens, Logits, Routing, Choices, Counts, written=WRITTEN)
flat.register(ExpertSet, Weight, Layout, Activation, FoldedScales)
