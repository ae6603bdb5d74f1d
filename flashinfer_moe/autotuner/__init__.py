"""Times the tactics of an operation, and remembers those that clearly beat its default.

The names here are FlashInfer's and know nothing of MoE. `backend` applies them to our kernels.
"""

from flashinfer_moe.autotuner.file import TuningFileError
from flashinfer_moe.autotuner.runner import (
    ConstraintSpec,
    DynamicTensorSpec,
    OptimizationProfile,
    TunableRunner,
    TuningConfig,
)
from flashinfer_moe.autotuner.tuner import AutoTuner, TuningWarning, autotune

__all__ = [
    "AutoTuner",
    "ConstraintSpec",
    "DynamicTensorSpec",
    "OptimizationProfile",
    "TunableRunner",
    "TuningConfig",
    "TuningFileError",
    "TuningWarning",
    "autotune",
]
