"""Variants of the grouped GEMM: what they compute, their tiles, and the resources those take."""

import enum
import functools
import math
from dataclasses import dataclass

from flashinfer_moe.core import ActivationKind, Format, Precision, ceil_div, round_up
from flashinfer_moe.kernels.hardware import WGMMA, Family, hardware, short_name
from flashinfer_moe.kernels.params import DTYPE, Enum, Struct, camel_case
from flashinfer_moe.kernels.source import Setting, Variant, gen_variant
from flashinfer_moe.kernels.wgmma import wgmma_header

# One float for each expert: values[expert * stride], or `fallback` where there is no tensor.
_PER_EXPERT = Struct(
    "PerExpert", ("const float*", "values"), ("int", "stride"), ("float", "fallback")
)
SCALARS = (
    *("gate_scale", "up_scale"),  # of the weights; equal unless the projection is gated
    "input_scale",  # the static scale of FP8 or NVFP4 tokens
    *("multiplier", "divisor", "output_scale"),  # of the activation; the last two divide
    *("alpha", "beta", "limit"),
)
# What turns a projection's accumulators into its results.
EPILOGUE_PARAMS = Struct(
    "EpilogueParams",
    (Enum.of("Scalar", SCALARS), ""),
    (_PER_EXPERT, f"scalars[{len(SCALARS)}]"),
    ("const void*", "bias"),  # optional, [experts, weight_rows]
    (DTYPE, "bias_dtype"),
    ("int", "raw_bias raw_beta raw_limit"),  # in the accumulator's units: to be scaled like it
)
# One projection of every expert. A row gives one feature, or a gate row and an up row do together.
WEIGHT_PARAMS = Struct(
    "WeightParams",
    ("const u8*", "data scales"),
    ("i64", "matrix_stride row_stride scales_per_expert"),  # bytes
    ("int", "row_bytes"),  # over all its blocks of columns, each of which counts as a matrix
    ("int", "column_blocks"),  # of 128 bytes, that the columns are stored in; 1 if unblocked
    ("int", "experts features rows"),
    ("int", "scale_columns"),  # block scales and zero points in one row
    ("int", "log2_group_size fp16_scales"),  # of int4, where 31 stands for a whole row
    # Gated: feature 8a + b of half h is in row a * group_step + b * row_step + h * half_step.
    ("int", "group_step row_step half_step"),
    # Where the halves take turns in blocks of rows, the earlier turns' features are added to that.
    ("int", "log2_turn"),  # otherwise 31
)
# Each tensor is optional, and has a row of 16-bit values for each slot.
_HOOK_PARAMS = Struct(
    "HookParams",
    ("const u16*", "addend"),
    ("u16*", "activations"),
    ("int", "half_starts[2]"),  # in a row of the addend, of the weights' first and second half
    ("int", "fp16"),
)
GEMM_PARAMS = Struct(
    "GemmParams",
    ("TensorMap", "weight_map token_map"),  # in place of `weights.data` and of `input`, with TMA
    ("TensorMap", "edge_map"),  # the weights again, for the k-blocks at either end of a row
    (WEIGHT_PARAMS, "weights"),
    (EPILOGUE_PARAMS, "epilogue"),
    ("const TokenTile*", "tiles"),
    ("const int*", "tile_count token_of_row slot_of_row"),
    ("int*", "ready_counters"),  # optional, by expert: the down GEMM waits for each to reach zero
    ("int*", "tile_counter"),  # how many tiles the blocks have claimed, beyond their first
    ("const u8*", "input"),  # by token or by row
    ("const float*", "input_scales"),  # block FP8: one for each 128 columns
    ("const float*", "row_scales"),  # optional: one for each row of `input`
    ("const float*", "slot_scales"),  # optional: routing weights that apply to the input
    ("u8*", "output"),  # by row, or by slot for a down GEMM that has a `slot_of_row`
    ("float*", "output_scales"),  # block FP8: [features / 128, output_scale_stride]
    ("i64", "input_scale_expert_offset"),  # in the batched form, beyond the rows' own
    ("u32", "input_stride output_stride"),  # bytes
    ("u32", "input_scale_row_stride input_scale_block_stride output_scale_stride"),
    ("int", "input_bytes"),  # of one row
    ("int", "first_column end_column"),  # of this launch; columns past the features become zeros
    ("int", "band"),  # token tiles that go through the weights together
    ("int", "prefetch_bytes"),  # of weights, by each multiprocessor
    ("int", "edge_blocks[2]"),  # how many k-blocks `edge_map` serves at each end
    (_HOOK_PARAMS, "hooks"),
)

