"""Variants of a few tokens' kernels: the router's projection, and the up and down GEMVs."""

import functools
from dataclasses import dataclass

from flashinfer_moe.core import ActivationKind, Format
from flashinfer_moe.kernels.gemm import EPILOGUE_PARAMS, WEIGHT_PARAMS
from flashinfer_moe.kernels.hardware import HOPPER, short_name
from flashinfer_moe.kernels.params import DTYPE, Struct, camel_case
from flashinfer_moe.kernels.routing import (
    CHOICE_PARAMS,
    CONVERT_PARAMS,
    LOCAL_EXPERTS,
    SOURCES,
    Conversion,
)
from flashinfer_moe.kernels.source import Setting, Variant, gen_variant

_GEMV_PARAMS = Struct(
    "GemvParams",
    (WEIGHT_PARAMS, "weights"),
    (EPILOGUE_PARAMS, "epilogue"),
    (CONVERT_PARAMS, "input"),  # its target is shared memory
    ("const float*", "input_scales row_scales"),  # of tokens that arrive quantised
    ("u16*", "output"),  # up: [rows, features]
    ("int", "input_scale_row_stride input_scale_block_stride up_first"),
    ("int", "parts part_steps"),  # of a tile's K
    ("int", "blocks"),  # up: of one slot
    ("int", "shuffle_bits"),  # of the features, if they are shuffled
)
FEW_TOKENS_PARAMS = Struct(
    "FewTokensParams",
    (CHOICE_PARAMS, "choice"),
    (LOCAL_EXPERTS, "local"),
    (_GEMV_PARAMS, "routed shared"),
    ("struct Slot*", "slots"),
    ("const float*", "shared_gates"),  # logits, by token; null means weights of one
    ("int*", "row_of_slot"),  # with it, `out` gets each slot's result and not their sums
    ("u8*", "out"),
    ("i64", "out_stride"),  # bytes
    ("int", "first_slot"),  # of this chunk of the batch
    ("int", "scales_on_input"),
    ("int", "lead_steps"),  # that a warp has left when the next kernel may start
    ("int", "routed_warps staged_bytes"),  # of the down kernel, and what each of its warps stages
)
_LINEAR_PARAMS = Struct(
    "LinearParams",
    ("const u8*", "weights"),
    ("float*", "output"),  # [tokens, rows]
    ("i64", "row_stride"),  # bytes
    ("int", "rows"),
    (DTYPE, "dtype"),
)
ROUTER_PARAMS = Struct(
    "RouterParams",
    (_LINEAR_PARAMS, "router gate"),
    ("const void*", "bias"),  # of the router
    (DTYPE, "bias_dtype"),
    ("const u8*", "input"),
    ("i64", "input_stride"),  # bytes
    ("int", "tokens chunks"),  # of eight values in a row
)

TILE_ROWS, STEP_BYTES, SLOT_BYTES = 16, 64, 8  # as in gemv/traits.cuh
MAX_WARPS = 16  # of the routed experts, in a block
MAX_DOWN_PARTS = 2
STEPS_IN_FLIGHT, LIGHT_STEPS_IN_FLIGHT = 4, 2
MAX_STAGED_BYTES = 92 << 10  # fits every card
ROUTER_THREADS, ROUTER_TOKENS = 512, 4


@dataclass(frozen=True)
class Gemv:
    """Everything that changes one projection's code."""

    format: Format
    source: Format  # of the input
    conversion: Conversion
    activation: ActivationKind | None  # None for the down projection
    result: Format
    zero_points: bool = False
    shuffled: bool = False
    k_blocked: bool = False
    light: bool = False  # fewer loads in flight, so that more warps fit
    short: bool = False  # a warp's first loads are all that it needs, so it has no loop

    @property
    def step_columns(self) -> int:
        return 8 * STEP_BYTES // self.format.spec.element.bits

    @property
    def step_input_bytes(self) -> int:
        return 2 * self.step_columns if self.conversion is Conversion.DEQUANT_ORDER else STEP_BYTES

    @property
    def traits(self) -> str:
        number = camel_case(self.source)
        groups = (
            f"<{self.format.group_size}, {int(self.zero_points)}>"
            if self.format.spec.groups
            else ""
        )
        weights, target = f"{camel_case(self.format)}Weights{groups}", self.conversion.value
        if self.conversion is Conversion.NONE:
            target = f"To16Bit<{number}>"
        elif self.conversion is Conversion.DEQUANT_ORDER:
            target = f"ToPairs<{weights}>"
        policies = (
            weights,
            SOURCES[self.source] if self.activation else f"Intermediates<{number}>",
            target,
            camel_case(self.activation or ActivationKind.IDENTITY),
            camel_case(self.result),
            str(self.shuffled).lower(),
            str(self.k_blocked).lower(),
            str(LIGHT_STEPS_IN_FLIGHT if self.light else STEPS_IN_FLIGHT),
            str(self.short).lower(),
        )
        return f"GemvTraits<{', '.join(policies)}>"

    @property
    def name(self) -> str:
        cast = self.conversion in (Conversion.STATIC_FP8, Conversion.TOKEN_FP8)
        words = (
            self.format,
            self.zero_points and "zeros",
            self.shuffled and "shuffled",
            self.k_blocked and "blocked",
            self.light and "light",
            self.short and "short",
            self.activation,
            cast and self.conversion.name.lower(),
        )
        dtype = f"from_{self.source}" if self.activation else f"to_{self.result}"
        return "_".join(str(word) for word in (*words, dtype) if word)


@functools.cache
def gen_gemv_module(routed: Gemv, shared: Gemv | None, bucket: int, arch: str) -> Variant:
    """The up kernel routes among at most `bucket` experts."""
    role = "up" if routed.activation else "down"
    config: dict[str, Setting] = {
        "routed": routed.traits,
        "shared": shared.traits if shared else "NoExpert",
        "registers": _registers(routed, shared, arch),
        "max_warps": MAX_WARPS,
        "max_parts": MAX_DOWN_PARTS,
        "one_round": routed.light,
    }
    name = f"gemv_{role}_{short_name(arch)}_{routed.name}"
    if routed.activation:
        name, config["experts_per_lane"] = f"{name}_e{bucket}", bucket // 32
    name += f"_shared_{shared.name}" if shared else ""
    variant = gen_variant(name, arch, f"gemv/{role}.cu", FEW_TOKENS_PARAMS, config)
    return variant._replace(shared_bytes=MAX_STAGED_BYTES)


def _registers(routed: Gemv, shared: Gemv | None, arch: str) -> int:
    if arch != HOPPER:  # what the largest block leaves
        return 96 if shared and not routed.activation else 128
    # Few enough for the down kernel to wait beside the up kernel, unless it would spill.
    wide_groups = any(gemv.format.group_size >= 32 for gemv in (routed, shared) if gemv)
    if routed.short:
        return 64
    if routed.light:
        return 80 if wide_groups else 72 if routed.format.group_size else 64
    return 96 if routed.activation or wide_groups or routed.k_blocked else 88 if shared else 80


@functools.cache
def gen_router_module(dtype: Format, arch: str) -> Variant:
    config: dict[str, Setting] = {
        "number": camel_case(dtype),
        "threads": ROUTER_THREADS,
        "max_tokens": ROUTER_TOKENS,
    }
    name = f"router_{short_name(arch)}_{dtype}"
    return gen_variant(name, arch, "gemv/router.cu", ROUTER_PARAMS, config)
