"""Variants of the kernels around the GEMMs: route, sort, batches, requantize and finalize."""

import enum
import functools

from flashinfer_moe.core import Format, Scoring, ceil_div
from flashinfer_moe.kernels.hardware import short_name
from flashinfer_moe.kernels.params import DTYPE, Enum, Struct, camel_case
from flashinfer_moe.kernels.source import Variant, gen_variant

SCORING = Enum.of("Scoring", Scoring)
NORMALIZATION = Enum("Normalization", kNone=None, kAddToSum="add", kFloorSum="floor")
# Either `logits` and a rule, or `ids` and optional `weights` that are already chosen.
CHOICE_PARAMS = Struct(
    "ChoiceParams",
    ("const void*", "logits bias ids weights"),
    ("void*", "weights_out"),  # this and the next two are optional copies for the caller
    ("int*", "ids_out"),
    ("short*", "short_ids_out"),
    ("i64", "logits_stride"),
    ("int", "tokens slots"),  # slots of one token
    ("int", "experts top_k groups top_groups select_on_score packed"),
    ("float", "scale"),
    (SCORING, "scoring"),
    (NORMALIZATION, "normalization"),
    (DTYPE, "logits_dtype bias_dtype ids_dtype weights_dtype"),
)
# From a global id to a local expert: by the map if there is one, or else by `first`.
LOCAL_EXPERTS = Struct("LocalExperts", ("const int*", "map"), ("int", "first count map_size"))
# A GEMM wants an expert's rows cut in multiples of `step` up to `tokens`, and into a multiple of
# `cluster` tiles.
_TILING = Struct("Tiling", ("TokenTile*", "tiles"), ("int", "tokens step cluster"))
_SORT_PARAMS = Struct(
    "SortParams",
    (LOCAL_EXPERTS, "local"),
    ("int*", "counts"),  # [blocks, local experts]: how many slots each block gave each expert
    ("int*", "placements"),  # by slot
    ("float*", "slot_weights"),  # null if there is only the choice to make
    ("int*", "result_of_slot"),  # -1 where the slot is empty
    ("int*", "token_of_row slot_of_row"),
    ("int", "results_by_row"),  # a result's number is then its row, and otherwise its slot
    (_TILING, "up down"),
    ("int*", "totals"),  # up tiles, down tiles
    ("int*", "tile_counters"),  # MAX_GEMM_LAUNCHES counters to clear
    ("int*", "ready_counters"),  # by expert: how often the up GEMM's warps have yet to signal
    ("int", "tile_signals"),  # how often they do for one tile of tokens
    ("int", "first_slot"),  # of this chunk of the batch
    ("int", "blocks block_tokens sorts_in_route"),
)
# The summing down GEMM takes a span of tokens at a time, each with its own tiles.
SPAN_PARAMS = Struct(
    "SpanParams",
    ("TokenTile*", "tiles"),
    ("int*", "tile_counts"),
    ("int*", "unfinished"),  # by span and slab: how many of the `storers` have yet to store it
    ("int", "blocks tokens"),  # of the sort, in a span; zero if there are none
    ("int", "tile_stride slabs counter_stride storers"),
)
CONVERT_PARAMS = Struct(
    "ConvertParams",
    ("const u8*", "source source_scales"),  # the scales are those of MXFP8 and NVFP4 sources
    ("const float*", "static_scale"),
    ("u8*", "target"),
    ("float*", "target_scales"),
    ("i64", "source_stride target_stride"),  # bytes
    ("int", "rows columns"),
    ("int", "first_row swizzled_scales"),  # of `source_scales`, which is not cut into chunks
)
REQUANTIZE_PARAMS = Struct(
    "RequantizeParams",
    (CONVERT_PARAMS, "convert"),
    ("const struct TokenTile*", "tiles"),  # the up GEMM's
    ("const int*", "tile_count"),
    ("int*", "ready_counters"),  # optional
    ("int", "tile_blocks warp_rows"),
    ("int", "late_tiles"),  # which the up GEMM may still be at
)
ROUTE_PARAMS = Struct(
    "RouteParams",
    (CHOICE_PARAMS, "choice"),
    (_SORT_PARAMS, "sort"),
    (CONVERT_PARAMS, "convert"),
    (SPAN_PARAMS, "spans"),
    ("int", "presorts"),  # the sort kernel converts, and its target's rows are the sorted ones
)
BATCHES_PARAMS = Struct(
    "BatchesParams",
    (_SORT_PARAMS, "sort"),
    (CONVERT_PARAMS, "convert"),  # its rows are the chunk's tokens, whether they exist or not
    ("const int*", "counts"),
    ("i64", "first_token"),
    ("int", "capacity"),
    ("int", "scale_padding"),  # rows between one batch's swizzled scale bytes and the next one's
)
FINALIZE_PARAMS = Struct(
    "FinalizeParams",
    ("const uint4*", "rows"),  # [tokens * slots, row_chunks], aligned to 128 bytes
    ("const int*", "result_of_slot"),
    ("const float*", "slot_weights"),  # null means ones
    ("u8*", "out"),
    ("i64", "out_stride"),  # bytes
    ("int", "tokens slots warp_tokens"),
    ("int", "chunks row_chunks"),  # of eight values: to be summed, and in a whole row
)

