"""A whole MoE block as a torch module: router, routed experts and shared expert."""

from flashinfer_moe.layer.module import MoELayer

__all__ = ["MoELayer"]
