"""Many tokens of narrow block-FP8 experts, whose results would cost more than their weights.

It is the grouped chain as far as the up GEMM. Its down GEMM sums the results while L2 has them, for
one span of tokens at a time.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from flashinfer_moe.core import Precision, ceil_div
from flashinfer_moe.jit import Grid
from flashinfer_moe.kernels import summing as kernels
from flashinfer_moe.kernels.hardware import WGMMA, hardware
from flashinfer_moe.kernels.params import Fields
from flashinfer_moe.kernels.routing import SORT_THREADS
from flashinfer_moe.kernels.summing import TILE
from flashinfer_moe.runtime.cuda.launches import gemm, routing
from flashinfer_moe.runtime.cuda.launches.operands import operands
from flashinfer_moe.runtime.cuda.plan import LARGEST_CARD, Batch, Buffers, Chunk, Launch, Plan
from flashinfer_moe.runtime.cuda.shape import LayerShape
from flashinfer_moe.runtime.cuda.strategies import grouped
from flashinfer_moe.runtime.cuda.tiles import Tactic

_MOST_SPANS = 16
_COUNTER_BYTES = 128  # a line each, since all summers poll it
_MOST_POLLS = 256  # some 0.2 ms, where a slab takes 5 us
_FIRST_SPAN_MEAN, _LATER_SPAN_MEAN = 48, 100  # tokens of an expert that make a span worth it


class Spans(NamedTuple):
    """A span is the tokens of some of the sort's blocks."""

    number: int
    blocks: int
    tokens: int
    most_tiles: int

    @classmethod
    def of(cls, batch: Batch) -> "Spans":
        shape, room = batch.shape, kernels.BLOCK_TOKENS * batch.multiprocessors
        choosers = routing.Choosers.of(batch.tokens, shape.all_experts)
        fewest = ceil_div(choosers.blocks, max(room // choosers.block_tokens, 1))
        blocks = ceil_div(choosers.blocks, fewest)
        tokens = blocks * choosers.block_tokens
        return cls(fewest, blocks, tokens, shape.experts + tokens * shape.slots // TILE.tokens)


def takes(batch: Batch) -> bool:
    return batch.tactics is None and can_run(batch) and _pays(batch)


def takes_on_some_card(batch: Batch) -> bool:
    """False only if no card would give it this batch, or a smaller one."""
    return _is_worth(batch, spans=1) and can_run(batch._replace(multiprocessors=LARGEST_CARD))


def can_run(batch: Batch) -> bool:
    shape, spans = batch.shape, Spans.of(batch)
    return (
        _has_sizes(shape)
        and shape.precision is Precision.FP8_BLOCK
        and hardware(shape.arch).family is WGMMA
        and batch.finalize
        and not (batch.invariant or batch.hooks)
        and batch.tokens > routing.ONE_BLOCK_TOKENS
        and spans.number <= _MOST_SPANS
        and spans.tokens <= kernels.BLOCK_TOKENS * batch.multiprocessors
        and spans.most_tiles <= kernels.BLOCK_TILES * batch.multiprocessors
    )


def plan(batch: Batch) -> Plan:
    shape, spans, (up, _) = batch.shape, Spans.of(batch), grouped.projections(batch)
    down = gemm.Projection.of(batch, Tactic(TILE), is_up=False)
    route, sort = routing.route_and_sort(up, down)
    requantize, columns = operands(shape, up.gemm.tile).requantize, range(shape.hidden)

    def sort_argument(chunk: Chunk) -> Fields:
        return {**sort.argument(chunk), "spans": _spans(chunk, batch)}

    def argument(chunk: Chunk) -> Fields:
        return {
            "gemm": gemm.down_argument(chunk, down, False, requantize, columns, 0),
            "sum": routing.finalize(batch, columns).argument(chunk),
            "spans": _spans(chunk, batch),
            "slabs_summed": chunk.scratch["slabs_summed"],
            "most_polls": _MOST_POLLS,
        }

    summing, finish = kernels.gen_summing_modules(shape.dtype, down.gemm.shuffle, shape.arch)
    grid = Grid(batch.multiprocessors, kernels.THREADS, rows=spans.number)
    launches = [
        route,
        sort._replace(argument=sort_argument),
        *grouped.up_launches(up, overlaps=False),
        Launch(summing, grid, argument),
        Launch(finish, grid._replace(threads=kernels.FINISH_THREADS), argument),
    ]
    return Plan(launches, buffers(shape, batch.tokens))


def buffers(shape: LayerShape, tokens: int) -> Buffers:
    if not _has_sizes(shape):
        return {}
    # The last span has room for as many tokens as the others.
    tiles = _MOST_SPANS * shape.experts + 2 * tokens * shape.slots // TILE.tokens
    return {
        **grouped.buffers(shape, tokens),
        "span_tiles": 8 * tiles,
        "span_tile_counts": 4 * _MOST_SPANS,
        "unfinished": _MOST_SPANS * shape.hidden // TILE.rows * _COUNTER_BYTES,
        "slabs_summed": 4 * tokens,
    }


def plans_for_all_sizes(shape: LayerShape) -> Iterator[Plan]:
    narrow = replace(shape, hidden=1024, intermediate=256, experts=8, routed_experts=None, slots=1)
    if can_run(batch := Batch(narrow, 4096)):
        yield plan(batch)


def _has_sizes(shape: LayerShape) -> bool:
    return (
        shape.format.tiled
        and shape.intermediate <= kernels.MOST_DEPTH
        and shape.hidden % TILE.rows == 0
        and shape.slots <= kernels.MOST_SLOTS
        and shape.experts <= SORT_THREADS
    )


def _pays(batch: Batch) -> bool:
    """A span needs a tile of rows for most multiprocessors."""
    spans = Spans.of(batch).number
    tiles = max(batch.shape.experts, batch.likely_rows / spans / TILE.tokens)
    return _is_worth(batch, spans) and tiles >= 0.75 * batch.multiprocessors


def _is_worth(batch: Batch, spans: int) -> bool:
    """Each span reads the weights again, to spare results that L2 could not keep."""
    mean = batch.shape.mean_load(batch.likely_tokens)
    return (
        mean >= _FIRST_SPAN_MEAN + _LATER_SPAN_MEAN * (spans - 1)
        and 2 * batch.likely_rows * batch.shape.hidden > WGMMA.slab_bytes
    )


def _spans(chunk: Chunk, batch: Batch) -> Fields:
    spans, at = Spans.of(batch), chunk.scratch
    return {
        "tiles": at["span_tiles"],
        "tile_counts": at["span_tile_counts"],
        "unfinished": at["unfinished"],
        "blocks": spans.blocks,
        "tokens": spans.tokens,
        "tile_stride": spans.most_tiles,
        "slabs": batch.shape.hidden // TILE.rows,
        "counter_stride": _COUNTER_BYTES // 4,
        "storers": batch.multiprocessors,
    }
