"""One expert's two GEMMs and activation."""

from __future__ import annotations

import torch
from torch import Tensor

from flashinfer_moe.backends.reference.activations import activate
from flashinfer_moe.model import ActivationKind, ExpertSet, Format, Tokens, Weight, codecs


def gemm_input(tokens: Tokens, w13: Weight) -> Tensor:
    """The FP64 values that the first GEMM sees in place of the tokens."""
    if not tokens.format.quantized:
        return _round_for(w13, tokens.data, w13.input_scale)
    values = tokens.decode()
    values = (values.bfloat16() if w13.format.row_block else values).double()
    return values if tokens.scale is None else values * tokens.scale[:, None]


def run_expert(experts: ExpertSet, expert: int, x: Tensor) -> Tensor:
    """The FP64 result of one local expert for rows of `gemm_input`."""
    z = _linear(experts, expert, x, experts.w13, experts.b13)
    h = activate(experts.activation.kind, z, *_parameters(experts, expert))
    h = _round_intermediate(experts, expert, h)
    return _linear(experts, expert, h, experts.w2, experts.b2)


def _linear(
    experts: ExpertSet, expert: int, x: Tensor, weight: Weight, bias: Tensor | None
) -> Tensor:
    matrix = weight.decode(expert)
    if weight.format is Format.MXINT4:
        matrix = matrix.bfloat16()  # the only format whose decoded values BF16 cannot hold
    result = (x @ matrix.double().T) * weight.row_scales(expert)
    if bias is None:
        return result
    return result + weight.layout.logical_rows(bias[expert]) * _unit(experts, expert, weight)


def _unit(experts: ExpertSet, expert: int, weight: Weight) -> Tensor:
    """What turns this GEMM's bias and limits into real units."""
    in_accumulator_units = experts.folded is not None and experts.folded.accumulator_units
    return _entry(experts, expert, weight.scale if in_accumulator_units else None)


def _parameters(experts: ExpertSet, expert: int) -> tuple[Tensor, Tensor, Tensor]:
    activation = experts.activation
    given = (activation.alpha, activation.beta, activation.limit)
    alpha, beta, limit = (
        _entry(experts, expert, value, default)
        for value, default in zip(given, activation.defaults, strict=True)
    )
    unit = _unit(experts, expert, experts.w13)
    # Situ's beta is a cap on real values, not a term added to the accumulator.
    if isinstance(activation.beta, Tensor) and activation.kind is not ActivationKind.SITU:
        beta = beta * unit
    if isinstance(activation.limit, Tensor):
        limit = limit * unit
    return alpha, beta, limit


def _round_intermediate(experts: ExpertSet, expert: int, h: Tensor) -> Tensor:
    w2, folded = experts.w2, experts.folded
    if folded is not None:
        h = h * _entry(experts, expert, folded.multiplier) / _entry(experts, expert, folded.divisor)
    dtype = torch.bfloat16 if w2.format.quantized else w2.format.dtype
    static = folded is not None or w2.input_scale is not None
    # A static scale divides h before it is rounded to 16 bits, which leaves a cast at scale 1.
    scale = _entry(experts, expert, w2.input_scale)
    return _round_for(w2, (h / scale).to(dtype), torch.ones_like(scale) if static else None) * scale


def _round_for(weight: Weight, rows: Tensor, static_scale: Tensor | None) -> Tensor:
    """FP64 `rows`, rounded to the precision at which they meet `weight`."""
    if not weight.format.quantized:
        return rows.double()
    if weight.format.row_block:
        return rows.bfloat16().double()
    if weight.format is Format.FP8_BLOCK:
        return codecs.dequantize(*codecs.quantize_fp8(rows), Format.FP8_BLOCK).double()
    rows = rows.float()
    if static_scale is None:
        scale = codecs.fp8_scale(rows.abs().amax(-1, keepdim=True))
    else:
        scale = static_scale.reshape(())
    return codecs.encode_e4m3(rows / scale).double() * scale


def _entry(
    experts: ExpertSet, expert: int, value: Tensor | float | None, default: float = 1.0
) -> Tensor:
    """One expert's FP64 share of a value that is given for all the experts, or for each."""
    if isinstance(value, Tensor):
        return (value if value.numel() == 1 else value[expert]).double().reshape(())
    number = default if value is None else value
    return torch.tensor(number, dtype=torch.float64, device=experts.device)
