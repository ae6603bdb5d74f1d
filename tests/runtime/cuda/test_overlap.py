"""Kernels that run side by side give the bits of kernels that wait for each other."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings

import flashinfer_moe as fm
from flashinfer_moe.core import Call, Logits, Tokens
from flashinfer_moe.kernels.routing import MAX_GEMM_LAUNCHES
from flashinfer_moe.runtime import cuda
from flashinfer_moe.runtime.cuda import Batch, prepared, tiles
from flashinfer_moe.runtime.cuda.launches.operands import input_buffer, input_rows
from flashinfer_moe.runtime.cuda.strategies import grouped
from tests.runtime.cuda.shapes import layer_shape, layer_shapes, token_counts
from tests.support.compare import assert_same_bits
from tests.support.layers import random_experts, random_inputs

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
DEEPSEEK_SHARD, NARROW = (7168, 256, 256, 8), (2048, 256, 160, 8)
PRESORTED, PRESORTED_SLABS = (2048, 2048, 16, 8), (7168, 1024, 4, 2)


@seeded
@given(layer_shapes(), token_counts)
def test_an_early_down_gemm_overwrites_nothing_that_the_up_gemm_reads(shape, tokens):
    up, down = grouped.projections(Batch(shape, tokens))
    tile = up.gemm.tile
    if grouped.gemms_overlap(up, down) and input_buffer(shape, tokens, tile) == "results":
        chunk = mock.Mock(scratch={"results": None})
        assert down.in_place
        assert input_rows(chunk, shape, tokens, tile).stride == 2 * shape.hidden


@seeded
@given(layer_shapes(), token_counts)
def test_slabs_are_whole_tiles_and_each_has_a_counter(shape, tokens):
    slabs, tile = grouped.slabs(Batch(shape, tokens)), tiles.choose_tactics(shape, tokens)[1].tile
    assert [column for slab in slabs for column in slab] == list(range(shape.hidden))
    assert all(slab.start % tile.rows == 0 for slab in slabs)
    assert 1 + len(slabs) <= MAX_GEMM_LAUNCHES


@pytest.mark.parametrize(
    ("sizes", "tokens", "overlaps", "slabs"),
    [
        ((2048, 768, 128, 8), 1, False, 1),
        ((2048, 768, 128, 8), 512, True, 1),
        ((2048, 768, 128, 8), 2048, True, 1),
        ((2048, 768, 128, 8), 16384, False, 1),
        (PRESORTED, 2500, True, 1),
        (PRESORTED_SLABS, 1280, True, 2),
        (DEEPSEEK_SHARD, 512, True, 2),
        (DEEPSEEK_SHARD, 16384, False, 1),
    ],
)
def test_when_kernels_interleave(sizes, tokens, overlaps, slabs):
    batch = Batch(layer_shape("fp8_block", sizes=sizes), tokens)
    assert grouped.gemms_overlap(*grouped.projections(batch)) == overlaps
    assert len(grouped.slabs(batch)) == slabs


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "tokens", "sizes", "finalize"),
    [
        *itertools.product(["bf16", "fp8_block", "nvfp4"], [40, 1500], [NARROW], [True]),
        ("fp8_block", 900, NARROW, True),
        ("fp8_block", 4000, NARROW, True),
        ("fp8_channel", 4000, NARROW, True),
        ("nvfp4", 4000, NARROW, False),
        *itertools.product(["bf16", "fp8_block"], [2500], [PRESORTED], [True, False]),
        ("fp8_block", 1280, PRESORTED_SLABS, True),
        ("fp8_channel", 600, PRESORTED, True),
    ],
)
def test_a_graph_of_calls_that_share_their_scratch_memory(format, tokens, sizes, finalize):
    """Only a graph launches closely enough, and only differing calls show a stale row."""
    (hidden, size, count, top_k), batch = sizes, Batch(layer_shape(format, sizes=sizes), tokens)
    assert grouped.projections(batch)[1].in_place == (sizes != NARROW)
    experts = random_experts(format, device="cuda", experts=count, hidden=hidden, intermediate=size)
    routing = fm.Routing(top_k)
    scratch = torch.empty(
        fm.workspace_size(experts, routing, tokens), dtype=torch.uint8, device="cuda"
    )
    calls = [
        Call(
            Tokens(x),
            experts,
            Logits(logits, routing),
            x.dtype,
            workspace=scratch,
            finalize=finalize,
        )
        for x, logits in (random_inputs(tokens, experts) for _ in range(4))
    ]

    def run(call):
        return cuda.run(call) if finalize else cuda.run(call).rows

    in_turn = {
        "ends_expert_by_expert": lambda *_: False,
        "_is_in_place": lambda *_: False,
        "slabs": lambda b: [range(b.shape.hidden)],
    }
    with (
        mock.patch.multiple(grouped, **in_turn),
        mock.patch.object(prepared, "make_plan", cuda.make_plan.__wrapped__),
    ):
        expected = [run(replace(call, dependent_launch=False)) for call in calls]
    assert not torch.equal(*expected[:2])

    run(calls[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [run(call) for call in calls]
    for _ in range(50):
        graph.replay()
        for result, wanted in zip(results, expected, strict=True):
            assert_same_bits(result, wanted)
