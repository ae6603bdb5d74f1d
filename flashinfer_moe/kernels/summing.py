"""Variants of the down GEMM that also sums. summing/summing.cu explains it."""

import functools

from flashinfer_moe.core import Format
from flashinfer_moe.kernels.gemm import GEMM_PARAMS, Tile
from flashinfer_moe.kernels.hardware import short_name
from flashinfer_moe.kernels.params import Struct, camel_case
from flashinfer_moe.kernels.routing import FINALIZE_PARAMS, SPAN_PARAMS
from flashinfer_moe.kernels.source import Setting, Variant, gen_variant
from flashinfer_moe.kernels.wgmma import wgmma_header

SUMMING_PARAMS = Struct(
    "SummingParams",
    (GEMM_PARAMS, "gemm"),
    (FINALIZE_PARAMS, "sum"),
    (SPAN_PARAMS, "spans"),
    ("int*", "slabs_summed"),  # by a summer's first token
    ("int", "most_polls"),
)

TILE = Tile(192, 2)  # its rows of weights are a slab
MOST_DEPTH, MOST_SLOTS = 256, 16
BLOCK_TOKENS, BLOCK_TILES = 32, 32  # the most that a block sums, and multiplies
THREADS, FINISH_THREADS = 640, 256
_SHARED_BYTES = 202 << 10


@functools.cache
def gen_summing_modules(dtype: Format, shuffle: int, arch: str) -> tuple[Variant, Variant]:
    """The GEMM, and the kernel that finishes its sums."""
    config: dict[str, Setting] = {
        "number": camel_case(dtype),
        "shuffle": shuffle,
        "shared_bytes": _SHARED_BYTES,
    }
    name = f"summing_{short_name(arch)}_{dtype}{f'_shuffle{shuffle}' if shuffle else ''}"
    header = wgmma_header("e4m3", [TILE.rows], from_registers=False)
    variant = gen_variant(name, arch, "summing/summing.cu", SUMMING_PARAMS, config, [header])
    return variant._replace(shared_bytes=_SHARED_BYTES), variant._replace(entry="finish")
