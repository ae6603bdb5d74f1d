"""Who runs each of vLLM's layers, and what the log says of it."""

import copy
import json
import logging
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.config import LoRAConfig
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Config
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config, Mxfp4MoEMethod
from vllm.model_executor.model_loader.weight_cache.utils import build_weight_cache_key

import flashinfer_moe as fm
from flashinfer_moe.integrations import vllm as plugin
from flashinfer_moe.integrations.serving.setting import UnsupportedError
from flashinfer_moe.integrations.vllm import schemes, selection
from tests.integrations.checkpoints import EXPERTS, TOP_K
from tests.integrations.vllm_models import (
    assert_runs,
    configure,
    layer_of,
    loaded,
    plugin_set_to,
    random_call,
    run,
    running,
    save,
)
from tests.support.compare import assert_agrees, assert_close_per_token, roundings
from tests.support.oracle import expected_routed_moe

pytestmark = pytest.mark.usefixtures("vllm_world")

NAME = "model.layers.0.mlp.experts"
BLOCKS = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save("bf16", folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def log(caplog, monkeypatch):
    """The lines of the plugin."""
    monkeypatch.setattr(plugin.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(plugin.logger, "propagate", False)
    caplog.set_level(logging.INFO, plugin.logger.name)
    return lambda: [r.getMessage() for r in caplog.records if r.name == plugin.logger.name]


@pytest.fixture
def make_layer(folder, monkeypatch):
    """vLLM's factory, as on a card of that capability."""

    def make(setting, capability=(9, 0), parallel=None, change=lambda config: None, **options):
        monkeypatch.setattr(selection, "_capability", lambda: capability)
        single = fused_moe.FusedMoEParallelConfig.make_no_parallel()
        parallel = replace(single, **parallel or {})
        monkeypatch.setattr(fused_moe.layer, "make_parallel_config", lambda **_: parallel)
        sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": 256}
        options = sizes | {"intermediate_size": 384, "prefix": NAME} | options
        with plugin_set_to(setting), running(configure(folder)) as config:
            change(config)  # only now, so that vLLM sets up nothing for the feature
            return FusedMoEFactory(params_dtype=torch.bfloat16, **options).routed_experts

    return make


def setting(path, value):
    *owners, name = path.split(".")

    def change(config):
        for owner in owners:
            config = getattr(config, owner)
        setattr(config, name, value)

    return {"change": change}


def all_to_all(backend):
    return {"parallel": {"use_ep": True, "dp_size": 2, "ep_size": 2, "all2all_backend": backend}}


class OwnMethods(RoutedExperts):
    def _get_quant_method(self, prefix, quant_config, moe_config):
        return fused_moe.UnquantizedFusedMoEMethod(moe_config)


class OwnForward(RoutedExperts):
    def forward_modular(self, x, *_):
        return x


class Mxfp4WithAnotherLayout(Mxfp4MoEMethod):
    pass


class AnotherLayout(Mxfp4Config):
    def get_quant_method(self, layer, prefix):
        return Mxfp4WithAnotherLayout(layer.moe_config)


def gptq(**changes):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    return {"quant_config": MoeWNA16Config.from_config(config | changes)}


_HALVES = {"quant_config": BLOCKS, "parallel": {"tp_size": 2}}
CANNOT_RUN = {
    "method is Mxfp4WithAnotherLayout": {"quant_config": AnotherLayout()},
    "integers of 8 bits": gptq(bits=8),
    "groups have 16 columns": gptq(group_size=16),
    "misreads zero points": gptq(sym=False),
    "each 64 x 64 block": {"quant_config": Fp8Config(True, weight_block_size=[64, 64])},
    "interleaved": {"quant_config": BLOCKS, "activation": "swigluoai"},
    "size ends within one": _HALVES | {"intermediate_size": 704},
    "have biases": _HALVES | {"has_bias": True},
    "the activation is gelu": {"activation": "gelu", "swiglu_limit": 7.0},
    "the activation is silu": {"swiglu_alpha": 1.702},
    "the activation is situ": {"activation": "situ", "activation_situ_beta": 4.0},
    "the architecture is sm_75": {"capability": (7, 5)},
    "multiple of 8": {"intermediate_size": 100},
    "num_experts": {"num_experts": 4096},
    "OwnMethods has quantisation methods": {"routed_experts_cls": OwnMethods},
    "OwnForward has a forward": {"routed_experts_cls": OwnForward},
    "have adapters": _HALVES | setting("lora_config", LoRAConfig()),
    "offloading": setting("offload_config.uva.cpu_offload_gb", 4),
    "elastic": setting("parallel_config.enable_elastic_ep", True),
    "monokernel": setting("kernel_config.monokernel", True),
    "all-to-all backend moonep": all_to_all("moonep"),
}
VLLM_IS_PREFERRED = {
    "native kernels for sm_100": {"capability": (10, 0)},
    "native kernels for sm_103": {"capability": (10, 3)},
    "not a CUDA GPU": {"capability": None},
    "moe_backend is triton": setting("kernel_config.moe_backend", "triton"),
}


@pytest.mark.parametrize("reason", CANNOT_RUN)
def test_what_we_cannot_run_stops_a_strict_engine_even_if_forced(make_layer, reason):
    message = f"FLASHINFER_MOE_VLLM is strict, and {NAME} would stay with vLLM: .*{reason}"
    with pytest.raises(UnsupportedError, match=message):
        make_layer("force,strict", **CANNOT_RUN[reason])


@pytest.mark.parametrize("reason", VLLM_IS_PREFERRED)
def test_vllm_is_preferred_unless_the_user_insists(make_layer, log, reason):
    with pytest.raises(UnsupportedError, match=f"{reason} .FLASHINFER_MOE_VLLM=force overrides"):
        make_layer("strict", **VLLM_IS_PREFERRED[reason])
    layer = make_layer("force", **VLLM_IS_PREFERRED[reason])
    assert layer.quant_method.method_name == "flashinfer_moe"
    assert log() == [
        f"flashinfer_moe runs the bf16 experts of {NAME}, in place of UnquantizedFusedMoEMethod"
    ]


@pytest.mark.parametrize("reason", ["OwnMethods has quantisation methods", "multiple of 8"])
def test_a_layer_that_stays_with_vllm_says_why_and_is_as_without_us(make_layer, log, reason):
    ours, stock = (make_layer(value, **CANNOT_RUN[reason]).quant_method for value in "10")
    [line] = log()
    assert line.startswith(f"flashinfer_moe leaves experts to vLLM in {NAME}: ")
    assert reason in line
    assert (type(ours), ours.experts_cls) == (type(stock), stock.experts_cls)


@pytest.mark.usefixtures("vllm_plugin")
@pytest.mark.parametrize("family", ["olmoe", "qwen2_moe"])
def test_models_that_subclass_the_experts(tmp_path, log, family):
    experts = save("bf16", tmp_path, family=family, hidden=256)
    with loaded(tmp_path) as (model, _):
        assert type(layer_of(model)).__name__ == "TransformersRoutedExperts"
        assert_runs(model, experts)
    [line] = log()
    assert line.startswith(f"flashinfer_moe runs the bf16 experts of {NAME}")


@pytest.mark.usefixtures("vllm_plugin")
def test_an_expert_that_a_constant_replaces(tmp_path):
    experts = save("bf16", tmp_path)
    config, tensors = tmp_path / "config.json", load_file(tmp_path / "model.safetensors")
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"approximate_experts": {0: [5]}})
    )
    constant = torch.randn(experts.hidden_size).bfloat16()
    tensors = {key: tensor for key, tensor in tensors.items() if f"{NAME}.5." not in key}
    save_file(tensors | {f"{NAME}.5.approx_value": constant}, tmp_path / "model.safetensors")
    x, weights, ids = random_call(experts)
    expected = fm.routed_moe(x, weights, ids.masked_fill(ids == 5, -1), experts).float()
    expected += (weights * (ids == 5)).sum(1, keepdim=True) * constant
    assert (ids == 5).any()
    with loaded(tmp_path) as (model, _):
        assert_close_per_token(run(model, x, weights, ids), expected, roundings(5))


