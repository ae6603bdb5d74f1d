"""FlashInfer's fused all-reduce: finalize, the sum over ranks, residual, RMSNorm, quantisation."""

from flashinfer_moe.comm.allreduce import (
    allreduce_fusion,
    trtllm_allreduce_fusion,
    trtllm_moe_finalize_allreduce_fusion,
)
from flashinfer_moe.comm.patterns import AllReduceFusionPattern, QuantizationSFLayout
from flashinfer_moe.comm.peers import MissingPeerError
from flashinfer_moe.comm.workspace import (
    AllReduceFusionWorkspace,
    create_allreduce_fusion_workspace,
    trtllm_create_ipc_workspace_for_all_reduce_fusion,
    trtllm_destroy_ipc_workspace_for_all_reduce_fusion,
)

__all__ = [
    "AllReduceFusionPattern",
    "AllReduceFusionWorkspace",
    "MissingPeerError",
    "QuantizationSFLayout",
    "allreduce_fusion",
    "create_allreduce_fusion_workspace",
    "trtllm_allreduce_fusion",
    "trtllm_create_ipc_workspace_for_all_reduce_fusion",
    "trtllm_destroy_ipc_workspace_for_all_reduce_fusion",
    "trtllm_moe_finalize_allreduce_fusion",
]