DEQUANT_COLUMNS, TABLE_COLUMNS = 64, 128  # of a step

_SHARED_RESERVED_PER_BLOCK = 1024
_MOST_STAGES = 16
_QUEUE_BYTES = 128
_E2M1_TABLE_BYTES = 2048
_OPERANDS = {Format.FP16: "f16"}


class Output(enum.Enum):
    """What a GEMM writes. The values are the policies of gemm/outputs.cuh."""

    BF16 = "Store16Bit<Bf16>"
    FP16 = "Store16Bit<Fp16>"
    STATIC_FP8 = "StoreStaticFp8"
    BLOCK_FP8 = "StoreBlockFp8"
    NVFP4 = "StoreFp4<Nvfp4>"
    MXFP4 = "StoreFp4<Mxfp4>"


class Packing(enum.Enum):
    """How a decoded format lies in memory. The values are the policies of formats/layouts.cuh."""

    LINEAR = "LinearScales"
    SWIZZLED = "SwizzledScales"
    HOPPER = "HopperScales"  # the codes are interleaved too


@dataclass(frozen=True)
class Tile:
    """How a GEMM cuts its work. gemm/traits.cuh explains the terms."""

    tokens: int
    warpgroups: int = 1
    boxes: int = 1  # of 64 weight rows, for each warpgroup
    teams: int = 1  # 2 for ping-pong; tuning files store these names
    resident: int = 1  # blocks that fit one SM together
    steps: int = 1
    cluster: int = 1  # blocks that share their weights
    presorted: bool = False  # up only: the sort kernel copies each token to its rows
    tokens_on_m: bool = False  # block FP8 on Hopper; its sums round otherwise than the rest's
    batched: bool = False  # for the batched form alone: tokens by TMA, and all evict-first

    @property
    def rows(self) -> int:
        return 256 if self.tokens_on_m else 64 * self.boxes * self.warpgroups // self.teams

    @property
    def tile_warps(self) -> int:
        return 4 * self.warpgroups // self.teams

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def token_box_rows(self) -> int:
        """How many tokens TMA copies at a time, unless they are gathered."""
        return math.gcd(self.tokens, 16 if self.tokens <= 64 else 32)

    @property
    def name(self) -> str:
        """Such as n96_w2b2c2p: `n` tokens, then each field's initial. A count of 1 is left out."""
        counts = (self.warpgroups, self.boxes, self.teams, self.resident, self.steps, self.cluster)
        others = "".join(f"{key}{n}" for key, n in zip("wbtrsc", counts, strict=True) if n > 1)
        flags = "p" * self.presorted + "m" * self.tokens_on_m + "_batched" * self.batched
        return f"n{self.tokens}_{others}{flags}".rstrip("_")


