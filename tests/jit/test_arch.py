import pytest

from flashinfer_moe.jit import parse_arch, target_archs


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        ("sm_80", ["8.0", "80", "sm_80", (8, 0)]),
        ("sm_90a", ["9.0", "9.0a", "sm_90", "sm90a", "sm_90a", (9, 0)]),
        ("sm_103a", ["10.3", "sm_103a", (10, 3)]),
        ("sm_120f", ["12.0f", "sm_120f"]),
    ],
)
def test_spellings(expected, spellings):
    assert {parse_arch(spelling) for spelling in spellings} == {expected}


@pytest.mark.parametrize(
    "arch", ["", "9", "hopper", "8.0a", "9.0f", "9.0+PTX", "8.0 9.0", "9.\u0660", (9,)]
)
def test_bad_spelling_is_refused(arch):
    with pytest.raises(ValueError, match="arch must be written like"):
        parse_arch(arch)


def test_a_bare_number_is_refused():
    with pytest.raises(TypeError, match="arch must be a string"):
        parse_arch(90)


def test_our_variable_comes_before_flashinfers(monkeypatch):
    monkeypatch.setenv("FLASHINFER_CUDA_ARCH_LIST", "8.0 9.0a")
    monkeypatch.setenv("FLASHINFER_MOE_ARCH_LIST", "12.0f,8.9;sm_89")
    assert target_archs() == ["sm_120f", "sm_89"]
    monkeypatch.delenv("FLASHINFER_MOE_ARCH_LIST")
    assert target_archs() == ["sm_80", "sm_90a"]


def test_default_is_the_visible_gpus(sandbox, fake_driver):
    outcome = sandbox.run("print(json.dumps(jit.target_archs()))", **fake_driver)
    assert outcome.value == ["sm_90a", "sm_80"]
