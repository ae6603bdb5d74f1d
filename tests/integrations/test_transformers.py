"""Whole models on our experts, against transformers' own eager code."""

import copy
import functools
import gc
import warnings
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.parametrize import register_parametrization

import flashinfer_moe as fm
from flashinfer_moe import Format
from flashinfer_moe.integrations.transformers import quantize_experts, weights
from flashinfer_moe.runtime.reference.agreement import token_errors
from tests.checkpoints.tiny_models import LAYER, save_tiny_model, transformers
from tests.support.compare import assert_close_per_token, assert_same_bits
from tests.support.layers import QUANTIZED_FORMATS, random_choices
from tests.support.pretend import PretendGpu

FAMILIES = ["qwen3", "mixtral", "deepseek", "nemotron", "nemotron_latent", "gpt_oss"]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OURS = "flashinfer_moe"
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.02, torch.float16: 0.003}

pytestmark = pytest.mark.filterwarnings("ignore:flashinfer_moe copies")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def folder(name):
        save_tiny_model(name, path := tmp_path_factory.mktemp(name))
        return path

    def load(name, device="cpu", dtype=torch.bfloat16, implementation=OURS):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder(name), dtype=dtype, experts_implementation=implementation
        )
        if dtype is not torch.float32:
            # 16-bit rounding in an earlier layer's experts could tip a choice of the last router.
            for module in all_experts(model)[:-1]:
                module.down_proj.zero_()
        return model.to(device)

    return load


def all_experts(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def logits_of(model, tokens=7):
    ids = torch.randint(3, 32, (2, tokens), generator=torch.Generator().manual_seed(0))
    return model(ids.to(model.device), use_cache=False).logits.flatten(0, 1)


def eager_logits(model):
    twin = copy.deepcopy(model)
    twin.set_experts_implementation("eager")
    return logits_of(twin)


def assert_matches_eager(model):
    assert_close_per_token(logits_of(model), eager_logits(model), TOLERANCES[model.dtype])


def memory_of(module):
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in module.parameters()]


def is_freed(memory):
    gc.collect()
    return all(storage.expired() for storage in memory)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_eager(load, device, name, dtype):
    model = load(name, device, dtype)
    if (device, dtype) == ("cuda", torch.float32):
        with pytest.raises(ValueError, match="fp32"):
            logits_of(model)
        return
    expected = logits_of(load(name, device, dtype, "eager"))
    assert_close_per_token(logits_of(model), expected, TOLERANCES[dtype])
    all_experts(model)[-1].down_proj.zero_()
    assert token_errors(logits_of(model), expected).median() > 0.1, "the experts do not matter"


def test_granite_generates_the_same_text():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            GRANITE, dtype=torch.bfloat16, experts_implementation=OURS
        )
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    prompt = tokenizer("The capital of France is", return_tensors="pt")

    def generate():
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=4, do_sample=False)[0])

    text = generate()
    model.set_experts_implementation("eager")
    assert text == generate()
    assert "Paris" in text


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_changed_weights_show_in_the_next_forward(load, device, name):
    model = load(name, device)
    module, previous = all_experts(model)[-1], logits_of(model)

    def update():
        module.gate_up_proj.data.mul_(-1)

    def replace_data():
        module.down_proj.data = module.down_proj.roll(1, 0).contiguous()

    def replace_parameter():
        module.gate_up_proj = torch.nn.Parameter(module.gate_up_proj.roll(1, 0).contiguous())

    for change in (update, replace_data, replace_parameter):
        change()
        assert token_errors(logits_of(model), previous).median() > 0.1, change.__name__
        assert_matches_eager(model)
        previous = logits_of(model)
    assert_matches_eager(model.half())


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_a_forward_leaves_the_module_as_it_was(load, name):
    model = load(name)
    module, held = all_experts(model)[-1], model.state_dict()
    attributes = set(vars(module)), list(module.modules())
    logits_of(model)
    assert (set(vars(module)), list(module.modules())) == attributes
    for key, tensor in model.state_dict().items():
        assert tensor.is_set_to(held[key]), key


def test_dense_rows_are_read_where_they_lie(load):
    module = all_experts(load("qwen3"))[-1]
    experts = weights.read(module)
    assert experts.w13.data.is_set_to(module.gate_up_proj)
    assert experts.w2.data.is_set_to(module.down_proj)


