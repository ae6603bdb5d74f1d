"""The batched form: [experts, capacity, H], with counts that only the device reads."""

import pytest
import torch

import flashinfer_moe as fm
from flashinfer_moe.core import codecs
from flashinfer_moe.runtime.cuda.workspace import bytes_for
from tests.faults.harness import small_card
from tests.runtime.cuda.shapes import layer_shape
from tests.support.batches import expected_batches, present, random_batches
from tests.support.compare import assert_agrees, assert_same_bits
from tests.support.graphs import captured
from tests.support.layers import FORMATS, STATIC_SCALES, random_experts
from tests.support.plans import specs_of
from tests.support.pretend import PretendGpu

CAPACITY = 70
COUNTS = [5, 0, 70, 1, -3, 33, 2**31 - 1, 17]


def inputs(experts, counts=COUNTS, capacity=CAPACITY, dtype=None):
    x = random_batches(counts, capacity, experts, dtype).to(experts.device)
    return x, torch.tensor(counts, dtype=torch.int32, device=experts.device)


def in_fp8(x):
    parts = codecs.quantize_fp8(x.cpu().flatten(0, 1))
    return [part.unflatten(0, x.shape[:2]).to(x.device) for part in parts]


def check(result, x, counts, experts):
    assert result.shape == x.shape
    assert_agrees(result.cpu()[present(counts, x.shape[1])], expected_batches(x, counts, experts))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(device, format):
    experts = random_experts(format, device=device, bias=torch.float32, first_expert=16)
    x, counts = inputs(experts)
    check(fm.batched_moe(x, counts, experts, expected_count=16), x, counts, experts)


def test_static_scales(device):
    experts = random_experts("fp8_tensor", "relu2", device=device, input_scales=STATIC_SCALES)
    x, counts = inputs(experts)
    check(fm.batched_moe(x, counts, experts), x, counts, experts)


@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
@pytest.mark.parametrize("expected_count", [0, 128, 10**6])
def test_the_expected_count_is_only_a_hint(device, format, expected_count):
    experts = random_experts(format, device=device, experts=3, hidden=2304)
    x, counts = inputs(experts, [300, 2, 161], 300)
    check(fm.batched_moe(x, counts, experts, expected_count=expected_count), x, counts, experts)


@pytest.mark.gpu
@pytest.mark.parametrize("expected_count", [64, 128])
@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
@pytest.mark.parametrize(("quantized", "chunk"), [(False, 10**4), (True, 10**4), (True, 333)])
def test_the_tiles_of_full_batches(expected_count, activation, quantized, chunk):
    sizes = {"experts": 9, "hidden": 640, "intermediate": 272}
    experts = random_experts("fp8_block", activation, device="cuda", bias=torch.float32, **sizes)
    x, counts = inputs(experts, [193, 0, 1, 64, 65, 128, 129, 192, 401], 401)
    data, scales = in_fp8(x)
    given, options = (data, {"block_scale": scales}) if quantized else (x, {})
    options["workspace"] = x.new_full([bytes_for(experts, 1, chunk)], 255, dtype=torch.uint8)
    with small_card(4):
        result = fm.batched_moe(given, counts, experts, expected_count=expected_count, **options)
    check(result, x, counts, experts)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)])
def test_fp8_tokens_with_scales_in_any_order(device, order):
    experts = random_experts("fp8_block", device=device)
    x, counts = inputs(experts)
    data, scales = in_fp8(x)
    scales = scales.permute(order).contiguous().permute(order)
    result = fm.batched_moe(data, counts, experts, block_scale=scales, expected_count=16)
    assert result.dtype is torch.bfloat16
    check(result, x, counts, experts)


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "nvfp4"])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("chunk", [8 * CAPACITY, 47])
def test_out_is_written_only_where_tokens_exist(device, format, in_place, chunk):
    experts = random_experts(format, device=device)
    x, counts = inputs(experts)
    given = x.nan_to_num(7)
    out = given if in_place else torch.full_like(x, 7)
    workspace = torch.full((bytes_for(experts, 1, chunk),), 255, dtype=torch.uint8, device=device)
    options = {"out": out, "workspace": workspace, "expected_count": 16}
    assert fm.batched_moe(given, counts, experts, **options) is out
    check(out, x, counts, experts)
    assert (out.cpu()[~present(counts, CAPACITY)] == 7).all()


