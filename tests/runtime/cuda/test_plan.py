"""Plans are pure functions of sizes, so their limits can be checked without a GPU."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flashinfer_moe.core import Format, Layout
from flashinfer_moe.kernels.gemm import Output
from flashinfer_moe.kernels.routing import (
    MAX_ROUTING_BLOCKS,
    Conversion,
    expert_bucket,
    route_threads,
)
from flashinfer_moe.runtime.cuda import (
    Batch,
    make_plan,
    refusal,
    tiles,
    variants_for_all_sizes,
    variants_for_layer,
)
from flashinfer_moe.runtime.cuda.launches.gemm import Projection
from flashinfer_moe.runtime.cuda.launches.operands import operands
from flashinfer_moe.runtime.cuda.launches.routing import Choosers
from flashinfer_moe.runtime.cuda.strategies import grouped
from tests.runtime.cuda.shapes import ARCH, layer_shape, layer_shapes, token_counts
from tests.support.plans import names_of, specs_of

seeded = settings(derandomize=True, database=None, deadline=None)


@settings(seeded, max_examples=300)
@given(layer_shapes(), token_counts)
def test_routing_covers_every_token_and_expert(shape, tokens):
    choosers, bucket = Choosers.of(tokens, shape.all_experts), expert_bucket(shape.all_experts)
    blocks, block_tokens = choosers[:2]
    assert (blocks - 1) * block_tokens < tokens <= blocks * block_tokens
    assert blocks <= min(tokens, MAX_ROUTING_BLOCKS)
    assert bucket >= shape.all_experts
    route, second, *_ = grouped.plan(Batch(shape, tokens)).launches
    assert route.grid.threads % 32 == 0
    assert route.grid.threads <= route_threads(bucket)
    if second.variant.entry != "sort":
        assert route.grid.threads >= shape.experts
        assert tokens * shape.slots <= 1024  # the placements that fit in shared memory


@settings(seeded, max_examples=500)
@given(layer_shapes(), token_counts)
def test_every_tactic_fits_the_multiprocessor(shape, tokens):
    shared_kib = {"sm_80": 164, "sm_90a": 228, "sm_100a": 228, "sm_103a": 228}.get(shape.arch, 100)
    repacked = shape.up_layout.swizzled_scales or not shape.format.group_size
    ups, downs = tiles.candidates(shape, tokens)
    for is_up, tactics in ((True, ups), (False, downs)):
        for tactic in tactics:
            step = Projection.of(Batch(shape, tokens), tactic, is_up=is_up)
            tile = step.gemm.tile
            # Two blocks of 256 rows have as many bytes in two stages as two of 128 have in four.
            deep = shape.arch == ARCH and repacked and tile.resident * tile.rows <= 256
            assert step.gemm.stages >= (3 if deep else 2)
            assert tile.resident * (step.gemm.shared_bytes + 1024) <= shared_kib * 1024
            assert tile.resident * tile.threads <= 1536 or shared_kib > 100
            blocks, _, cluster, *_ = step.grid
            assert 0 < blocks <= 132 * tile.resident
            assert blocks % cluster == 0


@settings(seeded, max_examples=40)
@given(layer_shapes(), token_counts, st.integers(16, 200))
def test_warm_up_and_wheels_hold_what_any_batch_launches(shape, tokens, multiprocessors):
    launched = {s.name for s in specs_of(shape, tokens, multiprocessors=multiprocessors).values()}
    assert launched <= names_of(variants_for_layer(shape, 2 * tokens))
    assert launched <= names_of(variants_for_all_sizes(shape))


@pytest.mark.parametrize(
    ("format", "sizes", "tokens"),
    [
        ("bf16", (1024, 512, 32, 8), 2),
        ("mxint4", (4096, 256, 128, 8), 1),
        ("fp8_block", (7168, 256, 64, 4), 1024),
    ],
)
def test_warm_up_and_wheels_serve_a_card_of_any_size(format, sizes, tokens):
    """Each of these launches other kernels on an H20 than on an H100."""
    shape = layer_shape(format, sizes=sizes)
    by_card = {
        count: names_of(make_plan(Batch(shape, tokens, multiprocessors=count)).variants)
        for count in (16, 58, 78, 108, 114, 132, 170)
    }
    assert by_card[78] != by_card[132]
    assert set().union(*by_card.values()) <= names_of(variants_for_layer(shape, tokens))


def test_no_tokens_need_no_gemm():
    assert names_of(variants_for_layer(layer_shape(), 0)) == {"route_sm90a_e128"}


@pytest.mark.parametrize(
    ("shape", "conversion", "output", "requantize"),
    [
        (layer_shape("bf16"), "NONE", "BF16", "NONE"),
        (layer_shape("fp16"), "NONE", "FP16", "NONE"),
        (layer_shape("nvfp4"), "DEQUANT_ORDER", "BF16", "NONE"),
        (layer_shape("fp8_block"), "BLOCK_FP8", "BLOCK_FP8", "NONE"),
        (layer_shape("fp8_channel"), "TOKEN_FP8", "BF16", "TOKEN_FP8"),
        (layer_shape("fp8_tensor", static_scales=True), "STATIC_FP8", "STATIC_FP8", "NONE"),
        (
            layer_shape("fp8_tensor", quantized_tokens=Format.FP8_TENSOR, folded=True),
            "NONE",
            "STATIC_FP8",
            "NONE",
        ),
    ],
)
def test_where_activations_are_converted(shape, conversion, output, requantize):
    found = operands(shape, tiles.choose_tactics(shape, 64 << 10)[0].tile)
    assert found == (Conversion[conversion], Output[output], Conversion[requantize])


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        (layer_shape(arch="sm_75"), "the architecture is sm_75.*sm_80"),
        (layer_shape("nvfp4", w4a4=True), "4-bit activations need an SM12x"),
        (layer_shape("fp32"), "fp32"),
        (layer_shape(sizes=(2048, 228, 8, 2)), "intermediate size is 228.*multiple of 8"),
        (layer_shape("fp8_block", sizes=(2056, 256, 8, 2)), "hidden size is 2056.*of 16"),
        (layer_shape("nvfp4", sizes=(2688, 232, 8, 2)), "size is 232.*multiple of 16"),
        (layer_shape("nvfp4", sizes=(464, 256, 8, 2)), "hidden size is 464.*multiple of 32"),
        (layer_shape("nvfp4", sizes=(256, 48, 8, 2), arch="sm_120a", w4a4=True), "48.*of 32"),
        (layer_shape(sizes=(1 << 18, 256, 8, 2)), "up to 131072"),
        (layer_shape(sizes=(256, 48, 8, 2), up_layout=Layout(shuffle=32)), "shuffle, 32"),
    ],
)
def test_refusals_give_their_reason(shape, reason):
    assert re.search(reason, refusal(shape))