EXPERT_BUCKETS = (128, 256, 512, 1024, 2048)
SORT_THREADS = 1024
BATCHES_THREADS = REQUANTIZE_THREADS = 256
FINALIZE_THREADS = 128
FINALIZE_WARP_COLUMNS, FINALIZE_WARP_SLOTS = 256, 8
MAX_ROUTING_BLOCKS = 128  # each block of the sort reads the counts of all
MAX_GEMM_LAUNCHES = 32  # the sort clears a counter for each
_PIECE_COLUMNS = 1024  # what one warp converts at a time

SOURCES = {
    Format.BF16: "From16Bit<Bf16>",
    Format.FP16: "From16Bit<Fp16>",
    Format.FP8_TENSOR: "FromFp8",
    Format.FP8_BLOCK: "FromFp8",
    Format.MXFP8: "FromMxfp8",
    Format.NVFP4: "FromNvfp4",
}


class Conversion(enum.Enum):
    """What rows of activations become. The values are the policies of routing/convert.cuh."""

    NONE = "Unconverted"
    STATIC_FP8 = "ToStaticFp8"
    TOKEN_FP8 = "ToTokenFp8"
    BLOCK_FP8 = "ToBlockFp8"
    DEQUANT_ORDER = "ToDequantOrder"
    TABLE_FP8 = "ToTableFp8"

    @property
    def scales_rows(self) -> bool:
        """Whether each row gets one scale."""
        return self in (Conversion.TOKEN_FP8, Conversion.TABLE_FP8)


def expert_bucket(experts: int) -> int:
    return next((size for size in EXPERT_BUCKETS if experts <= size), EXPERT_BUCKETS[-1])


def route_threads(bucket: int) -> int:
    """The largest block. Many experts need more registers than a full one leaves."""
    return 1024 if bucket <= 256 else 512 if bucket <= 1024 else 256


def conversion_warps(conversion: Conversion, columns: int) -> int:
    """How many warps share one row."""
    return 1 if conversion.scales_rows else ceil_div(columns, _PIECE_COLUMNS)


@functools.cache
def gen_route_module(bucket: int, source: Format, conversion: Conversion, arch: str) -> Variant:
    """Routes among at most `bucket` experts, and converts tokens of format `source`."""
    name = f"route_{short_name(arch)}_e{bucket}{_conversion_name(source, conversion)}"
    config: dict[str, int | str] = {
        "experts_per_lane": bucket // 32,
        "max_threads": route_threads(bucket),
        "source": SOURCES[source],
        "target": conversion.value,
    }
    return gen_variant(name, arch, "routing/route.cu", ROUTE_PARAMS, config)


@functools.cache
def gen_sort_module(
    arch: str, source: Format = Format.BF16, conversion: Conversion = Conversion.NONE
) -> Variant:
    """The conversion is that of presorted tokens."""
    name = f"sort_{short_name(arch)}{_conversion_name(source, conversion)}"
    config: dict[str, int | str] = {"source": SOURCES[source], "target": conversion.value}
    return gen_variant(name, arch, "routing/sort.cu", ROUTE_PARAMS, config)


@functools.cache
def gen_batches_module(arch: str, source: Format, conversion: Conversion) -> Variant:
    name = f"batches_{short_name(arch)}{_conversion_name(source, conversion)}"
    config: dict[str, int | str] = {
        "converts": conversion is not Conversion.NONE,
        "source": SOURCES[source],
        "target": conversion.value,
    }
    return gen_variant(name, arch, "routing/batches.cu", BATCHES_PARAMS, config)


@functools.cache
def gen_requantize_module(conversion: Conversion, arch: str) -> Variant:
    name = f"requantize_{short_name(arch)}_to_{conversion.name.lower()}"
    return gen_variant(
        name, arch, "quantize/requantize.cu", REQUANTIZE_PARAMS, {"target": conversion.value}
    )


@functools.cache
def gen_finalize_module(dtype: Format, arch: str) -> Variant:
    name = f"finalize_{short_name(arch)}_{dtype.value}"
    return gen_variant(
        name, arch, "finalize/finalize.cu", FINALIZE_PARAMS, {"number": camel_case(dtype)}
    )


def _conversion_name(source: Format, conversion: Conversion) -> str:
    return "" if conversion is Conversion.NONE else f"_{source}_to_{conversion.name.lower()}"
