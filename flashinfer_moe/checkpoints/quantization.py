"""Each module's format, from the `quantization_config` that its quantiser wrote."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from flashinfer_moe.checkpoints import int4
from flashinfer_moe.checkpoints.description import Quantization
from flashinfer_moe.checkpoints.files import CheckpointError
from flashinfer_moe.checkpoints.patterns import Patterns
from flashinfer_moe.core import Format
from flashinfer_moe.core.formats import InputDtype
from flashinfer_moe.core.groups import GROUP_SIZES, WHOLE_ROW, Groups

_Settings = Mapping[str, Any]

_EXCLUSION_KEYS = (
    "ignore",
    "exclude",
    "exclude_modules",
    "ignored_layers",
    "modules_to_not_convert",
)
_ROUTED_EXPERTS = "*.experts.*"

_FP8_BLOCKS = {
    (): Format.FP8_TENSOR,
    (128, 128): Format.FP8_BLOCK,
    (1, 32): Format.MXFP8,
}
# The key, its value and their format, where the routed experts differ from the rest of a model.
_EXPERT_FORMATS = (
    ("expert_dtype", "fp4", Format.MXFP4),
    ("store_dtype", "mxfp4", Format.MXFP4),
    ("moe_quant_algo", "nvfp4", Format.NVFP4),
)
_MODELOPT_ALGORITHMS = {
    "FP8": Quantization(Format.FP8_TENSOR, static_scales=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Quantization(Format.FP8_CHANNEL),
    "FP8_PB_WO": Quantization(Format.FP8_BLOCK),
    "MXFP8": Quantization(Format.MXFP8),
    "MXFP4": Quantization(Format.MXFP4),
    "W4A16_MXFP4": Quantization(Format.MXFP4),
    "W4A8_MXFP4_FP8": Quantization(Format.MXFP4),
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
    ("int", 4, 32): Format.MXINT4,  # unless it has zero points
    **{("int", 4, extent): Format.INT4 for extent in (64, 128, "channel")},
}
_GPTQ_FORMATS = {"gptq": int4.GPTQ, "gptq_v2": int4.GPTQ_V2}
# By the weights' type, and what shares a scale.
_QUARK_SCHEMES: dict[tuple[object, ...], Format] = {
    ("fp8_e4m3", "per_tensor"): Format.FP8_TENSOR,
    ("fp8_e4m3", "per_channel"): Format.FP8_CHANNEL,
    ("fp8_e4m3", (128, 128)): Format.FP8_BLOCK,
    ("fp8_e4m3", 32): Format.MXFP8,
    ("fp4", 32): Format.MXFP4,
}


class _Group(NamedTuple):
    """Modules that are quantised alike. No targets stands for every linear one.

    The settings are parsed on demand: those of attention, say, may be any at all.
    """

    targets: Patterns | None
    parse: Callable[[_Settings], Quantization | None]
    settings: _Settings

    def quantization(self) -> Quantization | None:
        return self.parse(self.settings)

    def covers(self, module: str) -> bool:
        return self.targets is None or module in self.targets

    @property
    def names_routed_experts(self) -> bool:
        entries = self.targets.entries if self.targets else ()
        return any(re.search("(?<!shared_)expert", entry) for entry in entries)


class Schemes:
    """Says how a module is quantised: not at all if it is excluded, or as its first group is."""

    def __init__(self, config: object) -> None:
        settings = _object("quantization_config", config)
        if "quantization" in settings:  # as ModelOpt's own file has it
            own = _object("quantization", settings["quantization"])
            settings = {"quant_method": "modelopt", **own}
        self._excluded = Patterns([e for key in _EXCLUSION_KEYS for e in _list(settings, key, str)])
        self._groups = _groups(settings) if settings else []

    def of(self, module: str) -> Quantization | None:
        if module not in self._excluded:
            for group in self._groups:
                if group.covers(module):
                    return group.quantization()
        return None

    def of_experts(self, block: str) -> Quantization | None:
        """The routed experts' usual format, as far as it shows without the tensors' names."""
        typical = (f"model.layers.{layer}.{block}.experts.0.down_proj" for layer in range(10))
        modules = [name for name in typical if name not in self._excluded]
        named = [group for group in self._groups if group.names_routed_experts]
        matching = [group for group in self._groups if any(map(group.covers, modules))]
        if not modules or not (named or matching):
            return None
        spared = any(re.search("shared_expert(?!_gate)", e) for e in self._excluded.entries)
        quantization = (named or matching)[0].quantization()
        return quantization and replace(quantization, spares_shared_expert=spared)


def readings(config: object, model: _Settings) -> Iterator[tuple[str, object]]:
    """Each way in which a `quantization_config` is read, after a remark that tells them apart."""
    settings = _object("quantization_config", config)
    if "expert_dtype" in model:
        settings = {"expert_dtype": model["expert_dtype"], **settings}
    yield "", settings
    if settings.get("quant_method") == "fp8" and "weight_block_size" not in settings:
        yield ", with transformers' default blocks", {**settings, "weight_block_size": [128, 128]}


def _groups(config: _Settings) -> list[_Group]:
    method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
    if str(method).lower() not in _METHODS:
        raise _unsupported("quant_method", method, _METHODS)
    return _METHODS[method.lower()](config)


def _all(format: Format, targets: Patterns | None = None) -> _Group:
    return _Group(targets, lambda _: Quantization(format), {})


def _own_experts(config: _Settings) -> list[_Group]:
    return [
        _all(format, Patterns([_ROUTED_EXPERTS]))
        for key, value, format in _EXPERT_FORMATS
        if str(config.get(key)).lower() == value
    ]


def _fp8(config: _Settings) -> Quantization:
    block = tuple(_list(config, "weight_block_size", int))
    if block not in _FP8_BLOCKS:
        raise _unsupported("weight_block_size", block, _FP8_BLOCKS)
    scheme = str(config.get("activation_scheme") or "dynamic").lower()
    if scheme not in ("dynamic", "static"):
        raise _unsupported("activation_scheme", scheme, ("dynamic", "static"))
    return Quantization(_FP8_BLOCKS[block], not block and scheme == "static")


def _modelopt_groups(config: _Settings) -> list[_Group]:
    if str(config.get("quant_algo")).upper() != "MIXED_PRECISION":
        return [_Group(None, _modelopt, config)]
    modules: dict[str, list[str]] = {}
    for name, settings in _object("quantized_layers", config.get("quantized_layers")).items():
        modules.setdefault(str(_object(name, settings).get("quant_algo")), []).append(name)
    return [_Group(Patterns(m), _modelopt, {"quant_algo": a}) for a, m in modules.items()]


def _modelopt(config: _Settings) -> Quantization | None:
    algorithm = config.get("quant_algo", "missing")
    if algorithm is None:  # only the KV cache is quantised
        return None
    if str(algorithm).upper() not in _MODELOPT_ALGORITHMS:
        raise _unsupported("quant_algo", algorithm, _MODELOPT_ALGORITHMS)
    return _MODELOPT_ALGORITHMS[algorithm.upper()]


def _compressed_groups(config: _Settings) -> list[_Group]:
    """In the order of their precedence: exact names, regular expressions, then every Linear."""
    _refuse_online_transforms(config)
    exact, general = [], []
    regexes: dict[str, _Settings] = {}
    for name, value in _object("config_groups", config.get("config_groups")).items():
        settings = _object(name, value)
        targets = _list(settings, "targets", str)
        names = Patterns([target for target in targets if not target.startswith("re:")])
        exact.append(_Group(names, _compressed, settings))
        regexes |= {target: settings for target in targets if target.startswith("re:")}
        if "Linear" in targets:
            general.append(_Group(None, _compressed, settings))
    patterned = [
        _Group(Patterns([regex]), _compressed, regexes[regex]) for regex in sorted(regexes)
    ]
    return exact + patterned + general


def _refuse_online_transforms(config: _Settings) -> None:
    """A rotation that is folded into the weights is harmless; one of the activations is not."""
    if re.search("'location': '(input|output)'", str(config.get("transform_config"))):
        raise CheckpointError("transform_config rotates activations, which is not supported")


def _compressed(group: _Settings) -> Quantization | None:
    weights = _object("weights", group.get("weights"))
    inputs = _object("input_activations", group.get("input_activations"))
    if not weights:
        return None
    extent = tuple(_list(weights, "block_structure", int)) or weights.get("group_size")
    scheme = (
        weights.get("type"),
        weights.get("num_bits"),
        weights.get("strategy") if extent in (None, -1) else extent,
    )
    if scheme not in list(_COMPRESSED_SCHEMES):  # a list, as the values need not be hashable
        raise _unsupported("weights' (type, num_bits, scale group)", scheme, _COMPRESSED_SCHEMES)
    format, symmetric = _COMPRESSED_SCHEMES[scheme], _flag(weights, "symmetric", True)
    if format.spec.groups or (weights["type"] == "int" and not symmetric):
        weights_alone = _int4(int4.COMPRESSED_TENSORS, extent or WHOLE_ROW, not symmetric)
        w4a8 = (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
        return replace(weights_alone, input_dtype=InputDtype.FP8 if w4a8 else None)
    if not symmetric:
        raise _unsupported("symmetric", symmetric, ["true"])
    static = bool(inputs) and not inputs.get("dynamic")
    return Quantization(format, static and format.takes_static_scales)


def _int4(packing: int4.Packing, size: Any, zero_points: bool) -> Quantization:
    if type(size) is not int or size not in (*GROUP_SIZES, WHOLE_ROW):
        raise _unsupported("group_size", size, (*GROUP_SIZES, WHOLE_ROW))
    return Quantization(Format.INT4, groups=Groups(size, zero_points), packing=packing)


def _check_four_bits(bits: object) -> None:
    if bits != 4:
        raise _unsupported("bits", bits, [4])


def _awq(config: _Settings) -> Quantization:
    _check_four_bits(config.get("bits", config.get("w_bit", 4)))
    if (version := str(config.get("version") or config.get("format") or "gemm").lower()) != "gemm":
        raise _unsupported("version", version, ["gemm"])
    if config.get("backend") == "llm-awq":  # it packs in another way, whatever the version says
        raise _unsupported("backend", "llm-awq", ["autoawq"])
    size = config.get("group_size", config.get("q_group_size", 128))
    return _int4(int4.AWQ, size, _flag(config, "zero_point", True))


def _gptq_groups(config: _Settings) -> list[_Group]:
    """The first of the `dynamic` rules that matches a module excludes it, or amends the rest."""
    groups = []
    for rule, own in _object("dynamic", config.get("dynamic")).items():
        targets = Patterns(["re:" + re.sub("^[+-]:", "", rule)])
        settings = {} if rule.startswith("-:") else {**config, **_object(rule, own)}
        groups.append(_Group(targets, _gptq, settings))
    return [*groups, _Group(None, _gptq, config)]


def _gptq(config: _Settings) -> Quantization | None:
    if not config:
        return None
    _check_four_bits(config.get("bits"))
    size = config.get("group_size", 128)
    in_order = size == WHOLE_ROW or _flag(config, "static_groups", False)
    if _flag(config, "desc_act", False) and not in_order:
        raise CheckpointError(
            "quantization_config's desc_act is true, so g_idx reorders the groups, "
            "which is not supported"
        )
    format = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if format not in _GPTQ_FORMATS:
        raise _unsupported("checkpoint_format", format, _GPTQ_FORMATS)
    packing, writer = _GPTQ_FORMATS[format], _object("meta", config.get("meta")).get("quantizer")
    if packing.zeros_less_one and "gptqmodel:" in str(writer).lower():
        packing = int4.GPTQMODEL
    return _int4(packing, size, not _flag(config, "sym", True))


def _quark_groups(config: _Settings) -> list[_Group]:
    layers = _object("layer_quant_config", config.get("layer_quant_config"))
    groups = [_Group(Patterns([n]), _quark, _object(n, own)) for n, own in layers.items()]
    rest = _object("global_quant_config", config.get("global_quant_config"))
    return [*groups, _Group(None, _quark, rest)]


def _quark(group: _Settings) -> Quantization | None:
    weights = _object("weight", group.get("weight"))
    inputs = _object("input_tensors", group.get("input_tensors"))
    if not weights:
        return None
    extent = tuple(_list(weights, "block_size", int)) or weights.get("group_size")
    scheme = (weights.get("dtype"), extent or weights.get("qscheme"))
    if scheme not in list(_QUARK_SCHEMES):
        raise _unsupported("weight's (dtype, scale group)", scheme, _QUARK_SCHEMES)
    format, static = _QUARK_SCHEMES[scheme], bool(inputs) and not inputs.get("is_dynamic")
    return Quantization(format, static and format.takes_static_scales)


# Under every name that transformers or vLLM has for them.
_METHODS: dict[str, Callable[[_Settings], list[_Group]]] = {
    name: groups
    for names, groups in {
        "awq auto_awq awq_marlin": lambda config: [_Group(None, _awq, config)],
        "compressed-tensors compressed_tensors": _compressed_groups,
        "fp8 deepseek_v4_fp8": lambda config: [*_own_experts(config), _Group(None, _fp8, config)],
        "fbgemm_fp8": lambda _: [_all(Format.FP8_CHANNEL)],
        "gptq auto_gptq gptq_marlin": _gptq_groups,
        "modelopt modelopt_fp4 modelopt_mxfp8 modelopt_mixed": _modelopt_groups,
        "mxfp4 gpt_oss_mxfp4": lambda _: [_all(Format.MXFP4)],
        "mxfp8": lambda config: [*_own_experts(config), _all(Format.MXFP8)],
        "quark": _quark_groups,
    }.items()
    for name in names.split()
}


def _object(key: str, value: object) -> _Settings:
    if value is not None and not isinstance(value, dict):
        raise CheckpointError(f"{key} must be a JSON object, got {value!r}")
    return value or {}


def _flag(settings: _Settings, key: str, default: bool) -> bool:
    value = default if settings.get(key) is None else settings[key]
    if value not in (True, False):
        raise _unsupported(key, value, ("true", "false"))
    return bool(value)


def _list(settings: _Settings, key: str, kind: type) -> list[Any]:
    value = settings.get(key) or []
    if not isinstance(value, list) or not all(isinstance(entry, kind) for entry in value):
        raise CheckpointError(
            f"quantization_config's {key} must be a list of {kind.__name__}; got {value!r}"
        )
    return value


def _unsupported(key: str, value: object, accepted: Iterable[object]) -> CheckpointError:
    options = ", ".join(map(str, accepted))
    return CheckpointError(f"quantization_config's {key} must be one of {options}; got {value!r}")
