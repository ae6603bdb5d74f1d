"""Allocates a call's memory and launches its kernels, with no synchronisation."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from flashinfer_moe.backends.cuda import workspace
from flashinfer_moe.backends.cuda.arguments import Chunk, choice_only_params
from flashinfer_moe.backends.cuda.device import Device, aligned_address, device_of
from flashinfer_moe.backends.cuda.plan import Plan, RoutePlan, make_plan, plan_route
from flashinfer_moe.backends.cuda.shape import LayerShape, arch_refusal, refusal
from flashinfer_moe.backends.cuda.variants import plans_for_layer, specs_for_layer
from flashinfer_moe.jit import Kernel, build_jit_specs
from flashinfer_moe.kernels import routing as kernels
from flashinfer_moe.model import (
    Call,
    ExpertSet,
    Logits,
    Routing,
    Unfinalized,
    ceil_div,
    round_up,
)


@dataclass(frozen=True)
class _Step:
    """A loaded kernel and its grid."""

    kernel: Kernel
    blocks: int
    threads: int
    cluster: int = 1


def run(call: Call) -> Tensor | Unfinalized:
    x, choice = call.tokens, call.choice
    place, tokens = x.data.device, x.count
    device = device_of(place)
    routed = choice.logits.shape[1] if isinstance(choice, Logits) else None
    quantized = x.format if x.format.quantized else None
    shape = LayerShape.of(call.experts, choice.slots, call.out_dtype, routed, quantized)
    _check_runs(shape, device.arch)
    result = _new_result(call, shape)
    if tokens == 0:
        return result

    aligned_address("x", x.data)
    scratch, size = _scratch(call, shape)
    start = round_up(scratch.data_ptr(), workspace.ALIGNMENT)
    # Everything is packed before anything is launched, so that an error leaves no half result.
    launches = [
        launch
        for first in range(0, tokens, size)
        for launch in _launches(
            call, shape, device, first, min(size, tokens - first), start, result
        )
    ]
    stream, dependent = device.stream, call.dependent_launch
    for step, params in launches:
        step.kernel.launch(
            step.blocks, step.threads, stream, params, cluster=step.cluster, dependent=dependent
        )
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


def warmup(experts: ExpertSet, routing: Routing, max_tokens: int, dtype: torch.dtype) -> None:
    device = device_of(experts.device)
    shapes = _shapes_to_warm(experts, routing, dtype)
    _check_runs(shapes[0], device.arch)
    build_jit_specs(
        spec for shape in shapes for spec in specs_for_layer(shape, device.arch, max_tokens)
    )
    for shape in shapes:
        _load_route(1, shape.all_experts, device)
        for plan in plans_for_layer(shape, max_tokens):
            _load_kernels(plan, device)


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


@functools.lru_cache(maxsize=1024)
def _check_runs(shape: LayerShape, arch: str) -> None:
    if reason := refusal(shape, arch):
        raise ValueError(reason)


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


def _scratch(call: Call, shape: LayerShape) -> tuple[Tensor, int]:
    """The scratch memory, and the tokens of one chunk."""
    x, given = call.tokens.data, call.workspace
    limit = workspace.default_limit() if given is None else given.shape[0]
    size = workspace.chunk_tokens(shape, x.shape[0], limit)
    if size == 0:
        name = workspace.LIMIT_VARIABLE if given is None else "workspace"
        needed = workspace.needed_bytes(shape, 1)
        raise ValueError(f"{name} gives {limit} bytes; expected at least one token's {needed}")
    if given is not None:
        return given, size
    return x.new_empty(workspace.needed_bytes(shape, size), dtype=torch.uint8), size


def _launches(
    call: Call,
    shape: LayerShape,
    device: Device,
    first: int,
    tokens: int,
    scratch: int,
    result: Tensor | Unfinalized,
) -> list[tuple[_Step, bytes]]:
    plan, offsets, steps = _load(shape, tokens, device)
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
    shape: LayerShape, tokens: int, device: Device
) -> tuple[Plan, workspace.Offsets, dict[str, _Step]]:
    plan = make_plan(shape, tokens)
    route, slots = plan.route, tokens * shape.slots
    requantize_warps = slots * kernels.conversion_warps(plan.requantize, shape.intermediate)
    finalize_warps = tokens * ceil_div(shape.hidden, kernels.FINALIZE_WARP_COLUMNS)
    grids: dict[str, tuple[int, ...]] = {
        "route": (route.blocks + route.conversion_blocks, route.threads),
        "sort": (route.blocks, kernels.SORT_THREADS),
        "up": plan.up.grid(device.multiprocessors),
        "requantize": _grid_of_warps(requantize_warps, kernels.REQUANTIZE_THREADS),
        "down": plan.down.grid(device.multiprocessors),
        "finalize": _grid_of_warps(finalize_warps, kernels.FINALIZE_THREADS),
    }
    steps = {
        name: _Step(kernel, *grids[name]) for name, kernel in _load_kernels(plan, device).items()
    }
    return plan, workspace.lay_out(shape, tokens), steps


def _grid_of_warps(warps: int, threads: int) -> tuple[int, int]:
    return ceil_div(32 * warps, threads), threads


def _load_kernels(plan: Plan, device: Device) -> dict[str, Kernel]:
    specs = plan.specs(device.arch)
    build_jit_specs(specs.values())
    gemms = {"up": plan.up.gemm, "down": plan.down.gemm}
    return {
        name: spec.build_and_load().kernel("gemm", device.number, gemms[name].shared_bytes)
        if name in gemms
        else spec.build_and_load().kernel(name, device.number)
        for name, spec in specs.items()
    }


@functools.lru_cache(maxsize=4096)
def _load_route(tokens: int, experts: int, device: Device) -> tuple[RoutePlan, Kernel]:
    plan = plan_route(tokens, experts)
    return plan, plan.spec(device.arch).build_and_load().kernel("route", device.number)
