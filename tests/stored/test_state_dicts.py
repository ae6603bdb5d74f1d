"""State dicts that a release saved load in every later one.

The file holds a layer in each format as version 1 saved it, tokens, and that version's results.
Never write it again: a new version gets a file of its own, and a migration from this one.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import flashinfer_moe as fm
from tests.support.compare import assert_close_per_token
from tests.support.layers import STATIC_SCALES, random_experts

VERSION_1 = Path(__file__).with_name("state_dicts_v1.safetensors")
FORMATS = ["bf16", "fp8_tensor", "fp8_channel", "fp8_block", "mxfp8", "nvfp4", "mxfp4", "mxint4"]
HIDDEN = 64


def new_layer(format):
    options = {"hidden": HIDDEN, "intermediate": 32, "bias": torch.bfloat16}
    options["input_scales"] = STATIC_SCALES if format == "fp8_tensor" else None
    return fm.MoELayer(
        nn.Linear(HIDDEN, 2),
        random_experts(format, experts=2, **options).repack(),
        fm.Routing(2, "sigmoid", bias=torch.randn(2) / 10),
        shared_expert=random_experts(format, experts=1, **options).repack(),
        shared_gate=nn.Linear(HIDDEN, 1),
    ).requires_grad_(False)


@pytest.mark.parametrize("format", FORMATS)
def test_version_1_loads_and_gives_its_results(format):
    stored, layer = load_file(VERSION_1), new_layer(format)
    tokens, expected = stored["tokens"], stored[f"results.{format}"]
    with pytest.raises(AssertionError):
        assert_close_per_token(layer(tokens), expected, 0.01)

    prefix = f"{format}."
    layer.load_state_dict(
        {key.removeprefix(prefix): saved for key, saved in stored.items() if key.startswith(prefix)}
    )
    assert_close_per_token(layer(tokens), expected, 0.01)


def test_torch_records_the_version():
    assert new_layer("bf16").state_dict()._metadata[""]["version"] == 1


def test_version_1_spells_a_layout_as_it_always_did():
    layer, layout = new_layer("nvfp4"), fm.Layout("up_gate", 32, swizzled_scales=True)
    layer.experts = layer.experts.rearrange(layout, fm.Layout())
    saved = layer.state_dict()
    assert {key: bytes(saved[key]) for key in saved if key.endswith(".layout")} == {
        "experts.w13.layout": b"(gate_order=up_gate, shuffle=32, swizzled_scales=True)",
        "experts.w2.layout": b"(gate_order=gate_up)",
    }


def test_a_later_version_is_refused():
    layer = new_layer("bf16")
    saved = layer.state_dict()
    saved._metadata[""]["version"] = 2
    with pytest.raises(RuntimeError, match="its version is 2; expected 1"):
        layer.load_state_dict(saved)