def test_only_the_batched_form_gets_its_tiles():
    shape = layer_shape("fp8_block", sizes=(7168, 2048, 32, 1))
    for batched in (False, True):
        specs = specs_of(shape, 32 * 256, likely=32 * 64, batched=batched)
        assert [specs[gemm].name.endswith("_batched") for gemm in ("up", "down")] == [batched] * 2


def test_more_experts_than_a_block_has_threads(device):
    experts = random_experts(device=device, experts=600, hidden=64, intermediate=32)
    x, counts = inputs(experts, torch.randint(-8, 4, (600,)).tolist(), 3)
    check(fm.batched_moe(x, counts, experts), x, counts, experts)


@pytest.mark.parametrize("capacity", [0, 1, 4])
def test_no_tokens(device, capacity):
    experts = random_experts(device=device)
    x, counts = inputs(experts, [0] * 8, capacity)
    assert (fm.batched_moe(x, counts, experts, out=torch.ones_like(x)) == 1).all()
    assert fm.batched_moe(x, counts, experts).shape == x.shape


def test_it_compiles_as_one_graph(device):
    experts = random_experts("fp8_block", device=device)
    x, counts = inputs(experts)

    def twice(x, counts, out):
        first = fm.batched_moe(x, counts, experts, expected_count=16)
        return fm.batched_moe(first, counts, experts, expected_count=16, out=out)

    outs = torch.zeros_like(x), torch.zeros_like(x)
    torch.compile(twice, fullgraph=True, backend="aot_eager")(x, counts, outs[0])
    assert_same_bits(outs[0], twice(x, counts, outs[1]))


@pytest.mark.gpu
def test_a_replay_sees_new_counts():
    experts = random_experts("fp8_block", device="cuda")
    x, counts = inputs(experts, [CAPACITY] * 8)
    replay, result = captured(lambda: fm.batched_moe(x, counts, experts, expected_count=16))
    for new in (COUNTS, COUNTS[::-1]):
        counts.copy_(torch.tensor(new))
        result.fill_(torch.nan)
        replay()
        check(result, x, counts, experts)


def test_the_gemms_read_and_write_the_callers_batches(monkeypatch):
    gpu, experts = PretendGpu(monkeypatch), random_experts()
    x, counts = inputs(experts)
    result = fm.batched_moe(x, counts, experts)
    (first, tiling), (_, up), (_, down) = gpu.launches
    assert first.startswith("batches_")
    assert (tiling.counts, up.input, down.output) == tuple(
        t.data_ptr() for t in (counts, x, result)
    )


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": zeros(32, 256)}, r"^x has shape.*\[8, capacity, 256\]"),
        ({"x": zeros(7, 4, 256)}, "^x has shape"),
        ({"x": zeros(8, 5, 256)[:, :4]}, "^x has strides.*no gaps"),
        ({"x": zeros(8, 4, 256, dtype=codecs.E4M3)}, "^block_scale is missing"),
        ({"block_scale": torch.ones(8, 4, 2)}, "^x has dtype"),
        (
            {"x": zeros(8, 4, 256, dtype=codecs.E4M3), "block_scale": torch.ones(32, 2)},
            "^block_scale has shape",
        ),
        ({"counts": zeros(8, dtype=torch.int64)}, "^counts has dtype"),
        ({"counts": zeros(7, dtype=torch.int32)}, "^counts has shape"),
        ({"out": zeros(8, 5, 256)}, "^out has shape"),
        ({"out": zeros(8, 4, 256, dtype=torch.float32)}, "^out has dtype"),
        ({"expected_count": -1}, "^expected_count is -1"),
    ],
)
def test_bad_values(changes, message):
    arguments = {"x": zeros(8, 4, 256), "counts": zeros(8, dtype=torch.int32)}
    with pytest.raises(ValueError, match=message):
        fm.batched_moe(**arguments | changes, experts=random_experts("fp8_block"))
