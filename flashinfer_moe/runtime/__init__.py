"""What runs a layer: our kernels for CUDA tensors, and a reference in PyTorch for the CPU's."""

import os

import torch
from torch import Tensor

LIMIT_VARIABLE = "FLASHINFER_MOE_MAX_WORKSPACE_MB"
_LIMIT_KEY, _VARIABLES = os.environ.encodekey(LIMIT_VARIABLE), vars(os.environ)["_data"]


def limit_setting() -> str:
    """Every call asks, and `os.environ.get` takes microseconds to find that a name is unset."""
    return os.environ[LIMIT_VARIABLE] if _LIMIT_KEY in _VARIABLES else ""


def has_kernels(tensor: Tensor) -> bool:
    """Callers import `runtime.cuda` only then, so that the package loads no CUDA library."""
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"the tensors are on {tensor.device}; expected a cuda device or cpu")
    return tensor.is_cuda


def has_fp8_tables(device: torch.device) -> bool:
    """Whether 4-bit weights can meet FP8 inputs there."""
    if device.type != "cuda":
        return True
    # Late, as they load the CUDA runtime.
    from flashinfer_moe.kernels.hardware import WGMMA, hardware
    from flashinfer_moe.runtime.cuda.device import device_of

    return hardware(device_of(device).arch).family is WGMMA


vars(has_fp8_tables)["_dynamo_marked_constant"] = True  # its decorator would import the compiler
