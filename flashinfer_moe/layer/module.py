"""`MoELayer`."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F

from flashinfer_moe import block, ops
from flashinfer_moe.checkpoints import Checkpoint, LayerReader
from flashinfer_moe.checkpoints.routers import Router, logits_of
from flashinfer_moe.core import Routing, checks, plain_format
from flashinfer_moe.core.shard import Shard
from flashinfer_moe.experts import Experts
from flashinfer_moe.layer import state
from flashinfer_moe.layer.parts import Parts
from flashinfer_moe.parallel import Mode, Parallel


class MoELayer(nn.Module):
    """Maps [..., hidden] to [..., hidden]. For inference only.

    Args:
        router: gives a logit for each expert. It is evaluated in FP32 whatever its dtype,
            because 16-bit logits tie and then choose other experts.
        experts: the routed experts. Assign to the attribute to quantise or repack them.
        routing: how logits become a choice.
        shared_expert: a single expert, of any size, that every token visits.
        shared_gate: gives one logit, whose sigmoid weights the shared expert.
        latent: projections into and out of routed experts that are narrower than the layer.
        parallel: "tensor", "expert" or "all_to_all", if `experts` and `shared_expert` are this
            rank's shards. `shard` and `from_pretrained` make such a layer.
        group: the ranks that share the layer; by default, all.
        input_norm: normalises what the routed experts read, but not what the router does.
        output_norm: normalises the result.
        scales_on_input: the routing weights multiply the experts' inputs, not their results.
    """

    _version = state.VERSION

    def __init__(
        self,
        router: nn.Linear,
        experts: Experts,
        routing: Routing,
        *,
        shared_expert: Experts | None = None,
        shared_gate: nn.Linear | None = None,
        latent: tuple[nn.Linear, nn.Linear] | None = None,
        parallel: str | None = None,
        group: dist.ProcessGroup | None = None,
        input_norm: nn.RMSNorm | None = None,
        output_norm: nn.RMSNorm | None = None,
        scales_on_input: bool = False,
    ) -> None:
        super().__init__()
        to_latent, from_latent = latent or (None, None)
        place = Parallel.of(parallel, group)
        self.router = router
        self.experts = experts
        self.routing = routing
        self.shared_expert = shared_expert
        self.shared_gate = shared_gate
        self.to_latent = to_latent
        self.from_latent = from_latent
        self.input_norm = input_norm
        self.output_norm = output_norm
        self._parts.check(place)
        self._scales_on_input = scales_on_input
        self._parallel = place

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = "_parallel" in vars(self)
        if is_built and name in Parts._fields:
            self._parts._replace(**{name: value}).check(self._parallel)
        super().__setattr__(name, value)

    @classmethod
    def from_pretrained(
        cls,
        checkpoint: str | os.PathLike[str],
        layer: int | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        parallel: str | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> MoELayer:
        """Load one layer of a safetensors checkpoint, in its own format, and read nothing else.

        Args:
            checkpoint: a folder, or the name of a model on the Hugging Face hub.
            layer: its index in the model; by default, the first that has experts.
            device: by default, torch's default device.
            dtype: of the weights that are not quantised; by default, the checkpoint's.
            parallel: a mode as for `shard`. Only this rank's shard is read.
            group: the ranks that share the layer; by default, all.
        """
        place = Parallel.of(parallel, group)
        reader = LayerReader(Checkpoint(checkpoint), layer, device, dtype)
        (router, routing), (input_norm, output_norm) = reader.router(), reader.norms()
        loaded = cls(
            router,
            reader.experts(place.routed_shard if place else Shard()),
            routing,
            shared_expert=reader.shared_expert(place.shared_shard if place else Shard()),
            shared_gate=reader.shared_gate(),
            latent=reader.latent_projections(),
            parallel=parallel,
            group=group,
            input_norm=input_norm,
            output_norm=output_norm,
            scales_on_input=reader.scales_on_input,
        )
        reader.check_all_read()
        return loaded

    def shard(self, parallel: str, group: dist.ProcessGroup | None = None) -> MoELayer:
        """This rank's part of a layer that every rank holds. The ranks then call theirs together.

        The result is a copy, so the whole layer can be dropped or moved.

        Args:
            parallel: "tensor" splits each expert and "expert" deals them out; the ranks pass the
                same tokens, and all get the result. "all_to_all" deals them out too, but each
                rank passes its own tokens.
            group: the ranks that share the layer; by default, all.
        """
        if self._parallel is not None:
            raise ValueError(f"the layer is already a shard, with parallel={self._parallel.mode}")
        place = Parallel.of(checks.as_member("parallel", parallel, Mode), group)
        assert place is not None
        shared = self.shared_expert
        latent = (self.to_latent, self.from_latent) if self.to_latent and self.from_latent else None
        return type(self)(
            copy.deepcopy(self.router),
            self.experts.shard(*astuple(place.routed_shard)),
            copy.deepcopy(self.routing),
            shared_expert=shared and shared.shard(*astuple(place.shared_shard)),
            shared_gate=copy.deepcopy(self.shared_gate),
            latent=copy.deepcopy(latent),
            parallel=parallel,
            group=group,
            input_norm=copy.deepcopy(self.input_norm),
            output_norm=copy.deepcopy(self.output_norm),
            scales_on_input=self._scales_on_input,
        )

    @property
    def hidden_size(self) -> int:
        return self.router.in_features

    def forward(self, x: Tensor) -> Tensor:
        checks.check_tensor("x", x, checks.FLOATS, self.experts.device)
        if x.ndim == 0 or x.shape[-1] != self.hidden_size:
            raise checks.shape_error("x", x, f"[..., {self.hidden_size}]")
        tokens = x.reshape(-1, self.hidden_size).contiguous()
        if self._is_plain_block(tokens):
            y = block.moe_block(
                tokens,
                self.router.weight,
                self.experts,
                self.routing,
                router_bias=self.router.bias,
                shared_expert=self.shared_expert,
                shared_gate=self.shared_gate.weight if self.shared_gate else None,
            )
        else:
            y = self._routed(tokens)
            if self.shared_expert is not None:
                gate = None if self.shared_gate is None else logits_of(self.shared_gate, tokens)
                inputs = _autocast(tokens, self.shared_expert)
                y += block.run_shared_expert(inputs, self.shared_expert, gate)
        if self._parallel is not None and self._parallel.sums_over_ranks:
            self._parallel.all_reduce(y)
        return _fp32_norm(self.output_norm, y).view(x.shape).to(x.dtype)

    def warmup(self, max_tokens: int, dtype: torch.dtype | None = None) -> None:
        """Compile all that calls of up to `max_tokens` tokens need, as before a graph capture.

        `dtype` is that of the tokens: by default that of any unquantised experts, or else BF16.
        """
        formats = (experts.format for experts in (self.experts, self.shared_expert) if experts)
        dtype = dtype or next((format.dtype for format in formats if not format.quantized), None)
        routed = self.router.out_features
        ops.warmup(
            self.experts,
            self.routing,
            max_tokens,
            dtype,
            num_experts=routed,
            shared_expert=self.shared_expert,
        )
        if self._parallel is not None and not self._parallel.sums_over_ranks:
            arriving, routing = max_tokens * self._parallel.ranks, Routing(self.routing.slots)
            ops.warmup(self.experts, routing, arriving, dtype, num_experts=self._all_experts)

    def extra_repr(self) -> str:
        experts, shared, place = self.experts, self.shared_expert, self._parallel
        return (
            f"experts={experts.num_experts}, top_k={self.routing.top_k}, "
            f"intermediate={experts.intermediate_size}, "
            f"shared_intermediate={shared.intermediate_size if shared else 0}, "
            f"activation={experts.activation.kind}, format={experts.format}"
            + (f", parallel={place.mode}, rank={place.rank} of {place.ranks}" if place else "")
        )

    @property
    def _parts(self) -> Parts:
        return Parts(*(getattr(self, name) for name in Parts._fields))

    @property
    def _all_experts(self) -> int:
        """Those of every rank, with any that are fused in as shared ones."""
        return self._parts.routed_experts + self.routing.shared_experts

    @property
    def _counts_once(self) -> bool:
        """Whether this rank is the one to add what every rank could compute."""
        place = self._parallel
        return place is None or not place.sums_over_ranks or place.rank == 0

    def _is_plain_block(self, tokens: Tensor) -> bool:
        """Whether `moe_block` has arguments for all of it."""
        gate, place = self.shared_gate, self._parallel
        return (
            (place is None or place.sums_over_ranks)
            and not isinstance(self.router, Router)
            and all(part is None for part in (self.to_latent, self.input_norm, gate and gate.bias))
            and not (self._scales_on_input or torch.is_autocast_enabled(tokens.device.type))
        )

    def _routed(self, tokens: Tensor) -> Tensor:
        router, place = self.router, self._parallel
        x = tokens if self.to_latent is None else self.to_latent(tokens)
        x = _autocast(_fp32_norm(self.input_norm, x), self.experts)
        if isinstance(router, Router):
            y = self._chosen(x, *router.choose(tokens, self.routing))
        elif place is not None and not place.sums_over_ranks:
            y = self._chosen(x, *ops.route(logits_of(router, tokens), self.routing))
        else:
            logits, on_input = logits_of(router, tokens), self._scales_on_input
            y = ops.moe(x, logits, self.experts, self.routing, scales_on_input=on_input)
        if self.from_latent is None:
            return y
        return self.from_latent(y) if self._counts_once else F.linear(y, self.from_latent.weight)

    def _chosen(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """Ids beyond those of the experts stand for the identity."""
        place, count = self._parallel, self._all_experts
        run = partial(
            ops.routed_moe,
            experts=self.experts,
            num_experts=count,
            scales_on_input=self._scales_on_input,
        )
        if place is None or place.sums_over_ranks:
            y: Tensor = run(x, weights, ids)
        else:
            y = place.all_to_all(x, weights, ids, count, run)
        if self.router.out_features > count and self._counts_once:
            y += x * weights.masked_fill(ids < count, 0).sum(1, keepdim=True)
        return y

    # Experts and Routing are immutable and hold their own tensors. The three overrides below
    # let `.to()` and the state dict reach those, without casting scales or quantised weights.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MoELayer:
        self.experts = _converted(self.experts, fn)
        if self.shared_expert is not None:
            self.shared_expert = _converted(self.shared_expert, fn)
        if self.routing.bias is not None:
            self.routing = replace(self.routing, bias=self.routing.bias.to(self.experts.device))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for key, tensor in state.entries(self._parts, prefix):
            destination[key] = tensor if keep_vars else tensor.detach()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if local_metadata.get("assign_to_params_buffers"):
            raise NotImplementedError("assign is not implemented; experts are loaded in place")
        missing_keys += state.load(self._parts, prefix, state_dict, local_metadata.get("version"))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _fp32_norm(norm: nn.RMSNorm | None, x: Tensor) -> Tensor:
    if norm is None:
        return x
    weight = None if norm.weight is None else norm.weight.float()
    return F.rms_norm(x.float(), x.shape[1:], weight, norm.eps).to(x.dtype)


def _autocast(x: Tensor, experts: Experts) -> Tensor:
    """Under autocast, the tokens in a dtype that the experts take."""
    if not torch.is_autocast_enabled(x.device.type):
        return x
    format = experts.format
    return x.to(torch.get_autocast_dtype(x.device.type) if format.quantized else format.dtype)


def _converted(experts: Experts, convert: Callable[[Tensor], Tensor]) -> Experts:
    """The experts on the device, and unless quantised in the dtype, that `convert` gives."""
    probe = convert(experts.w13.data.new_empty(0))
    experts = experts.to(probe.device)
    if experts.format.quantized or probe.dtype == experts.format.dtype:
        return experts
    return experts.quantize(plain_format(probe.dtype))