def test_transposed_experts_are_copied_with_a_warning_until_they_are_packed(load, device):
    model = load("gpt_oss", device)
    module, x = all_experts(model)[-1], torch.randn(9, 64).bfloat16().to(device)
    ids, choice = torch.randint(8, (9, 2)).to(device), torch.rand(9, 2).to(device)
    ids[0, 1] = 8  # another rank's
    with pytest.warns(UserWarning, match="copies these transposed experts"):
        expected = module(x, ids, choice)
    few = module(x[:3], ids[:3], choice[:3])  # copies only those that it chose
    assert_close_per_token(few, expected[:3], 0.01)
    quantize_experts(model, "bf16")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close_per_token(module(x, ids, choice), expected, 0.01)


def test_fsdp2_sees_and_gives_live_weights(load):
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model, twin = load("gpt_oss"), load("gpt_oss", implementation="eager")
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        logits_of(model)
        for subject in (model, twin):
            all_experts(subject)[-1].down_proj.neg_()
        assert_close_per_token(logits_of(model), logits_of(twin), 0.02)
    finally:
        torch.distributed.destroy_process_group()


def test_a_forward_is_prepared_once_and_launches_the_weights_of_the_moment(load, monkeypatch):
    plain, packed = load("qwen3"), load("qwen3")
    quantize_experts(packed, "nvfp4")
    gpu, inputs = PretendGpu(monkeypatch), (torch.ones(5, 64).bfloat16(), *random_choices(5)[::-1])
    for model, name in ((plain, "down_proj"), (packed, "w2_data")):
        module = all_experts(model)[-1]
        module(*inputs)
        weight = getattr(module, name)
        weight.data = weight.data.clone()
        with mock.patch.object(weights, "experts", None):
            module(*inputs)
        addresses = [value for _, fields in gpu.launches for value in vars(fields).values()]
        assert weight.data_ptr() in addresses


def test_a_tangent_is_refused(load):
    module, (choice, ids) = all_experts(load("gpt_oss"))[-1], random_choices(3)

    def forward(weight):
        inputs = torch.ones(3, 64).bfloat16(), ids, choice
        return torch.func.functional_call(module, {"down_proj": weight}, inputs)

    with pytest.raises(RuntimeError, match="no forward-mode gradient"):
        torch.func.jvp(forward, (module.down_proj,), (module.down_proj.clone(),))


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.ones((), dtype=torch.bfloat16))

    def forward(self, weight):
        return weight * self.factor


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_a_parametrisation_is_live_and_its_gradient_is_refused(load, name):
    model, twin = load(name).requires_grad_(False), load(name, implementation="eager")
    logits_of(model)
    register_parametrization(all_experts(model)[-1], "down_proj", scaled := Scaled())
    logits_of(model)
    scaled.factor.neg_()
    all_experts(twin)[-1].down_proj.neg_()
    assert_close_per_token(logits_of(model), logits_of(twin), 0.02)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="requires a gradient"):
        logits_of(model)
    with pytest.raises(ValueError, match="parametrisation"):
        quantize_experts(model, "nvfp4")


@pytest.mark.parametrize(
    ("dtype", "format"), [(torch.bfloat16, None), (torch.float32, None), (torch.bfloat16, "mxfp8")]
)
@pytest.mark.parametrize("tokens", [2, 9])
def test_autocast_takes_fp32_tokens_and_weights(load, device, dtype, format, tokens):
    model, twin = load("qwen3", device, dtype), load("qwen3", device, dtype, "eager")
    if format:
        quantize_experts(model, format)
        theirs, ours = all_experts(twin)[-1], weights.read(all_experts(model)[-1])
        theirs.gate_up_proj.copy_(ours.w13.dequantize())
        theirs.down_proj.copy_(ours.w2.dequantize())
    inputs = torch.randn(tokens, 64), torch.randint(8, (tokens, 2)), torch.rand(tokens, 2)
    with torch.autocast(device, torch.bfloat16):
        y, expected = (all_experts(m)[-1](*(t.to(device) for t in inputs)) for m in (model, twin))
    assert y.dtype is torch.float32
    assert_close_per_token(y, expected, 0.02)


def test_moving_a_model_frees_its_old_weights(load):
    model = load("gpt_oss").float()
    logits_of(model)
    memory = memory_of(all_experts(model)[-1])
    model.half()
    assert is_freed(memory)