@pytest.mark.usefixtures("vllm_plugin")
@pytest.mark.parametrize(
    ("name", "variable", "input_dtype"),
    [
        ("int4_awq", "", None),
        ("int4_awq", "fp8", "fp8"),
        ("nvfp4_modelopt", "fp8", "fp8"),
        ("int4_w4a8_compressed", "", "fp8"),
        ("int4_w4a8_compressed", "bf16", None),
        ("mxfp4_w4a8_compressed", "", None),
        ("mxfp4_w4a8_compressed", "fp8", "fp8"),
        ("fp8_modelopt", "bf16", "bf16"),
        ("bf16", "fp8", None),
    ],
)
def test_what_the_weights_are_multiplied_by(tmp_path, monkeypatch, name, variable, input_dtype):
    monkeypatch.setenv("FLASHINFER_MOE_INPUT_DTYPE", variable)
    experts = save(name, tmp_path).with_input_dtype(input_dtype)
    call = random_call(experts, tokens=512)  # so many that FP8 pays
    with loaded(tmp_path) as (model, _):
        assert_agrees(run(model, *call), expected_routed_moe(*call, experts))
        assert (
            layer_of(model).quant_method.moe_kernel.fused_experts.experts.input_dtype == input_dtype
        )


def test_a_weight_cache_serves_only_engines_with_the_same_kernels(folder):
    def key(value):
        with plugin_set_to(value):
            return build_weight_cache_key(config, config.model_config, is_draft=False)

    with running(configure(folder)) as config:
        assert key("1") == key("strict")
        assert key("1").mismatched_fields(key("0")) == ["moe_backend"]
        assert key("1").mismatched_fields(key("force")) == ["moe_backend"]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("silu", {"swiglu_limit": 10}, fm.Activation("swiglu", limit=10)),
        ("gelu_tanh", {}, fm.Activation("geglu_tanh")),
        ("gelu_no_mul", {}, fm.Activation("gelu")),
        ("relu2_no_mul", {}, fm.Activation("relu2")),
        ("swiglustep", {"swiglu_limit": 5}, fm.Activation("swiglu_step", limit=5)),
        (
            "swigluoai_uninterleave",
            {"swiglu_alpha": 2, "swiglu_limit": 3},
            fm.Activation("swiglu", alpha=2, limit=3),
        ),
        (
            "situ",
            {"activation_situ_beta": 4, "activation_situ_linear_beta": 25},
            fm.Activation("situ", alpha=4, beta=25),
        ),
    ],
)
def test_activations(make_layer, name, settings, expected):
    moe = copy.copy(make_layer("strict").moe_config)  # a CPU's refuses those without a gate
    vars(moe).update(settings, activation=MoEActivation.from_str(name))
    assert schemes.activation_of(moe) == expected
