"""The layer on our kernels: plan it, as a pure function of sizes, then launch."""

from flashinfer_moe.backends.cuda.run import route, run, warmup, workspace_size
from flashinfer_moe.backends.cuda.shape import LayerShape, refusal
from flashinfer_moe.backends.cuda.variants import specs_for_all_sizes, specs_for_layer

__all__ = [
    "LayerShape",
    "refusal",
    "route",
    "run",
    "specs_for_all_sizes",
    "specs_for_layer",
    "warmup",
    "workspace_size",
]
