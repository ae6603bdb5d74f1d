"""The experts' format, from the `quantization_config` that each quantiser writes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flashinfer_moe.checkpoints.description import Quantization
from flashinfer_moe.model import Format

_EXCLUSION_KEYS = ("ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert")

_FP8_BLOCKS = {
    (): Format.FP8_TENSOR,
    (128, 128): Format.FP8_BLOCK,
    (1, 32): Format.MXFP8,
}
_MODELOPT_ALGORITHMS = {
    "FP8": Quantization(Format.FP8_TENSOR, static_scales=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Quantization(Format.FP8_CHANNEL),
    "FP8_PB_WO": Quantization(Format.FP8_BLOCK),
    "MXFP8": Quantization(Format.MXFP8),
    "NVFP4": Quantization(Format.NVFP4),
    "W4A16_NVFP4": Quantization(Format.NVFP4),
}
# By the weights' type, their bits, and what shares a scale.
_COMPRESSED_SCHEMES: dict[tuple[object, ...], Format] = {
    ("float", 8, "tensor"): Format.FP8_TENSOR,
    ("float", 8, "channel"): Format.FP8_CHANNEL,
    ("float", 8, (128, 128)): Format.FP8_BLOCK,
    ("float", 8, 32): Format.MXFP8,
    ("float", 4, 16): Format.NVFP4,
    ("float", 4, 32): Format.MXFP4,
    ("int", 4, 32): Format.MXINT4,
}


def read_quantization(config: Any) -> Quantization | None:
    if not config:
        return None
    method = config.get("quant_method") if isinstance(config, dict) else config
    if not isinstance(config, dict) or method not in _METHODS:
        raise _unsupported("quant_method", method, _METHODS)
    excluded = [name for key in _EXCLUSION_KEYS for name in config.get(key) or ()]
    spared = any("shared_expert" in name and "shared_expert_gate" not in name for name in excluded)
    return replace(_METHODS[method](config), spares_shared_expert=spared)


def _fp8(config: Mapping[str, Any]) -> Quantization:
    block = tuple(config.get("weight_block_size") or ())
    if block not in _FP8_BLOCKS:
        raise _unsupported("weight_block_size", block, _FP8_BLOCKS)
    static = not block and config.get("activation_scheme") == "static"
    return Quantization(_FP8_BLOCKS[block], static)


def _modelopt(config: Mapping[str, Any]) -> Quantization:
    algorithm = str(config.get("quant_algo")).upper()
    if algorithm not in _MODELOPT_ALGORITHMS:
        raise _unsupported("quant_algo", config.get("quant_algo"), _MODELOPT_ALGORITHMS)
    return _MODELOPT_ALGORITHMS[algorithm]


def _compressed_tensors(config: Mapping[str, Any]) -> Quantization:
    def closeness(group: Mapping[str, Any]) -> tuple[bool, bool]:
        """A group that names the experts outranks one for every Linear."""
        targets = str(group.get("targets"))
        return "expert" in targets, "Linear" in targets

    group = max((config.get("config_groups") or {"none": {}}).values(), key=closeness)
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    block = tuple(weights.get("block_structure") or ())
    extent = block or weights.get("group_size")
    scheme = (
        weights.get("type"),
        weights.get("num_bits"),
        weights.get("strategy") if extent in (None, -1) else extent,
    )
    if scheme not in _COMPRESSED_SCHEMES:
        raise _unsupported("weights' (type, num_bits, scale group)", scheme, _COMPRESSED_SCHEMES)
    format = _COMPRESSED_SCHEMES[scheme]
    static = inputs is not None and not inputs.get("dynamic")
    return Quantization(format, static and format in (Format.FP8_TENSOR, Format.FP8_CHANNEL))


def _unsupported(key: str, value: object, accepted: Mapping[Any, object]) -> ValueError:
    options = ", ".join(map(str, accepted))
    return ValueError(f"quantization_config's {key} must be one of {options}; got {value!r}")


_METHODS: dict[object, Callable[[Mapping[str, Any]], Quantization]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": lambda _: Quantization(Format.MXFP4),
}
