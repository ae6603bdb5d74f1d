"""The batched form: tokens that an all-to-all has already brought to their experts."""

import torch
from torch import Tensor

from flashinfer_moe.core import Call, Counts, ExpertSet, Format, Tokens, checks
from flashinfer_moe.core.errors import BadValue
from flashinfer_moe.dispatch import Request, adapter


def batched_moe(
    x: Tensor,
    counts: Tensor,
    experts: ExpertSet,
    *,
    block_scale: Tensor | None = None,
    expected_count: int | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Runs each local expert on its own batch of tokens. The time taken follows the counts.

    Args:
        x: [E, capacity, H] tokens. Rows past a count may hold anything.
        counts: int32 [E], which only the device reads. Each is clamped to between 0 and capacity.
        experts: those held on this device. Their global ids play no part.
        block_scale: FP32 [E, capacity, H / 128] with any strides, if `x` is E4M3. That takes
            fp8_block experts, and gives BF16 unless `out` is FP16.
        expected_count: about how many tokens an expert will have. It chooses the tiles.
        out: [E, capacity, H], filled and returned. It may be `x`.
        workspace: as for `moe`, with E * capacity tokens of one slot each.

    Returns:
        [E, capacity, H] unweighted results. Rows past a count are not written.
    """
    checks.check_type("experts", experts, ExpertSet)
    checks.check_strided("x", x)
    if x.ndim != 3 or x.shape[0] != experts.num_experts or x.shape[2] != experts.hidden_size:
        expected = f"[{experts.num_experts}, capacity, {experts.hidden_size}]"
        raise checks.shape_error("x", x, expected)
    out_rows = None if out is None else _rows("out", out, x)
    options = (block_scale, expected_count, out_rows, workspace)
    result = _run(_rows("x", x, x), counts, experts, *options)
    return result.view(x.shape) if out is None else out


def _rows(name: str, batches: Tensor, like: Tensor) -> Tensor:
    checks.check_strided(name, batches)
    checks.check_shape(name, batches, like.shape)
    experts, capacity, hidden = batches.shape
    if experts > 1 and capacity > 1 and batches.stride(0) != capacity * batches.stride(1):
        raise BadValue(name, f"has strides {batches.stride()}; expected no gaps between batches")
    return batches.view(experts * capacity, hidden)


@adapter({"the block scale of x": "block_scale"})
def _run(
    x: Tensor,
    counts: Tensor,
    experts: ExpertSet,
    block_scale: Tensor | None,
    expected_count: int | None,
    out: Tensor | None,
    workspace: Tensor | None,
) -> Request[Tensor]:
    capacity = x.shape[0] // experts.num_experts
    choice = Counts(counts, capacity)
    if expected_count is not None:
        checks.check_range("expected_count", expected_count, 0)
        choice = Counts(counts, capacity, max(expected_count, 1))
    if block_scale is None and x.dtype is not Format.FP8_BLOCK.dtype:
        tokens, dtype = Tokens(x), x.dtype
    else:
        tokens = Tokens(x, Format.FP8_BLOCK, block_scale, batches=experts.num_experts)
        dtype = torch.float16 if out is not None and out.dtype is torch.float16 else torch.bfloat16
    return Request(Call(tokens, experts, choice, dtype, out, workspace))
