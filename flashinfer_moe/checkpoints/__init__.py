"""Hugging Face checkpoints: configs become descriptions, safetensors become experts."""

from flashinfer_moe.checkpoints.builtin import BUILTIN_MODELS, describe_model
from flashinfer_moe.checkpoints.description import ModelDescription, Quantization
from flashinfer_moe.checkpoints.files import Checkpoint, CheckpointError
from flashinfer_moe.checkpoints.reader import LayerReader

__all__ = [
    "BUILTIN_MODELS",
    "Checkpoint",
    "CheckpointError",
    "LayerReader",
    "ModelDescription",
    "Quantization",
    "describe_model",
]
