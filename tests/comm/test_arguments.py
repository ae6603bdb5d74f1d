"""FlashInfer's signatures, and errors that name the argument before anything is written."""

import inspect

import pytest
import torch

from flashinfer_moe import comm
from tests.comm.cases import OUTPUTS, POISON, Case, raw, workspace_for
from tests.comm.ranks import Meeting

SIGNATURES = {
    "create_allreduce_fusion_workspace": """backend='auto', world_size=None, rank=None,
        max_token_num=None, hidden_dim=None, dtype=None, gpus_per_node=None, comm_backend=None,
        force_oneshot_support=False, group=None, *, top_k=None, rms_eps=None, weight_bias=None,
        routed_scaling_factor=None, include_shared_expert=None, add_residual=None,
        write_residual_output=None, apply_rms_norm=None, output_dtype=None, dynamic_fp8=None,
        write_norm_output=None, config=None""",
    "trtllm_create_ipc_workspace_for_all_reduce_fusion": """tp_rank, tp_size, max_token_num,
        hidden_dim, use_fp32_lamport=False, group=None, create_metadata=False, comm_backend=None,
        use_symm_dev_mem=False""",
    "trtllm_destroy_ipc_workspace_for_all_reduce_fusion": "workspace, group=None",
    "allreduce_fusion": """input, workspace, pattern, launch_with_pdl=False,
        trigger_completion_at_end=True, output=None, residual_out=None, norm_out=None,
        quant_out=None, scale_out=None, residual_in=None, rms_gamma=None, rms_eps=1e-06,
        scale_factor=None, layout_code=None, use_oneshot=None, fp32_acc=False,
        moe_reduction_device_num_experts=None, moe_reduction_scale_input=None,
        moe_reduction_active_experts_token_input=None, moe_reduction_token_input=None,
        expanded_idx_to_permuted_idx=None, expert_scale_factor=None, shared_expert_output=None,
        block_quant_group_size=None, weight_bias=0.0, *, moe_finalize_backend='trtllm'""",
    "trtllm_moe_finalize_allreduce_fusion": """allreduce_in, residual_in, norm_weight,
        expanded_idx_to_permuted_idx, norm_out, residual_out, quant_out, scale_out, workspace_ptrs,
        launch_with_pdl, world_rank, world_size, eps, shared_expert_output, expert_scale_factor,
        routed_scaling_factor, weight_bias=None, *, backend='trtllm'""",
    "trtllm_allreduce_fusion": """allreduce_in, world_size, world_rank, token_num, hidden_dim,
        workspace_ptrs, launch_with_pdl, trigger_completion_at_end, fp32_acc, pattern_code,
        use_oneshot, allreduce_out, residual_in, residual_out, norm_out, quant_out, scale_out,
        rms_gamma, rms_eps, scale_factor, layout_code, metadata=None, block_quant_group_size=None,
        weight_bias=None""",
}
PATTERN_NAMES = """kAllReduce ~ ~FP8Quant ~FP4Quant ~OutFP8Quant ~OutFP4Quant
    kMoEReductionARResidualRMSNorm kMoEFinalizeARResidualRMSNorm ~PerTokenGroupFP8PackedQuant
    ~OutPerTokenGroupFP8PackedQuant ~DynamicFP8Quant ~OutDynamicFP8Quant
    kMoEFinalizeARResidualRMSNormFP8Quant ~MXFP8Quant ~OutMXFP8Quant"""


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(comm, name)).parameters.values()
    found = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(found) == f"({' '.join(SIGNATURES[name].split())})"


def test_constants():
    names = PATTERN_NAMES.replace("~", "kARResidualRMSNorm").split()
    assert [getattr(comm.AllReduceFusionPattern, name) for name in names] == list(range(15))
    layout = comm.QuantizationSFLayout
    assert (layout.SWIZZLED_128x4, layout.SWIZZLED_8x4, layout.LINEAR) == (0, 1, 2)


def transposed(tensor):
    return tensor.T.contiguous().T


@pytest.mark.parametrize(
    ("pattern", "name", "change"),
    [
        (0, "pattern", 12),
        (0, "pattern", 15),
        (0, "input", transposed),
        (0, "input", torch.flatten),
        (0, "input", lambda t: t[:, :12].contiguous()),
        (0, "input", lambda t: t.new_zeros(1, 20488)),
        (0, "output", lambda t: t[1:]),
        (1, "residual_in", None),
        (1, "residual_in", torch.Tensor.half),
        (1, "residual_in", lambda t: t.to("meta")),
        (1, "rms_gamma", None),
        (1, "rms_gamma", lambda t: t[:128]),
        (1, "norm_out", transposed),
        (1, "rms_eps", 1e39),
        (1, "weight_bias", float("nan")),
        (2, "quant_out", None),
        (2, "quant_out", lambda t: t[1:]),
        (2, "scale_factor", None),
        (2, "scale_factor", 10**400),
        (2, "scale_factor", torch.ones(2)),
        (3, "scale_out", None),
        (3, "scale_out", lambda t: t[: 5 * 16]),
        (3, "layout_code", 3),
        (6, "moe_reduction_device_num_experts", None),
        (6, "moe_reduction_scale_input", torch.Tensor.bfloat16),
        (6, "moe_reduction_active_experts_token_input", lambda t: t[1:]),
        (6, "moe_reduction_token_input", None),
        (7, "input", lambda t: t.view(-1, 128)),
        (7, "residual_in", torch.Tensor.float),
        (7, "expanded_idx_to_permuted_idx", torch.flatten),
        (7, "expanded_idx_to_permuted_idx", torch.Tensor.long),
        (7, "expert_scale_factor", transposed),
        (7, "shared_expert_output", lambda t: t[:1]),
        (7, "scale_out", None),
        (8, "block_quant_group_size", None),
        (8, "block_quant_group_size", 96),
        (8, "scale_out", torch.Tensor.contiguous),
        (8, "scale_out", torch.Tensor.float),
        (8, "scale_out", lambda t: t[:, :1]),
        (10, "scale_out", torch.flatten),
        (10, "scale_out", torch.Tensor.half),
        (10, "quant_out", torch.Tensor.half),
        (13, "layout_code", 1),
    ],
)
def test_a_bad_argument(device, workspace, pattern, name, change):
    arguments = Case(pattern, 5, 256).arguments(device)
    outputs = [arguments[name] for name in OUTPUTS if name in arguments]
    arguments[name] = change(arguments[name]) if callable(change) else change
    with pytest.raises(ValueError, match=f"^{name} "):
        comm.allreduce_fusion(workspace=workspace, **arguments)
    assert all((raw(output) == POISON).all() for output in outputs)


