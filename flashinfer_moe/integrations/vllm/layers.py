"""Importing this module offers vLLM's expert layers our quantisation method."""

from __future__ import annotations

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm.platforms import current_platform

from flashinfer_moe.integrations.vllm import method, selection, setting
from flashinfer_moe.integrations.vllm.weights import UnsupportedError

logger = init_logger("vllm.flashinfer_moe")  # vLLM prints only the loggers under its own


# compressed-tensors finds experts by "RoutedExperts" in the name of their class.
@RoutedExperts.register_oot
class FlashInferMoERoutedExperts(RoutedExperts):
    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        stock = super()._get_quant_method(prefix, quant_config, moe_config)
        config, capability = get_current_vllm_config(), None
        if current_platform.is_cuda():
            capability = tuple(current_platform.get_device_capability())
        try:
            scheme = selection.select(self, stock, config, capability, setting() == "force")
        except UnsupportedError as reason:
            logger.info_once("flashinfer_moe leaves experts to vLLM: %s", str(reason))
            return stock
        logger.info_once("flashinfer_moe runs the %s experts", scheme.format.value)
        # vLLM's own method may pad the hidden size, so its compiled graphs must not be reused.
        if isinstance(config.additional_config, dict):
            config.additional_config["flashinfer_moe"] = True
        return method.wrap(stock, scheme)


# vLLM looks up a replacement by the exact name of a class, and gpt-oss has a subclass.
@GptOssRoutedExperts.register_oot
class FlashInferMoEGptOssRoutedExperts(FlashInferMoERoutedExperts, GptOssRoutedExperts):
    pass
