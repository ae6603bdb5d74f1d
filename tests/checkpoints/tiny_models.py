"""Tiny random models of each family, as transformers builds and saves them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

transformers = pytest.importorskip("transformers")

HIDDEN, INTERMEDIATE, EXPERTS, LAYER = 64, 32, 8, 1
BLOCK = f"model.layers.{LAYER}.mlp."

_COMMON = {
    "vocab_size": 32,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXTRAL = {"intermediate_size": INTERMEDIATE, "num_local_experts": EXPERTS}
_QWEN = {"intermediate_size": 48, "moe_intermediate_size": INTERMEDIATE, "num_experts": EXPERTS}
_QWEN_SHARED = _QWEN | {"shared_expert_intermediate_size": 96}
_QWEN_HYBRID = _QWEN_SHARED | {"layer_types": ["full_attention"] * 2}
_SIGMOID = {
    "intermediate_size": 48,
    "moe_intermediate_size": INTERMEDIATE,
    "n_routed_experts": EXPERTS,
    "routed_scaling_factor": 2.5,
}
_NEMOTRON = _SIGMOID | {
    "layers_block_type": ["mlp", "moe"],
    "moe_shared_expert_intermediate_size": 96,
}

# Name: model_type and settings.
MODELS = {
    "granite": ("granitemoe", _MIXTRAL),
    "mixtral": ("mixtral", _MIXTRAL),
    "gpt_oss": ("gpt_oss", _MIXTRAL | {"swiglu_limit": 1.5}),
    "olmoe": ("olmoe", {"intermediate_size": INTERMEDIATE, "num_experts": EXPERTS}),
    "qwen2": ("qwen2_moe", _QWEN_SHARED),
    "qwen3": ("qwen3_moe", _QWEN | {"norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", _QWEN_HYBRID),
    "qwen3_5": ("qwen3_5_moe_text", _QWEN_HYBRID),
    "deepseek": (
        "deepseek_v3",
        _SIGMOID
        | {"n_group": 4, "topk_group": 2, "n_shared_experts": 2, "first_k_dense_replace": 1},
    ),
    "glm": ("glm4_moe", _SIGMOID),
    "nemotron": ("nemotron_h", _NEMOTRON),
    "nemotron_latent": ("nemotron_h", _NEMOTRON | {"moe_latent_size": 48}),
}


def save_tiny_model(name, folder, changes=None, **save_options):
    """Save a model, and return the forward function of its MoE block in LAYER."""
    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | settings | (changes or {}))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    block = next(
        module
        for path, module in model.eval().named_modules()
        if f"layers.{LAYER}." in path and hasattr(module, "experts")
    )
    for tensor in block.state_dict().values():  # biases start as zeros, which would hide faults
        tensor.copy_(torch.randn_like(tensor).mul(0.2).bfloat16())
    if name == "gpt_oss":  # older releases of transformers ignore the config and clamp at 7
        block.experts.limit = config.swiglu_limit
    model.save_pretrained(folder, **save_options)

    @torch.no_grad()
    def forward(x):
        result = block(x)
        return result[0] if isinstance(result, tuple) else result

    return forward


def edit_config(folder, **changes):
    """Set keys of a saved config; None removes one."""
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def load_tensors(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def save_tensors(folder, tensors):
    kept = {name: t.contiguous().clone() for name, t in tensors.items() if t is not None}
    save_file(kept, folder / "model.safetensors")


def edit_tensors(folder, changes):
    """Replace tensors of BLOCK; None removes one."""
    save_tensors(folder, load_tensors(folder) | {BLOCK + name: t for name, t in changes.items()})