@pytest.mark.gpu
def test_a_misaligned_tensor(workspace):
    x = torch.zeros(65, dtype=torch.bfloat16, device="cuda")[1:].view(1, 64)
    with pytest.raises(ValueError, match="input starts 2 bytes past"):
        comm.allreduce_fusion(x, workspace, 0)


def test_the_workspace_bounds_the_product_of_the_sizes():
    workspace = workspace_for(4, 64)
    assert (workspace.world_size, workspace.rank, workspace.backend) == (1, 0, "trtllm")
    assert (workspace.path, workspace.reason) == ("local", None)
    expected = {"tp_size": 1, "max_token_num": 4, "hidden_dim": 64, "use_fp32_lamport": False}
    assert expected.items() <= workspace.metadata.items()
    assert workspace.is_buffer_size_sufficient(1, 2, 128, torch.float16, use_oneshot=True)
    assert not workspace.is_buffer_size_sufficient(2, 4, 64, torch.bfloat16)
    for tokens, dtype in [(5, torch.bfloat16), (1, torch.float32)]:
        assert not workspace.is_buffer_size_sufficient(1, tokens, 64, dtype)
        with pytest.raises(ValueError, match="workspace is for up to 256 values of 16 bits"):
            comm.allreduce_fusion(torch.ones(tokens, 64, dtype=dtype), workspace, 0)
    workspace.destroy()
    workspace.destroy()
    with pytest.raises(ValueError, match="destroyed"):
        comm.allreduce_fusion(torch.ones(1, 64).bfloat16(), workspace, 0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"backend": "mnnvl"}, NotImplementedError, "backend='mnnvl'"),
        ({"backend": "nccl"}, ValueError, "backend is 'nccl'"),
        ({"top_k": 8}, ValueError, "top_k is for"),
        ({"add_residual": False}, ValueError, "add_residual is for"),
        ({"hidden_dim": None}, ValueError, "hidden_dim must be given"),
        ({"rank": 1}, ValueError, "rank is 1"),
        ({"dtype": torch.int8}, ValueError, "dtype is torch.int8"),
        ({"world_size": 2}, ValueError, "torch.distributed is not initialised"),
    ],
)
def test_a_bad_workspace(change, error, message):
    good = {"world_size": 1, "rank": 0, "max_token_num": 4, "hidden_dim": 64, "dtype": torch.half}
    with pytest.raises(error, match=message):
        comm.create_allreduce_fusion_workspace(**good | change)


def test_another_rendezvous_cannot_sum_by_itself(monkeypatch):
    monkeypatch.setenv("FLASHINFER_MOE_DISABLE_PEER_MEMORY", "1")
    meeting = Meeting(2)
    with pytest.raises(ValueError, match="PEER_MEMORY is set, so the sum needs a process group"):
        meeting.run(lambda rank: workspace_for(4, 64, ranks=2, rank=rank, comm_backend=meeting))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"workspace_ptrs": torch.zeros(1)}, "workspace_ptrs is not"),
        ({"world_size": 2}, "world_rank and world_size are 0 and 2"),
        ({"norm_out": None}, "all None"),
        ({"norm_weight": None}, "norm_weight is None"),
        ({"eps": float("inf")}, "^eps is inf"),
        ({"routed_scaling_factor": -1e39}, "^routed_scaling_factor is"),
        ({"residual_in": torch.empty(1, 1).half().expand(2**17, 8192)}, "at most 2145386496"),
    ],
)
def test_a_bad_low_level_call(workspace, change, message):
    call, x = comm.trtllm_moe_finalize_allreduce_fusion, torch.ones(2, 64).half()
    good = dict.fromkeys(inspect.signature(call).parameters) | {
        **dict.fromkeys(("allreduce_in", "residual_in", "norm_out"), x),
        "norm_weight": x[0],
        "expanded_idx_to_permuted_idx": torch.zeros(2, 1, dtype=torch.int32),
        "workspace_ptrs": workspace.workspace_tensor,
        "world_rank": 0,
        "world_size": 1,
        "eps": 1e-6,
    }
    with pytest.raises(ValueError, match=message):
        call(**good | change)
