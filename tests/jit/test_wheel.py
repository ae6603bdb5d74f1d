"""A kernel wheel is built, installed by pip and then found."""

import subprocess
import sys

import pytest

from tests.jit.sandbox import make_read_only

BUILD = "print(json.dumps(str(jit.build_kernel_wheel([spec(), spec('other')], Path('dist')))))"
BOTH_CALLS = "import warnings; warnings.simplefilter('always')\n"
BOTH_CALLS += "first_call(spec('other')); first_call(spec())"


def install_wheel(sandbox):
    wheel = sandbox.home / sandbox.run(BUILD, CACHE_DIR=sandbox.root / "builder").value
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-compile"]
    subprocess.run(
        [*pip, "--disable-pip-version-check", "--target", sandbox.site, wheel], check=True
    )
    return wheel


def test_wheel_serves_with_no_jit_no_compiler_and_nothing_writable(sandbox):
    wheel = install_wheel(sandbox)
    assert wheel.name.startswith("flashinfer_moe_kernels-1.0+cu1")
    sandbox.cache.mkdir()
    options = {"prefix": make_read_only(sandbox.root), "DISABLE_JIT": 1}
    before = sandbox.state()

    outcome = sandbox.run(BOTH_CALLS, COMPILER="/no/such/nvcc", **options)
    assert outcome.value["path"].startswith(str(sandbox.site))
    assert outcome.stderr == ""
    assert sandbox.run("print(jit.describe()['kernel_wheel_entries'])", **options).value == 2
    assert "MissingJITCacheError: third" in sandbox.run("spec('third').build()", **options).error
    assert sandbox.state() == before


def test_jit_adds_to_a_wheel_without_a_warning(sandbox):
    install_wheel(sandbox)
    outcome = sandbox.run("jit.build_jit_specs([spec(), spec('third')])")
    assert outcome.compiled
    assert "JitWarning" not in outcome.stderr
    assert [path.name.partition(".")[0] for path in sandbox.entries()] == ["third"]
    assert sandbox.run("jit.build_jit_specs([spec()], skip_prebuilt=False)").compiled


def cut_cubins(sandbox):
    for path in sandbox.site.glob("*/cubins/*"):
        path.write_bytes(path.read_bytes()[:1000])


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda sandbox: sandbox.set_constants(value=8), id="other sources"),
        pytest.param(lambda sandbox: sandbox.set_release("1.1"), id="other release"),
        pytest.param(cut_cubins, id="damaged"),
    ],
)
def test_unfit_wheel_gives_one_warning_and_then_the_jit(sandbox, spoil):
    install_wheel(sandbox)
    spoil(sandbox)
    outcome = sandbox.run(BOTH_CALLS)
    assert outcome.value["path"].startswith(str(sandbox.cache))
    assert outcome.stderr.count("JitWarning") == 1


def test_wheel_for_a_newer_driver_is_not_chosen(sandbox, fake_driver):
    install_wheel(sandbox)
    outcome = sandbox.run("print(int(spec().is_aot))", FAKE_DRIVER_VERSION=11080, **fake_driver)
    assert outcome.value == 0
    assert "newer driver" in outcome.stderr
