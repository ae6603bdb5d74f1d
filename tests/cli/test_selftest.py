import json
from unittest import mock

import pytest
import torch

from flashinfer_moe import dispatch
from flashinfer_moe.catalogue import select_specs
from flashinfer_moe.cli import selftest
from flashinfer_moe.jit import JitError
from flashinfer_moe.runtime.cuda import shape
from flashinfer_moe.runtime.cuda.device import Device
from tests.support.json_keys import keys_of, promised_keys
from tests.support.plans import specs_of


@pytest.fixture
def pretend_card(monkeypatch):
    """The reference backend in place of an RTX 4090."""
    for module in (selftest, shape):
        monkeypatch.setattr(module, "device_of", lambda place: Device(0, "sm_89", 128))
    monkeypatch.setattr(selftest, "_current_gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr(selftest, "_TOKEN_COUNTS", (3,))
    monkeypatch.setattr(selftest, "build_with_progress", len)


@pytest.mark.gpu
@pytest.mark.parametrize(("arch", "count"), [("", None), ("8.0", 30), ("12.0", 37)])
def test_every_format_passes(arch, count, cli, run_as):
    run_as(arch)
    checks = json.loads(cli("selftest", "--json").out)["checks"]
    assert [check["verdict"] for check in checks] == ["passed"] * (count or len(checks))


def test_the_report_names_the_card_and_each_failure(cli, pretend_card, monkeypatch):
    def faulty(call, execute=dispatch.execute):
        if call.experts.format == "mxfp8":
            raise RuntimeError("illegal address\nand advice")
        return execute(call) * (1.5 if call.experts.format == "nvfp4" else 1)

    monkeypatch.setattr(dispatch, "execute", faulty)
    lines = {line.split(",")[0]: line for line in cli("selftest", status=1).out.splitlines()}
    assert lines["mxfp8"].strip().endswith("FAILED: illegal address")
    assert "FAILED: 3 of 3 tokens" in lines["nvfp4"]
    assert "passed" in lines["bf16"]
    assert "8 of 10 passed" in lines
    assert any(line.split() == ["kernels_for", "sm_89"] for line in lines)


def test_a_kernel_wheel_holds_all_that_it_launches(pretend_card, monkeypatch):
    monkeypatch.setattr(shape, "device_of", lambda place: Device(0, "sm_120a", 170))
    monkeypatch.setattr(selftest, "_TOKEN_COUNTS", (3, 2000))
    calls = dict(selftest._calls(torch.device("cpu"), shape.device_of(None))).values()
    plans = [specs_of(shape.LayerShape.of_call(call), call.tokens.count) for call in calls]
    launched = {spec.name for plan in plans for spec in plan.values()}
    assert "gather_sm120a_to_nvfp4" in launched
    assert launched <= {spec.name for spec in select_specs(["12.0"], flashinfer_layouts=True)}


def test_json_has_the_promised_keys(cli, pretend_card):
    keys = keys_of(json.loads(cli("selftest", "--json").out), skip=("packages", "variables"))
    assert keys == promised_keys("show-config", "collect-env", "selftest")


def test_a_failed_build_does_not_cost_the_report(cli, pretend_card, monkeypatch):
    monkeypatch.setattr(selftest, "build_with_progress", mock.Mock(side_effect=JitError("no")))
    assert "10 of 10 passed" in cli("selftest").out


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is present")
def test_it_needs_a_gpu(cli):
    assert "needs a CUDA GPU" in cli("selftest", status=1).err
