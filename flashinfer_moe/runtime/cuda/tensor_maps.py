"""Describes stored weights to TMA, so that every layout arrives as the same tile."""

import ctypes
import functools
from typing import NamedTuple

from torch import Tensor

from flashinfer_moe.jit import check, driver
from flashinfer_moe.kernels.gemm import Gemm
from flashinfer_moe.kernels.params import Fields, TensorMap
from flashinfer_moe.runtime.cuda.plan import Rows

_MAP_BYTES, _LINE = 128, 128
_EDGE_BLOCKS = [1, 2]  # the last k-block of such a row is mostly a partial one
_STREAMING_TOKENS = 32  # up to here, memory alone limits a tile
_WIDE_TOKENS = 128  # from here on, fetching the next k-block's line early loses up to 3%


class Geometry(NamedTuple):
    """Five dimensions of bytes, innermost first. The innermost has no stride."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


def weight_geometry(gemm: Gemm, weights: Fields) -> Geometry:
    """The dimensions that the weights' producer expects, from a `WeightParams`."""
    blocks, features = weights["column_blocks"], weights["features"]
    row_bytes, matrices = weights["row_bytes"] // blocks, weights["experts"] * blocks
    row_stride, next_matrix = weights["row_stride"], weights["matrix_stride"]
    box_bytes, box_rows = gemm.stage_weight_bytes, gemm.tile.rows // gemm.tile.cluster
    if not gemm.gated:
        return Geometry(
            (row_bytes, features, 1, 1, matrices),
            (row_stride, next_matrix, next_matrix, next_matrix),
            (box_bytes, box_rows, 1, 1, 1),
        )
    steps = (weights["row_step"], weights["half_step"], weights["group_step"])
    turn = min(1 << weights["log2_turn"], features)
    turns, groups = features // turn, box_rows // 16
    box_groups = min(groups, turn // 8) if weights["log2_turn"] < 31 else groups
    assert groups % box_groups == 0
    return Geometry(
        (row_bytes, 8, 2, turn // 8, matrices * turns),
        (*(step * row_stride for step in steps), next_matrix // turns),
        (box_bytes, 8, 2, box_groups, groups // box_groups),
    )


def of_weights(gemm: Gemm, weights: Fields, data: Tensor) -> Fields:
    """Promoting a fetch to two lines suits DRAM, and wastes what is not used before L2 drops it."""
    geometry, tile = weight_geometry(gemm, weights), gemm.tile

    def promoted_to(size: int) -> TensorMap:
        return TensorMap(
            _encode(data.get_device(), data.data_ptr(), geometry, size), weights["data"]
        )

    if geometry.box[0] < _LINE or tile.tokens >= _WIDE_TOKENS:
        return {"weight_map": promoted_to(_LINE)}
    if geometry.strides[0] % (2 * _LINE) == 0 or geometry.sizes[0] == _LINE:
        return {"weight_map": promoted_to(2 * _LINE)}
    if tile.tokens > _STREAMING_TOKENS:
        return {"weight_map": promoted_to(_LINE)}
    # At a row's ends the rest of a fetch belongs to another row, which needs it a whole tile apart.
    return {
        "weight_map": promoted_to(2 * _LINE),
        "edge_map": promoted_to(0),
        "edge_blocks": _EDGE_BLOCKS,
    }


def of_tokens(gemm: Gemm, rows: Rows, count: int, row_bytes: int, like: Tensor) -> TensorMap:
    """For tiles whose tokens follow one another. Until launch, it points at `like`."""
    assert rows.start is not None
    strides, box = (
        (rows.stride, *[count * rows.stride] * 3),
        (128, gemm.tile.token_box_rows, 1, 1, 1),
    )
    geometry = Geometry((row_bytes, count, 1, 1, 1), strides, box)
    promotion = _LINE if rows.stride % (2 * _LINE) else 2 * _LINE
    return TensorMap(_encode(like.get_device(), like.data_ptr(), geometry, promotion), rows.start)


@functools.lru_cache(maxsize=64)
def _encode(device_number: int, start: int, geometry: Geometry, promotion: int) -> bytes:
    cuda, size = driver.api(), f"L2_{promotion}B" if promotion else "NONE"
    with driver.current(driver.primary_context(device_number)):
        result = cuda.cuTensorMapEncodeTiled(
            cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            len(geometry.sizes),
            start,
            [cuda.cuuint64_t(size) for size in geometry.sizes],
            [cuda.cuuint64_t(stride) for stride in geometry.strides],
            [cuda.cuuint32_t(size) for size in geometry.box],
            [cuda.cuuint32_t(1)] * len(geometry.sizes),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{geometry.box[0]}B"),
            getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_{size}"),
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    tensor_map = check(result)
    return ctypes.string_at(tensor_map.getPtr(), _MAP_BYTES)
