"""Variants of the kernel behind FlashInfer's block quantisers."""

from flashinfer_moe.jit import JitSpec
from flashinfer_moe.kernels.params import Params
from flashinfer_moe.kernels.source import camel_case, kernel_spec
from flashinfer_moe.model import Format

QUANTIZE_PARAMS = Params("quantize/quantize.cu", "QuantizeParams")
QUANTIZE_THREADS = 256

_OLDEST_WITH_E4M3 = 89  # the conversion instruction came with Ada


def has_quantizer(format: Format, arch: str) -> bool:
    """MXFP4 is the one format with neither E4M3 scales nor E4M3 elements."""
    return format is Format.MXFP4 or int(arch.removeprefix("sm_").rstrip("af")) >= _OLDEST_WITH_E4M3


def gen_quantize_module(source: Format, format: Format, arch: str) -> JitSpec:
    """Quantises BF16 or FP16 rows to NVFP4, MXFP4 or MXFP8."""
    name = f"quantize_{arch.replace('_', '')}_{source.value}_to_{format.value}"
    config: dict[str, int | str] = {
        "number": camel_case(source),
        "recipe": camel_case(format),
        "threads": QUANTIZE_THREADS,
    }
    return kernel_spec(name, arch, "quantize/quantize.cu", config)


def quantizer_specs(arch: str) -> list[JitSpec]:
    """Every variant that `arch` can run."""
    return [
        gen_quantize_module(source, format, arch)
        for format in (Format.NVFP4, Format.MXFP4, Format.MXFP8)
        for source in (Format.BF16, Format.FP16)
        if has_quantizer(format, arch)
    ]
