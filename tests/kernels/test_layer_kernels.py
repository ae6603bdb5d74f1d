"""A sample of the layer's kernels really compiles, with no spills and no serialised MMAs."""

from dataclasses import replace

import pytest

from flashinfer_moe.core import ActivationKind, Format, GateOrder, Layout
from flashinfer_moe.core.formats import InputDtype
from flashinfer_moe.core.groups import Groups
from flashinfer_moe.runtime.cuda import variants_for_all_sizes, variants_for_block
from tests.runtime.cuda.shapes import FORMATS, layer_shape
from tests.support.compiling import assert_compile_cleanly
from tests.support.plans import specs_of

SHUFFLED = Layout(GateOrder.UP_GATE_INTERLEAVED, shuffle=32)


def narrowest_and_widest(shape):
    return [spec for tokens in (8, 16384) for spec in specs_of(shape, tokens).values()]


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "nvfp4"])
def test_every_default_tile_of_each_main_loop(format):
    assert_compile_cleanly(v.spec for v in variants_for_all_sizes(layer_shape(format)))


@pytest.mark.parametrize("format", FORMATS)
def test_each_format(format):
    shape = layer_shape(format, "relu2", static_scales=format is Format.FP8_TENSOR)
    assert_compile_cleanly([*narrowest_and_widest(shape), *specs_of(shape, 1).values()])


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "nvfp4"])
def test_the_widest_tile_with_hooks(format):
    assert_compile_cleanly([specs_of(layer_shape(format), 16384, hooks=True)["up"]])


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4", "fp8_block"])
def test_the_other_input_dtype(format):
    shape = layer_shape(format, input_dtype=Format(format).other_input_dtype)
    assert_compile_cleanly(specs_of(shape, 16384).values())


@pytest.mark.parametrize("format", ["fp8_block", "fp8_channel", "nvfp4"])
def test_a_block_with_a_shared_expert(format):
    shape, shared = (layer_shape(format, sizes=(7168, 256, *rest)) for rest in ((256, 8), (1, 1)))
    assert_compile_cleanly(v.spec for v in variants_for_block(shape, shared))


@pytest.mark.parametrize("format", ["mxint4", "int4", "mxfp4"])
def test_the_down_kernels_of_a_narrow_shard(format):
    shape = layer_shape(format, sizes=(7168, 256, 384, 8))
    specs = [specs_of(shape, 1)["gemv_down"], *(specs_of(shape, n)["down"] for n in (8, 512))]
    ends = "short_to_bf16", "n8_w2b2r2s4", "n24_w2b2r2s4"
    assert all(spec.name.endswith(end) for spec, end in zip(specs, ends, strict=True))
    assert_compile_cleanly(specs)


def test_w4a8_with_a_zero_point_for_every_32_weights():
    groups = dict.fromkeys(("up_groups", "down_groups"), Groups(32, zero_points=True))
    shape = layer_shape("int4", input_dtype=InputDtype.FP8, **groups)
    assert_compile_cleanly(specs_of(shape, 1).values())


@pytest.mark.parametrize("activation", ActivationKind)
def test_each_activation(activation):
    assert_compile_cleanly(specs_of(layer_shape("bf16", activation), 8).values())


@pytest.mark.parametrize(
    ("format", "layout"),
    [
        ("bf16", SHUFFLED),
        ("fp8_block", Layout(GateOrder.UP_GATE, shuffle=16)),
        ("nvfp4", Layout()),
        ("nvfp4", replace(SHUFFLED, swizzled_scales=True)),
        ("mxfp4", Layout(GateOrder.UP_GATE, hopper_interleaved=True)),
    ],
)
def test_foreign_layouts(format, layout):
    down = replace(layout, gate_order=GateOrder.GATE_UP)
    assert_compile_cleanly(
        narrowest_and_widest(layer_shape(format, up_layout=layout, down_layout=down))
    )