@dataclass(frozen=True)
class Gemm:
    """Everything that changes a GEMM's code."""

    arch: str
    format: Format
    precision: Precision
    activation: ActivationKind | None  # None for the down GEMM
    output: Output
    tile: Tile
    shuffle: int = 0  # of the features, which the epilogue undoes
    up_first: bool = False
    packing: Packing = Packing.LINEAR
    zero_points: bool = False
    hooks: bool = False  # up only: see gemm/slot_hooks.cuh
    wide_groups: bool = False  # W4A8: each spans a step, so that four lanes can share a table

    @property
    def family(self) -> Family:
        return hardware(self.arch).family

    @property
    def dequantizes(self) -> bool:
        return self.precision is Precision.BF16

    @property
    def w4a4(self) -> bool:
        return self.precision is Precision.FP4

    @property
    def w4a8(self) -> bool:
        return self.precision is Precision.FP8_TABLE

    @property
    def mode(self) -> str:
        """Empty at the format's own precision."""
        if self.precision is self.format.spec.precision:
            return ""
        return "w4a4" if self.w4a4 else "w4a8" if self.w4a8 else "w8a16"

    @property
    def token_step(self) -> int:
        """Between the widths of its main loops."""
        tokens = self.tile.tokens
        if self.tile.tokens_on_m:
            return 64
        return 8 if tokens <= 32 else 16 if tokens <= 64 else self.family.wide_step

    @property
    def mma_widths(self) -> list[int]:
        """Each costs compile time, and tiles that are less than half full are few."""
        if self.tile.tokens_on_m:
            return [self.tile.rows]
        widths = range(self.token_step, self.tile.tokens + 1, self.token_step)
        # Half of so wide a tile already waits for its dequantising.
        narrow = () if self.dequantizes and self.tile.tokens > 128 else (8, 16, 32, 64)
        return [n for n in widths if 2 * n > self.tile.tokens or n in narrow]

    @property
    def gated(self) -> bool:
        return self.activation is not None and self.activation.gated

    @property
    def gathers_tokens(self) -> bool:
        """Whether it fetches them one by one. TMA can copy those that follow one another."""
        in_order = self.activation is None or self.tile.presorted or self.tile.batched
        return not (in_order and self.family.uses_tma)

    @property
    def features(self) -> int:
        """Of one tile."""
        return self.tile.rows // 2 if self.gated else self.tile.rows

    @property
    def stage_weight_bytes(self) -> int:
        """Of one row."""
        if self.w4a8:
            return TABLE_COLUMNS // self.format.packing
        return self.tile.steps * (
            DEQUANT_COLUMNS // self.format.packing if self.dequantizes else 128
        )

    @property
    def group_size(self) -> int:
        """The smallest that it takes. Zero points get no more room in a stage than scales alone."""
        return self.stage_weight_bytes // 2 if self.zero_points else self.format.group_size

    @functools.cached_property
    def stages(self) -> int:
        room = hardware(self.arch).shared_bytes // self.tile.resident - _SHARED_RESERVED_PER_BLOCK
        fitting = (n for n in range(_MOST_STAGES, 1, -1) if self._shared_bytes(n) <= room)
        return next(fitting, 2)

    @functools.cached_property
    def shared_bytes(self) -> int:
        return self._shared_bytes(self.stages)

    def _shared_bytes(self, stages: int) -> int:
        """An upper bound, which the kernel checks when it is compiled."""
        tile = self.tile
        operands = tile.rows * self.stage_weight_bytes + tile.steps * tile.tokens * 128
        round_tokens = 2048 * tile.warpgroups // (self.features * tile.teams)
        store = 4096 + (4096 if tile.tokens > round_tokens else 4 * tile.tokens)
        barriers = 16
        stage = operands + self._stage_scale_bytes + barriers
        tables = _E2M1_TABLE_BYTES if self.w4a8 and self.format.has_fp4_mma else 0
        return round_up(stages * stage + tile.warpgroups * store + tables + _QUEUE_BYTES, 1024)

    @property
    def _stage_scale_bytes(self) -> int:
        tile = self.tile
        if self.precision is Precision.FP8_BLOCK:
            return 4 * tile.tokens + 32
        format, scale = self.format, self.format.spec.scale
        if scale is None or not format.group_size:
            return 16
        groups = self.stage_weight_bytes * format.packing // self.group_size
        row = groups * (1 + self.zero_points) * scale.bits // 8
        if self.packing is Packing.SWIZZLED:
            blocks = 3 if self.gated else ceil_div(tile.rows, 128)
            return row * (128 * blocks + self.w4a4 * tile.tokens)
        return tile.rows * (row + 4)


