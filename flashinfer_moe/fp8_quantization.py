"""FlashInfer's import path `fp8_quantization`."""

from flashinfer_moe.fused_moe.quantizers import mxfp8_dequantize_host, mxfp8_quantize

__all__ = ["mxfp8_dequantize_host", "mxfp8_quantize"]
