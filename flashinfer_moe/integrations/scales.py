"""The check of static activation scales that a framework has loaded."""

from torch import Tensor


def check_input_scales(name: str, scales: Tensor | None) -> None:
    """An expert that calibration never reached has 0, and would silently give zeros.

    This waits for the GPU. A negative scale works, and vLLM's dummy weights have them.
    """
    if scales is None:
        return
    for expert, scale in enumerate(scales.flatten().tolist()):
        if not 0 < abs(scale) < float("inf"):
            owner = f" for local expert {expert}" if scales.numel() > 1 else ""
            raise ValueError(f"{name} is {scale:g}{owner}; expected a finite scale other than 0")
