"""Allocates a call's memory and launches its kernels, with no synchronisation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from flashinfer_moe.backends.cuda import loading, workspace
from flashinfer_moe.backends.cuda.arguments import Chunk, choice_only_params
from flashinfer_moe.backends.cuda.device import Device, aligned_address, device_of
from flashinfer_moe.backends.cuda.loading import Step
from flashinfer_moe.backends.cuda.plan import Plan, RoutePlan, make_plan, plan_route
from flashinfer_moe.backends.cuda.shape import LayerShape, arch_refusal, refusal
from flashinfer_moe.backends.cuda.tiles import Tactic
from flashinfer_moe.backends.cuda.variants import plans_for_layer, specs_for_layer
from flashinfer_moe.jit import Kernel
from flashinfer_moe.kernels import routing as kernels
from flashinfer_moe.model import Call, ExpertSet, Logits, Routing, Unfinalized, round_up

Tactics = tuple[Tactic, Tactic]
Chooser = Callable[[LayerShape, int, Device], Tactics | None]
"""Gives the tactics for a token count, or None for the defaults. Its answers are cached."""


class _Program(NamedTuple):
    """What runs a chunk of one size."""

    plan: Plan
    offsets: workspace.Offsets
    steps: dict[str, Step]


class _Batch(NamedTuple):
    """All that a call needs besides its tensors."""

    chunk_tokens: int
    scratch_bytes: int
    programs: dict[int, _Program]  # by size: the last chunk may be shorter


def run(call: Call, choose: Chooser | None = None) -> Tensor | Unfinalized:
    x, scratch = call.tokens.data, call.workspace
    shape, tokens, device = shape_of(call), x.shape[0], device_of(x.device)
    if tokens == 0:
        check_runs(shape, device.arch)
        return _new_result(call, shape)
    aligned_address("x", x)
    owned = scratch is None
    limit = workspace.default_limit() if scratch is None else scratch.shape[0]
    size, scratch_bytes, programs = _load(shape, tokens, device, limit, owned, choose)
    result = _new_result(call, shape)
    if scratch is None:
        scratch = x.new_empty(scratch_bytes, dtype=torch.uint8)

    start = round_up(scratch.data_ptr(), workspace.ALIGNMENT)
    # Everything is packed before anything is launched, so that an error leaves no half result.
    launches = []
    for first in range(0, tokens, size):
        count = min(size, tokens - first)
        launches += _launches(call, programs[count], first, count, start, result)
    stream, dependent = device.stream, call.dependent_launch
    for (kernel, blocks, threads, cluster), params in launches:
        kernel.launch(blocks, threads, stream, params, cluster=cluster, dependent=dependent)
    return result


def route(choice: Logits) -> tuple[Tensor, Tensor]:
    logits = choice.logits
    device = device_of(logits.device)
    if reason := arch_refusal(device.arch):
        raise ValueError(reason)
    tokens, experts = logits.shape
    weights = logits.new_empty((tokens, choice.slots), dtype=choice.routing.weight_dtype)
    ids = logits.new_empty((tokens, choice.slots), dtype=torch.int32)
    if tokens:
        plan, kernel = _load_route(tokens, experts, device)
        params = choice_only_params(choice, plan, weights, ids)
        kernel.launch(plan.blocks, plan.threads, device.stream, params)
        if choice.ids_out is not None:
            choice.ids_out[:tokens] = ids
    return weights, ids


def workspace_size(experts: ExpertSet, slots: int, tokens: int) -> int:
    return workspace.needed_bytes(LayerShape.of(experts, slots, torch.bfloat16), tokens)


def warmup(
    experts: ExpertSet,
    routing: Routing,
    max_tokens: int,
    dtype: torch.dtype,
    tuned: Iterable[Plan] = (),
) -> None:
    device = device_of(experts.device)
    shapes = _shapes_to_warm(experts, routing, dtype)
    check_runs(shapes[0], device.arch)
    tuned = list(tuned)
    specs = [spec for shape in shapes for spec in specs_for_layer(shape, device.arch, max_tokens)]
    specs += [spec for plan in tuned for spec in plan.specs(device.arch).values()]
    loading.build_missing(specs, device)
    for shape in shapes:
        _load_route(1, shape.all_experts, device)
        for plan in plans_for_layer(shape, max_tokens):
            loading.load_plan(plan, device)
    for plan in tuned:
        loading.load_plan(plan, device)


def shape_of(call: Call) -> LayerShape:
    choice, format = call.choice, call.tokens.format
    routed = choice.logits.shape[1] if isinstance(choice, Logits) else None
    quantized = format if format.quantized else None
    return LayerShape.of(call.experts, choice.slots, call.out_dtype, routed, quantized)


def check_runs(shape: LayerShape, arch: str) -> None:
    if reason := refusal(shape, arch):
        raise ValueError(reason)


def _shapes_to_warm(experts: ExpertSet, routing: Routing, dtype: torch.dtype) -> list[LayerShape]:
    """These experts may be a part of a larger layer, whose size shows only in a bias or a map."""
    least = experts.first_expert + experts.num_experts - routing.shared_experts
    if routing.bias is not None:
        sizes = [routing.bias.shape[0]]
    elif experts.expert_map is not None:
        sizes = [experts.expert_map.shape[0] - routing.shared_experts]
    else:
        sizes = [max(least, 1), *(size for size in kernels.EXPERT_BUCKETS if size > least)]
    return [LayerShape.of(experts, routing.slots, dtype, size) for size in (None, *sizes)]


def _new_result(call: Call, shape: LayerShape) -> Tensor | Unfinalized:
    x, choice = call.tokens.data, call.choice
    tokens = x.shape[0]
    if call.out is not None:
        aligned_address("out", call.out)
        return call.out
    if call.finalize:
        return x.new_empty((tokens, shape.hidden), dtype=call.out_dtype)
    dtype = choice.routing.weight_dtype if isinstance(choice, Logits) else choice.weight_dtype
    return Unfinalized(
        x.new_empty((tokens * shape.slots, shape.hidden), dtype=call.out_dtype),
        x.new_empty((tokens, shape.slots), dtype=dtype),
        x.new_empty((tokens, shape.slots), dtype=torch.int32),
    )


def _launches(
    call: Call,
    program: _Program,
    first: int,
    tokens: int,
    scratch: int,
    result: Tensor | Unfinalized,
) -> list[tuple[Step, bytes]]:
    plan, offsets, steps = program
    shape = plan.shape
    at = workspace.Offsets(*[scratch + offset for offset in offsets])
    if isinstance(result, Unfinalized):
        rows = result.rows.data_ptr() + first * shape.slots * 2 * shape.hidden
        row_of_slot = result.row_of_slot.data_ptr() + first * shape.slots * 4
        chunk, weights = Chunk(call, plan, first, tokens, at, rows, row_of_slot), result.weights
    else:
        chunk, weights = Chunk(call, plan, first, tokens, at, at.results, at.row_of_slot), None

    route_params = chunk.route_params(weights)
    launches = [(steps["route"], route_params)]
    if "sort" in steps:
        launches.append((steps["sort"], route_params))
    launches.append((steps["up"], chunk.up_params()))
    if "requantize" in steps:
        launches.append((steps["requantize"], chunk.requantize_params()))
    launches.append((steps["down"], chunk.down_params()))
    if not isinstance(result, Unfinalized):
        launches.append((steps["finalize"], chunk.finalize_params(result)))
    return launches


@functools.lru_cache(maxsize=4096)
def _load(
    shape: LayerShape, tokens: int, device: Device, limit: int, owned: bool, choose: Chooser | None
) -> _Batch:
    """One cache for everything, as hashing and comparing a shape takes microseconds."""
    check_runs(shape, device.arch)
    size = workspace.chunk_tokens(shape, tokens, limit)
    if size == 0:
        name = workspace.LIMIT_VARIABLE if owned else "workspace"
        needed = workspace.needed_bytes(shape, 1)
        raise ValueError(f"{name} gives {limit} bytes; expected at least one token's {needed}")
    programs = {}
    for count in {size, tokens % size or size}:
        plan = make_plan(shape, count, choose(shape, count, device) if choose else None)
        steps = loading.load_steps(plan, count, device)
        programs[count] = _Program(plan, workspace.lay_out(shape, count), steps)
    return _Batch(size, workspace.needed_bytes(shape, size), programs)


@functools.lru_cache(maxsize=4096)
def _load_route(tokens: int, experts: int, device: Device) -> tuple[RoutePlan, Kernel]:
    plan = plan_route(tokens, experts)
    return plan, loading.load_kernel(plan.spec(device.arch), "route", device)
