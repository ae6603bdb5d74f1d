"""Packs a call's launches once. Running them then allocates, and never waits for the GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flashinfer_moe.core import (
    Block,
    Call,
    Counts,
    Logits,
    Unfinalized,
    Work,
    checks,
    door,
)
from flashinfer_moe.core.call import tensors_of
from flashinfer_moe.core.errors import BadValue
from flashinfer_moe.jit import Chain, CompilerNotFoundError, Grid, Late, MissingJITCacheError
from flashinfer_moe.kernels.params import Fields
from flashinfer_moe.kernels.source import Variant
from flashinfer_moe.runtime import LIMIT_VARIABLE
from flashinfer_moe.runtime.cuda import loading, workspace
from flashinfer_moe.runtime.cuda.device import Device, device_of
from flashinfer_moe.runtime.cuda.launches import routing
from flashinfer_moe.runtime.cuda.plan import (
    BUFFER_ALIGNMENT,
    Batch,
    BlockShape,
    Chunk,
    Locate,
    Plan,
    Rows,
    offsets,
    rows_of,
)
from flashinfer_moe.runtime.cuda.shape import LayerShape, arch_refusal, check_runs
from flashinfer_moe.runtime.cuda.strategies import few_tokens, make_plan
from flashinfer_moe.runtime.cuda.tiles import Tactics

Chooser = Callable[[LayerShape, int, Device], Tactics | None]
"""Gives the tactics for a token count, or None for the defaults."""

_MOST_NUMBERED_SLOTS = 2**31 - 2**25  # in int32, with room for a routing block past the end
# A chain's addresses are the scratch memory's, up to three results', and then the arguments'.
_SCRATCH, _RESULTS, _ARGUMENTS = Late(0), [Late(1), Late(2), Late(3)], 4

_Allocation = tuple[tuple[int, ...], torch.dtype]
_Packable = tuple[Variant, Grid, Fields]


@dataclass(frozen=True)
class Prepared:
    """Runs any call that differs from the one prepared in its addresses alone."""

    chain: Chain | None  # None without tokens
    place: torch.device
    device: Device
    results: Sequence[_Allocation]
    wrap: Callable[[list[Tensor]], Any] | None = None  # of several results
    out: int | None = None  # among the arguments' tensors
    workspace: int | None = None
    scratch_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.chain.nbytes if self.chain else 0

    def __call__(self, tensors: Sequence[Tensor], addresses: list[int]) -> Any:
        late, results = [0, 0, 0, 0, *addresses], []
        for shape, dtype in self.results:
            results.append(result := torch.empty(*shape, dtype=dtype, device=self.place))
            late[len(results)] = result.data_ptr()
        if self.workspace is not None:
            late[0] = addresses[self.workspace] + -addresses[self.workspace] % BUFFER_ALIGNMENT
        elif self.scratch_bytes:  # torch keeps it from other streams until the kernels have run
            scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=self.place)
            late[0] = (start := scratch.data_ptr()) + -start % BUFFER_ALIGNMENT
        if self.chain:
            self.chain.queue(late, self.device.stream)
        if self.wrap:
            return self.wrap(results)
        return results[0] if self.out is None else tensors[self.out]


def prepare(call: Work, locate: Locate, choose: Chooser | None = None) -> Prepared:
    """Everything is checked, loaded and packed here, so that an error leaves no half result."""

    def among_all(tensor: Tensor) -> tuple[int, int]:
        index, offset = locate(tensor)
        return _ARGUMENTS + index, offset

    if isinstance(call, Logits):
        return _prepare_route(call, among_all)
    if isinstance(call, Block):
        return _prepare_block(call, among_all, choose)
    shape, tokens, place = LayerShape.of_call(call), call.tokens.count, call.experts.device
    check_runs(*shape.in_any_batch(call.experts))
    device, results, launches, scratch_bytes = device_of(place), _results(call, shape), [], 0
    if tokens:
        size = _chunk_tokens(call, shape)
        launches = list(_launches(call, among_all, shape, size, device, choose))
        scratch_bytes = workspace.needed_bytes(shape, size)
        if isinstance(call.choice, Counts):  # a large capacity would make unused buffers costly
            plan = _plan(call, shape, size, device, None)
            scratch_bytes = offsets(plan.buffers)[-1] + BUFFER_ALIGNMENT
    out, given = (None if t is None else locate(t)[0] for t in (call.out, call.workspace))
    chain, wrap = _chain(launches, device, call.dependent_launch), Unfinalized._make
    return Prepared(
        chain, place, device, results, None if call.finalize else wrap, out, given, scratch_bytes
    )


def declined(block: Block) -> Prepared:
    """It gives None, and leaves the block to be run part by part."""
    place = block.experts.device
    return Prepared(None, place, device_of(place), [], lambda results: None)


def run(call: Call, choose: Chooser | None = None) -> Any:
    """Prepares a call for one run."""
    named = tensors_of(call)
    tensors, places = list(named.values()), {id(t): i for i, t in enumerate(named.values())}
    prepared = prepare(call, lambda tensor: (places[id(tensor)], 0), choose)
    return prepared(tensors, [door.admit(name, tensor) for name, tensor in named.items()])


def _prepare_block(block: Block, locate: Locate, choose: Chooser | None) -> Prepared:
    x, shared = block.tokens.data, block.shared_expert
    logits = x.new_empty((len(x), len(block.router)), dtype=torch.float32)
    call = Call(block.tokens, block.experts, Logits(logits, block.routing), x.dtype)
    shape, device = LayerShape.of_call(call), device_of(x.device)
    gated = block.shared_gate is not None
    parts = BlockShape(LayerShape.of(shared, 1, x.dtype, device.arch) if shared else None, gated)
    check_runs(*shape.in_any_batch(block.experts))
    if shared and parts.shared:
        check_runs(*parts.shared.in_any_batch(shared))
    tactics = choose(shape, len(x), device) if choose and len(x) else None
    batch = Batch(shape, len(x), True, False, tactics, device.multiprocessors, parts)
    linear = [weights for weights in (block.router, block.shared_gate) if weights is not None]
    dense = all(weights.is_contiguous() and weights.data_ptr() % 16 == 0 for weights in linear)
    dense &= block.router_bias is None or block.router_bias.is_contiguous()
    if not (len(x) and dense and few_tokens.takes(batch)):
        return declined(block)

    def with_logits(tensor: Tensor) -> tuple[int, int]:
        return scratch["logits"] if tensor is logits else locate(tensor)

    door.admit("x", x, checks.STRIDE_ALIGNMENT)
    plan = few_tokens.plan(batch)
    *starts, end = offsets(plan.buffers)
    scratch = dict(zip(plan.buffers, map(_SCRATCH.plus, starts), strict=True))
    chunk = Chunk(call, with_logits, 0, scratch, Rows(_RESULTS[0], 2 * shape.hidden), block=block)
    try:
        chain = _chain([(variant, grid, of(chunk)) for variant, grid, of in plan.launches], device)
    except (MissingJITCacheError, CompilerNotFoundError):  # no wheel has every pair of formats
        return declined(block)
    results = _results(call, shape)
    return Prepared(chain, x.device, device, results, scratch_bytes=end + BUFFER_ALIGNMENT)


def _prepare_route(choice: Logits, locate: Locate) -> Prepared:
    place, tokens = choice.logits.device, len(choice.logits)
    device = device_of(place)
    if reason := arch_refusal(device.arch):
        raise ValueError(reason)
    results, launches = _slots(tokens, choice), []
    if tokens:
        launches = [routing.choice_alone(choice, locate, device.arch, *_RESULTS[:2])]
    return Prepared(_chain(launches, device), place, device, results, tuple)


def _results(call: Call, shape: LayerShape) -> list[_Allocation]:
    tokens = call.tokens.count
    if call.finalize:
        return [(call.out_shape, call.out_dtype)] if call.out is None else []
    return [((tokens * shape.slots, shape.hidden), call.out_dtype), *_slots(tokens, call.choice)]


def _slots(tokens: int, choice: Any) -> list[_Allocation]:
    """These results number the slots of a whole batch, which chunks cannot shorten."""
    checks.check_range("tokens * top_k", tokens * choice.slots, 0, _MOST_NUMBERED_SLOTS)
    return [((tokens, choice.slots), dtype) for dtype in (choice.weight_dtype, torch.int32)]


def _chunk_tokens(call: Call, shape: LayerShape) -> int:
    limit = workspace.default_limit() if call.workspace is None else len(call.workspace)
    if size := workspace.chunk_tokens(shape, call.tokens.count, limit):
        return size
    name = LIMIT_VARIABLE if call.workspace is None else "workspace"
    needed = workspace.needed_bytes(shape, 1)
    raise BadValue(name, f"gives {limit} bytes; expected at least one token's {needed}")


def _plan(
    call: Call, shape: LayerShape, tokens: int, device: Device, choose: Chooser | None
) -> Plan:
    likely, batched = call.likely_tokens(tokens), isinstance(call.choice, Counts)
    tactics = choose(shape, likely, device) if choose and not batched else None
    options = call.finalize, call.batch_invariant, tactics, device.multiprocessors
    batch = Batch(shape, tokens, *options, hooks=call.has_hooks, likely=likely)
    return make_plan(batch._replace(batched=batched, up_only=call.up_only))


def _launches(
    call: Call, locate: Locate, shape: LayerShape, size: int, device: Device, choose: Chooser | None
) -> Iterator[_Packable]:
    for name, tensor in (("x", call.tokens.data), ("out", call.out)):
        if tensor is not None:
            door.admit(name, tensor, checks.STRIDE_ALIGNMENT)
    out = Rows(_RESULTS[0], 2 * shape.hidden * (1 if call.finalize else shape.slots))
    results = [out if call.out is None else rows_of(call.out, locate), Rows(), Rows()]
    if not call.finalize:
        sizes = call.choice.weight_dtype.itemsize, 4
        results[1:] = map(Rows, _RESULTS[1:], (shape.slots * size for size in sizes))
    for first in range(0, call.tokens.count, size):
        plan = _plan(call, shape, min(size, call.tokens.count - first), device, choose)
        scratch = dict(zip(plan.buffers, map(_SCRATCH.plus, offsets(plan.buffers)), strict=False))
        rows, weights, row_of_slot = (rows.after(first) for rows in results)
        chunk = Chunk(call, locate, first, scratch, rows, weights.start, row_of_slot.start)
        yield from ((variant, grid, argument(chunk)) for variant, grid, argument in plan.launches)


def _chain(launches: list[_Packable], device: Device, dependent: bool = True) -> Chain | None:
    if not launches:
        return None
    arguments = [variant.params.pack(fields) for variant, _, fields in launches]
    kernels = loading.load((variant for variant, _, _ in launches), device)
    packed = [(kernels[v], grid, a) for (v, grid, _), a in zip(launches, arguments, strict=True)]
    return Chain(packed, dependent and device.dependent_launch)