@functools.cache
def gen_gemm_module(gemm: Gemm) -> Variant:
    tile = gemm.tile
    options = f"{gemm.group_size}, {int(gemm.zero_points)}{', 1' * gemm.wide_groups}"
    groups = f"<{options}>" if gemm.format.spec.groups else ""
    config: dict[str, Setting] = {
        "format": f"{camel_case(gemm.format)}{gemm.mode.capitalize()}Weights{groups}",
        "activation": camel_case(gemm.activation or ActivationKind.IDENTITY),
        "output": gemm.output.value,
        "is_up": gemm.activation is not None,
        "hooks": gemm.hooks,
        "shuffle": gemm.shuffle,
        "gate_first": not gemm.up_first,
        "scale_layout": gemm.packing.value,
        "hopper_codes": gemm.packing is Packing.HOPPER,
        "uses_tma": gemm.family.uses_tma,
        "gathers_tokens": gemm.gathers_tokens,
        "batched": tile.batched,
        "tokens_on_m": tile.tokens_on_m,
        "cluster": tile.cluster,
        "tokens": tile.tokens,
        "widths": sum(1 << width // 8 for width in gemm.mma_widths),
        "token_box_rows": tile.token_box_rows,
        "warpgroups": tile.warpgroups,
        "boxes": tile.boxes,
        "consumer_groups": tile.teams,
        "steps": tile.steps,
        "stages": gemm.stages,
        "resident_blocks": tile.resident,
        "shared_bytes": gemm.shared_bytes,
    }
    headers = []
    if gemm.family is WGMMA:
        config["consumer_registers"], config["producer_registers"] = _registers(gemm)
        operand = "e4m3" if gemm.precision.is_fp8 else _OPERANDS.get(gemm.format, "bf16")
        from_registers = gemm.dequantizes or gemm.w4a8
        headers.append(wgmma_header(operand, gemm.mma_widths, from_registers))
    source = f"gemm/{gemm.family.name}/gemm.cu"
    variant = gen_variant(_name(gemm), gemm.arch, source, GEMM_PARAMS, config, headers)
    return variant._replace(shared_bytes=gemm.shared_bytes)


def _registers(gemm: Gemm) -> tuple[int, int]:
    """What consumers and producers get after trading, or zeros if the even split is ample."""
    tile = gemm.tile
    if tile.tokens_on_m:
        return 216, 72
    even = 65536 // (tile.threads * tile.resident) // 8 * 8
    if even >= 96 + tile.boxes * tile.tokens:
        return 0, 0
    # Gathering keeps the index of every twelfth token in a register. The producer gets more for
    # that, unless the consumers hold two sets of block scales or have few registers anyway.
    gathers = gemm.gathers_tokens
    crowded = even < 128 or (gemm.format.tiled and gemm.gated and tile.tokens > 64)
    producer = 56 if gathers and not crowded else 40
    has_units = gemm.w4a8 and gemm.format.spec.table_units is not None
    if has_units and tile.boxes > 1 and gemm.packing is Packing.SWIZZLED and not gathers:
        producer = 24  # it only starts copies, and the decoder's unit needs the rest
    consumer = (even * (tile.warpgroups + 1) - producer) // tile.warpgroups // 8 * 8
    return min(consumer, 240), producer


def _name(gemm: Gemm) -> str:
    words = [
        "up" if gemm.activation else "down",
        short_name(gemm.arch),
        gemm.format.value,
        gemm.mode,
        gemm.zero_points and "zeros",
        gemm.wide_groups and "wide",
        gemm.activation and gemm.activation.value,
        gemm.output in (Output.STATIC_FP8, Output.BLOCK_FP8) and f"to_{gemm.output.name.lower()}",
        gemm.output is Output.FP16 and gemm.format.quantized and "to_fp16",
        gemm.hooks and "hooks",
        gemm.up_first and "upfirst",
        gemm.shuffle and f"shuffle{gemm.shuffle}",
        gemm.packing is not Packing.LINEAR and gemm.packing.name.lower(),
        gemm.tile.name,
    ]
    return "_".join(str(word) for word in words if word)
