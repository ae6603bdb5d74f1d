"""MXFP4 weights as `use_wfp4afp8_humming` takes them: with few enough exponents for FP8."""

from typing import cast

import torch
from torch import Tensor

from flashinfer_moe.compat.layouts import check_expert_bytes
from flashinfer_moe.core import Format, checks, codecs, layouts, storage

__all__ = ["preprocess_moe_weights_for_sm90_mixed_gemm_humming"]

_WIDEST_RANGE = 11
# The call is given `64 * residual`, so an offset o stands for 2^(o - 6). UE8M0 has this added.
_OFFSET_TO_UE8M0 = 127 - 6
_MINUS_ZERO = 8


def preprocess_moe_weights_for_sm90_mixed_gemm_humming(
    weight: Tensor, raw_scale: Tensor, max_range: int = 11, *, interleave: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, an offset for each block and a residual for each expert: `e2m1 * 2^offset * residual`.

    A block whose scale lies more than `max_range` below its expert's largest is rounded anew.
    With `interleave`, codes and offsets are for `cutlass_fused_moe` alone, which also takes
    `64 * residual`. They then have FlashInfer's shapes, but the bytes of `Experts.repack()`.
    """
    checks.check_range("max_range", max_range, 0, _WIDEST_RANGE)
    block_bytes = Format.MXFP4.group_size // Format.MXFP4.packing
    tile = (layouts.SCALE_TILE_ROWS, layouts.SCALE_TILE_COLUMNS) if interleave else (1, 1)
    check_expert_bytes("weight", weight, tile[0], tile[1] * block_bytes)
    if weight.numel() == 0:
        raise checks.shape_error("weight", weight, "no empty dimension")
    checks.check_tensor("raw_scale", raw_scale, (torch.uint8,), weight.device)
    checks.check_shape("raw_scale", raw_scale, (*weight.shape[:2], weight.shape[2] // block_bytes))

    def convert(expert: int) -> tuple[Tensor, Tensor, Tensor]:
        exponents = raw_scale[expert].int()
        lowest = exponents.min().maximum(exponents.max() - max_range)
        codes = _divided(weight[expert], (lowest - exponents).clamp(min=0))
        offsets = ((exponents - lowest).clamp(min=0) + 1).byte()
        if interleave:
            swizzled = layouts.swizzle_scales(offsets + _OFFSET_TO_UE8M0)
            offsets = swizzled.view(len(codes) // layouts.HOPPER_TILE_ROWS, -1, 16, 16)
        return codes, offsets, (lowest - 128).double().exp2().float()

    return cast(tuple[Tensor, Tensor, Tensor], tuple(storage.stack(convert, len(weight))))


def _divided(packed: Tensor, powers: Tensor) -> Tensor:
    """Each block's codes divided by 2^power. Ties go away from zero."""
    codes = codecs.unpack_nibbles(packed).unflatten(-1, (powers.shape[-1], -1))
    codes = codes.masked_fill(codes == _MINUS_ZERO, 0)
    sizes = codecs.decode_e2m1(codes).abs() * codecs.decode_ue8m0(
        (127 - powers[..., None]).clamp(min=0).byte()
    )
    steps = sizes.new_tensor(codecs.E2M1_MAGNITUDES)
    nearest = torch.bucketize(sizes, (steps[:-1] + steps[1:]) / 2, out_int32=True, right=True)
    return codecs.pack_nibbles((nearest.byte() | codes & _MINUS_ZERO).flatten(-2))
