"""The form in which each precision's GEMMs read activations, and the buffers that hold them."""

from typing import NamedTuple

from flashinfer_moe.core import FP8_BLOCK_SIZE, Precision, round_up
from flashinfer_moe.kernels.gemm import DEQUANT_COLUMNS, TABLE_COLUMNS, Output, Tile
from flashinfer_moe.kernels.routing import Conversion
from flashinfer_moe.runtime.cuda.plan import Chunk, Rows
from flashinfer_moe.runtime.cuda.shape import LayerShape

CONVERTED_BYTES = 8 << 20


class Operands(NamedTuple):
    """What makes the operands of the two GEMMs."""

    tokens: Conversion  # by the routing kernel
    output: Output  # of the up GEMM
    requantize: Conversion = Conversion.NONE  # what another kernel then has to make of that


def operands(shape: LayerShape, up_tile: Tile) -> Operands:
    def unless_given(conversion: Conversion) -> Conversion:
        return Conversion.NONE if shape.quantized_tokens else conversion

    match shape.precision:
        case Precision.BF16:
            return Operands(Conversion.DEQUANT_ORDER, Output.BF16)
        case Precision.FP8_BLOCK if up_tile.rows // (1 + shape.activation.gated) >= FP8_BLOCK_SIZE:
            return Operands(unless_given(Conversion.BLOCK_FP8), Output.BLOCK_FP8)
        case Precision.FP8_BLOCK:
            return Operands(unless_given(Conversion.BLOCK_FP8), Output.BF16, Conversion.BLOCK_FP8)
        case Precision.FP8_TABLE:
            return Operands(Conversion.TABLE_FP8, Output.BF16, Conversion.TABLE_FP8)
        case Precision.FP8_ROW:
            cast = Conversion.STATIC_FP8 if shape.static_scales else Conversion.TOKEN_FP8
            if shape.static_activations:
                return Operands(unless_given(cast), Output.STATIC_FP8)
            return Operands(unless_given(cast), Output.BF16, Conversion.TOKEN_FP8)
    return Operands(Conversion.NONE, Output[shape.format.name])


def operand_bytes(shape: LayerShape, columns: int) -> int:
    """Of one row of activations, as the layer's GEMMs read it."""
    if shape.dequantizes:
        return 2 * round_up(columns, DEQUANT_COLUMNS)
    if shape.w4a8:
        return round_up(columns, TABLE_COLUMNS)
    return columns * shape.format.spec.element.bits // 8


def finds_units(shape: LayerShape) -> bool:
    """Whether FP8 tables count in a unit that depends on the scales."""
    return shape.w4a8 and shape.format.spec.table_units is not None


def fp4_stride(shape: LayerShape, columns: int) -> int:
    """Of 4-bit activations, each row of which ends in its scales."""
    return operand_bytes(shape, columns) + round_up(shape.format.scale_columns(columns), 16)


def activation_stride(shape: LayerShape) -> int:
    """Bytes between the up GEMM's rows. FP8 with dynamic scales may first be written as BF16."""
    if shape.w4a4:
        return fp4_stride(shape, shape.intermediate)
    size = operand_bytes(shape, shape.intermediate)
    return size if shape.static_activations else max(size, 2 * shape.intermediate)


def presorted_stride(shape: LayerShape) -> int:
    """Bytes between presorted tokens, each of which leaves room for a result."""
    return max(2 * shape.hidden, operand_bytes(shape, shape.hidden))


def input_buffer(shape: LayerShape, tokens: int, up_tile: Tile) -> str | None:
    """Where the tokens lie once they have the up GEMM's form. None if they come in it."""
    if shape.w4a4 or up_tile.presorted:
        return "results"
    if operands(shape, up_tile).tokens is Conversion.NONE:
        return None
    fit = tokens * operand_bytes(shape, shape.hidden) <= CONVERTED_BYTES
    return "converted_tokens" if fit else "results"


def input_rows(chunk: Chunk, shape: LayerShape, tokens: int, up_tile: Tile) -> Rows:
    if (buffer := input_buffer(shape, tokens, up_tile)) is None:
        return chunk.rows(chunk.call.tokens.data)
    if up_tile.presorted:
        return Rows(chunk.scratch[buffer], presorted_stride(shape))
    stride = (fp4_stride if shape.w4a4 else operand_bytes)(shape, shape.hidden)
    return Rows(chunk.scratch[buffer], stride)
