"""The one variable by which a framework's user chooses W4A8, or 16-bit tokens for FP8 weights."""

import os

import torch

from flashinfer_moe.core import Format, checks
from flashinfer_moe.core.formats import InputDtype
from flashinfer_moe.runtime import has_fp8_tables

VARIABLE = "FLASHINFER_MOE_INPUT_DTYPE"


def chosen_input_dtype(format: Format, default: str | None = None) -> InputDtype | None:
    """That of experts in `format`. A model may mix formats, so those with no choice get None."""
    text = os.environ.get(VARIABLE, "").strip().lower() or default
    dtype = None if text is None else checks.as_member(VARIABLE, text, InputDtype)
    return dtype if dtype is format.other_input_dtype else None


def input_dtype_on(device: torch.device, format: Format, w4a8: bool) -> InputDtype | None:
    """The same, where the checkpoint may ask for `w4a8`. Only some cards can follow it."""
    return chosen_input_dtype(format, "fp8" if w4a8 and has_fp8_tables(device) else None)