def test_a_call_that_needs_gradients_is_refused(load):
    model = load("qwen3")
    logits_of(model)
    with torch.enable_grad():
        model.requires_grad_(False)
        logits_of(model)
        all_experts(model)[-1].down_proj.requires_grad_()
        with pytest.raises(RuntimeError, match="requires a gradient"):
            logits_of(model)
        model.get_input_embeddings().requires_grad_()
        with pytest.raises(RuntimeError, match="x requires a gradient"):
            logits_of(model)


@pytest.mark.parametrize("format", QUANTIZED_FORMATS)
@pytest.mark.parametrize("name", ["qwen3", "nemotron", "gpt_oss"])
def test_quantize_experts(load, device, name, format):
    model, twin = (load(name, device, implementation="eager") for _ in range(2))
    if Format(format).spec.headroom:  # gate and up share their scale, so give them one maximum
        for module in (all_experts(model)[-1], all_experts(twin)[-1]):
            getattr(module, weights.first_name(module)).clamp_(-0.25, 0.25)
    size = 32 if format == "int4" else None  # the largest whole groups
    quantized = weights.read(all_experts(twin)[-1]).quantize(format, group_size=size)
    x, ids = torch.randn(9, 64).bfloat16().to(device), torch.randint(8, (9, 2)).to(device)
    choice = torch.rand(9, 2).to(device)

    quantize_experts(model, format)
    module = all_experts(model)[-1]
    assert_same_bits(module(x, ids, choice), fm.routed_moe(x, choice, ids, quantized))
    assert 0.005 < token_errors(logits_of(model), logits_of(twin)).median() < 0.3
    # Casting the model must leave codes and scales alone.
    model.half().bfloat16()
    assert_same_bits(module(x, ids, choice), fm.routed_moe(x, choice, ids, quantized))


def test_quantize_experts_frees_the_originals_and_keeps_a_state_dict(load):
    model, other = load("gpt_oss"), load("gpt_oss")
    logits_of(model)
    module = all_experts(model)[-1]
    memory = [StorageWeakRef(w.untyped_storage()) for w in (module.gate_up_proj, module.down_proj)]
    quantize_experts(model, "nvfp4")
    assert is_freed(memory)

    all_experts(other)[-1].down_proj.zero_()
    quantize_experts(other, "nvfp4")
    logits_of(other)
    other.load_state_dict(model.state_dict())
    assert_same_bits(logits_of(other), logits_of(model))


def test_quantize_experts_changes_nothing_on_an_error(load):
    model = load("qwen3", implementation="eager")
    all_experts(model)[-1].act_fn = torch.nn.Mish()
    cases = [
        (model, "nvfp4", "act_fn Mish"),
        (model, "int3", "format is 'int3'"),
        (model, "fp16", "the model's dtype is bf16"),
        (load("qwen3", dtype=torch.float32), "mxfp4", "the model's dtype is fp32"),
        (load("nemotron_latent"), "mxfp4", "the hidden size is 48"),
        (load("qwen3", "meta"), "mxfp4", "offloaded"),
        (model.model.layers[LAYER].self_attn, "mxfp4", "has no module"),
    ]
    for subject, format, message in cases:
        before = list(subject.state_dict())
        with pytest.raises(ValueError, match=message):
            quantize_experts(subject, format)
        assert list(subject.state_dict()) == before
    assert model.config._experts_implementation == "eager"


@pytest.mark.parametrize(
    ("name", "format"),
    [("qwen3", None), ("gpt_oss", None), ("mixtral", "nvfp4"), ("qwen3", "int4")],
)
def test_a_whole_model_compiles_once_for_any_token_count(load, device, name, format):
    torch.compiler.reset()
    model = load(name, device)
    if format:
        quantize_experts(model, format)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    assert_same_bits(logits_of(compiled), logits_of(model))
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (5, 19):
            assert_same_bits(logits_of(compiled, tokens), logits_of(model, tokens))


@pytest.mark.gpu
def test_inductor_replays_a_model_in_cuda_graphs(load):
    torch.compiler.reset()
    model = load("qwen3", "cuda")
    quantize_experts(model, "fp8_block")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):  # a warm-up, the capture and a replay
        # Inductor rounds the router's input differently, which can tip a token's choice.
        assert token_errors(logits_of(compiled), logits_of(model)).median() < 0.05
