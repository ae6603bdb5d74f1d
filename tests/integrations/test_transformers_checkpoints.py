"""`from_pretrained` and `save_pretrained` with quantised experts."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch

from flashinfer_moe import Format, MoELayer, routed_moe
from flashinfer_moe.checkpoints import Checkpoint, CheckpointError
from flashinfer_moe.checkpoints.quantizer import CheckpointQuantizer
from flashinfer_moe.integrations.transformers import quantize_experts, weights
from flashinfer_moe.runtime.reference.agreement import token_errors
from tests.checkpoints.quantized_models import SCHEMES, save_quantized
from tests.checkpoints.tiny_models import (
    LAYER,
    edit_tensors,
    load_tensors,
    save_tensors,
    save_tiny_model,
    transformers,
)
from tests.integrations.checkpoints import CHECKPOINTS, save_checkpoint
from tests.support.compare import assert_close_per_token, assert_same_bits
from tests.support.layers import QUANTIZED_FORMATS, random_choices, random_tokens

OURS = "flashinfer_moe"
IDS = torch.arange(3, 27)[None]
WHOLE_TILES = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}

pytestmark = pytest.mark.filterwarnings("ignore:flashinfer_moe copies")


def load(folder, **options):
    options = {"dtype": torch.bfloat16, "experts_implementation": OURS} | options
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def logits_of(model):
    return model(IDS.to(model.device), use_cache=False).logits[0]


def formats_of(model):
    modules = weights.experts_modules(model).values()
    return {getattr(module, "flashinfer_moe_format", None) for module in modules}


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *(("qwen3", format) for format in QUANTIZED_FORMATS),
        ("mixtral", "mxint4"),
        ("granite", "fp8_block"),
        ("granite", "nvfp4"),
        ("nemotron_latent", "fp8_block"),
        ("deepseek", "fp8_block"),
        ("gpt_oss", "mxfp4"),
        ("gpt_oss", "fp8_block"),
    ],
)
def test_saving_writes_what_the_command_does_and_loading_reads_it_back(name, format, tmp_path):
    plain, saved, written, again = (tmp_path / n for n in ("plain", "saved", "written", "again"))
    save_tiny_model(name, plain, WHOLE_TILES)
    load(plain).save_pretrained(plain)  # in BF16, as a model would be published
    model = load(plain, experts_implementation="eager")
    quantize_experts(model, format)
    model.save_pretrained(saved)
    CheckpointQuantizer(Checkpoint(plain), Format(format)).write(written, lambda *_: None)

    loaded = load(saved)
    loaded.save_pretrained(again)
    assert formats_of(loaded) == {"fp8_channel" if format == "fp8_tensor" else format}
    assert_close_per_token(logits_of(loaded), logits_of(model), 0.01)
    expected = load_tensors(written)
    for folder in (saved, again):
        assert quantization_config(folder) == quantization_config(written)
        tensors = load_tensors(folder)
        assert tensors.keys() == expected.keys()
        for key, tensor in tensors.items():
            if folder is again and key.endswith("global_scale"):  # inverted twice more
                torch.testing.assert_close(tensor, expected[key], rtol=2**-22, atol=0)
            else:
                assert_same_bits(tensor, expected[key])


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name != "bf16"])
def test_other_quantisers_experts_stay_packed_and_can_be_saved(name, device, tmp_path):
    exact, format = save_checkpoint(name, tmp_path), Format(CHECKPOINTS[name][0])
    model = load(tmp_path).to(device)
    # Symmetric groups of 32 with BF16 scales are that format exactly.
    assert formats_of(model) == {Format.MXINT4 if name == "int4_compressed" else format}
    errors = token_errors(logits_of(model).cpu(), logits_of(exact))
    assert errors.median() < (0.08 if format.fp8_activations else 0.02)
    model.save_pretrained(tmp_path / "again")
    assert_close_per_token(logits_of(load(tmp_path / "again").to(device)), logits_of(model), 0.01)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_unquantised_packed_experts_save_as_they_were_published(name, tmp_path):
    save_tiny_model(name, tmp_path)
    model = load(tmp_path)
    model.save_pretrained(tmp_path / "before")
    quantize_experts(model, "bf16")
    model.save_pretrained(tmp_path / "after")
    before, after = load_tensors(tmp_path / "before"), load_tensors(tmp_path / "after")
    assert before.keys() == after.keys()
    assert all(torch.equal(after[key], tensor) for key, tensor in before.items())

    for format in ("mxfp4", "bf16"):
        quantize_experts(model, format)
        model.save_pretrained(tmp_path / format)
    assert quantization_config(tmp_path / "bf16") is None
    assert load_tensors(tmp_path / "bf16").keys() == before.keys()


def test_padding_is_not_saved_and_a_broken_group_is_refused(tmp_path):
    save_tiny_model("qwen3", tmp_path, {"moe_intermediate_size": 48})
    model = load(tmp_path)
    quantize_experts(model, "nvfp4")
    model.save_pretrained(tmp_path / "nvfp4")
    assert_close_per_token(logits_of(load(tmp_path / "nvfp4")), logits_of(model), 0.01)
    quantize_experts(model, "mxfp4")
    with pytest.raises(ValueError, match=r"intermediate size is 48; .* multiple of 32"):
        model.save_pretrained(tmp_path / "mxfp4")
    assert not list((tmp_path / "mxfp4").iterdir())


def test_a_loaded_model_is_like_a_quantised_one(tmp_path):
    save_tiny_model("qwen3", tmp_path)
    model = load(tmp_path)
    quantize_experts(model, "mxint4")
    model.save_pretrained(tmp_path / "int4", max_shard_size="40KB")
    loaded = load(tmp_path / "int4")
    loaded.load_state_dict(model.state_dict())
    assert_same_bits(
        logits_of(copy.deepcopy(loaded).half().bfloat16()), logits_of(model.half().bfloat16())
    )
    assert loaded.generate(IDS, min_new_tokens=2, max_new_tokens=2).shape == (1, 26)
    in_fp32 = load(tmp_path / "int4", dtype=torch.float32)
    assert token_errors(logits_of(in_fp32), logits_of(loaded)).median() < 0.02


@pytest.mark.parametrize(
    ("name", "variable", "input_dtype"),
    [
        ("int4_awq", "", None),
        ("int4_awq", "fp8", "fp8"),
        ("int4_w4a8_compressed", "", "fp8"),
        ("int4_w4a8_compressed", "bf16", None),
        ("fp8_modelopt", "bf16", "bf16"),
    ],
)
def test_what_the_weights_are_multiplied_by(name, variable, input_dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHINFER_MOE_INPUT_DTYPE", variable)
    save_checkpoint(name, tmp_path)
    [module] = weights.experts_modules(load(tmp_path)).values()
    experts = weights.read(module).with_input_dtype(input_dtype)
    x, (gates, ids) = random_tokens(512, experts), random_choices(512, 4, experts.num_experts)
    expected = routed_moe(x, gates, ids, experts)
    assert_same_bits(module(x, ids, gates), expected)
    traced = torch.compile(module, backend="eager", fullgraph=True)
    assert_same_bits(traced(x, ids, gates), expected)


def test_layers_that_are_not_quantised_load_as_usual(tmp_path):
    _, config, make = SCHEMES["modelopt_nvfp4"]
    config = config | {"ignore": ["model.layers.0*"]}
    folder, twin = save_quantized("qwen3", tmp_path, config, {r"layers\.1.*experts": make})
    model = load(folder)
    assert formats_of(model) == {None, "nvfp4"}
    assert token_errors(logits_of(model), logits_of(load(twin))).median() < 0.02
    model.save_pretrained(tmp_path / "again")
    assert MoELayer.from_pretrained(tmp_path / "again", 0).experts.format == "bf16"
    assert_close_per_token(logits_of(load(tmp_path / "again")), logits_of(model), 0.01)


def test_a_damaged_expert_is_named(tmp_path):
    _, config, make = SCHEMES["modelopt_nvfp4"]
    folder, _ = save_quantized("qwen3", tmp_path, config, {"experts": make})
    edit_tensors(folder, {"experts.5.up_proj.weight_scale_2": None})
    with pytest.raises(CheckpointError, match=r"no tensor .*experts\.5\.up_proj\.weight_scale_2"):
        load(folder)


def test_quantised_attention_is_left_to_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.quantizers.quantizer_finegrained_fp8.is_accelerate_available", lambda: True
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # so that it dequantises
    _, config, make = SCHEMES["deepseek_fp8"]
    folder, twin = save_quantized(
        "qwen3", tmp_path, config, {"experts|attn.._proj": make}, WHOLE_TILES
    )
    model = load(folder)
    assert formats_of(model) == {None}
    assert_same_bits(logits_of(model), logits_of(load(twin)))

    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)  # as on a GPU
    model = load(folder)
    assert type(model.hf_quantizer) is quantizer
    theirs = weights.read(model.model.layers[LAYER].mlp.experts)
    ours = MoELayer.from_pretrained(folder, LAYER).experts
    assert_same_bits(theirs.w13.dequantize(), ours.w13.dequantize())


def test_what_neither_can_read_is_refused(tmp_path):
    _, config, make = SCHEMES["modelopt_fp8"]
    folder, _ = save_quantized("qwen3", tmp_path, config, {"experts|attn.._proj": make})
    with pytest.raises(CheckpointError, match="nothing but the routed experts"):
        load(folder)


def test_nvfp4_experts_are_not_left_to_transformers_which_would_misread_them(tmp_path):
    save_checkpoint("nvfp4_compressed", tmp_path)
    name = "model.layers.0.self_attn.o_proj.weight_packed"
    save_tensors(tmp_path, load_tensors(tmp_path) | {name: torch.ones(2, 2, dtype=torch.uint8)})
    with pytest.raises(CheckpointError, match=r"o_proj\.weight_packed is quantised too"):
        load(tmp_path)


def test_a_model_in_another_quantisation_is_not_saved(tmp_path):
    save_tiny_model("qwen3", tmp_path)
    model = load(tmp_path)
    model.hf_quantizer = SimpleNamespace(quantization_config=SimpleNamespace(quant_method="fp8"))
    quantize_experts(model, "nvfp4")
    with pytest.raises(ValueError, match="loaded as fp8"):
        model.save_pretrained(tmp_path / "mixed")


@pytest.mark.gpu
def test_a_device_map_places_packed_experts(tmp_path):
    pytest.importorskip("accelerate")
    exact = save_checkpoint("fp8_block", tmp_path)
    model = load(tmp_path, device_map="cuda")
    assert model.model.layers[0].mlp.experts.w2_data.is_cuda
    assert token_errors(logits_of(model).cpu(), logits_of(exact)).median() < 0.08
