"""Variants of the kernels that W4A4 and W4A8 need besides their GEMMs."""

import functools

from flashinfer_moe.core import Format
from flashinfer_moe.kernels.hardware import short_name
from flashinfer_moe.kernels.params import Struct, camel_case
from flashinfer_moe.kernels.source import Setting, Variant, gen_variant

GATHER_PARAMS = Struct(
    "GatherParams",
    ("const u8*", "tokens"),  # BF16
    ("const float*", "divisors"),  # by expert; null means ones
    ("const TokenTile*", "tiles"),
    ("const int*", "tile_count token_of_row"),
    ("u8*", "rows"),
    ("i64", "token_stride row_stride"),  # bytes
    ("int", "divisor_stride columns"),
    ("int", "tile_blocks"),  # that share the rows of one tile
)
_SCALE_RANGE = Struct(
    "ScaleRange",
    ("const u8*", "scales"),
    ("int", "chunks"),  # of 16 bytes, for each expert
    ("int", "zero_points fp16_scales"),
)
UNITS_PARAMS = Struct(
    "TableUnitsParams",
    (_SCALE_RANGE, "matrices[2]"),
    ("float*", "units"),  # [2, experts]
    ("int", "experts"),
)
# One word for each lane, in which bit i is set if CHECKS[i] failed.
CHECK_PARAMS = Struct("CheckParams", ("u32*", "mismatches"))
CHECKS = ("conversion to E2M1", "NVFP4 MMA", "MXFP4 MMA")

UNITS_IN_FLIGHT = 12  # loads of 16 bytes, for each thread
GATHER_THREADS = 256
GATHER_ROWS = 4  # of one block
CHECK_THREADS = 32


@functools.cache
def gen_gather_module(format: Format, arch: str) -> Variant:
    """Quantises BF16 tokens to NVFP4 or MXFP4, in the order of their rows."""
    name = f"gather_{short_name(arch)}_to_{format.value}"
    config: dict[str, Setting] = {
        "recipe": camel_case(format),
        "threads": GATHER_THREADS,
        "rows": GATHER_ROWS,
    }
    return gen_variant(name, arch, "quantize/gather_fp4.cu", GATHER_PARAMS, config)


@functools.cache
def gen_table_units_module(format: Format, arch: str) -> Variant:
    scale, units = format.spec.scale, format.spec.table_units
    assert scale is not None
    assert units is not None
    config: dict[str, Setting] = {
        "scale_bytes": scale.bits // 8,
        "log2_units": units.bit_length() - 1,
        "in_flight": UNITS_IN_FLIGHT,
    }
    name = f"units_{short_name(arch)}_{format.value}"
    return gen_variant(name, arch, "quantize/units.cu", UNITS_PARAMS, config)


@functools.cache
def gen_check_module(arch: str) -> Variant:
    return gen_variant(f"check_{short_name(arch)}_fp4", arch, "gemm/mma/fp4_check.cu", CHECK_PARAMS)
