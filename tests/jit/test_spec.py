import pytest

from flashinfer_moe import jit
from flashinfer_moe.jit import GeneratedSource, gen_jit_spec

EMPTY = GeneratedSource("empty.cu", 'extern "C" __global__ void empty() {}')
SPILLING = GeneratedSource(
    "spilling.cu",
    """
extern "C" __global__ void spilling(volatile float* data) {
  float live[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) live[i] = data[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) data[i] = live[63 - i];
}
""",
)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FLASHINFER_MOE_CACHE_DIR", str(tmp_path / "cache"))


def test_registry_follows_a_spec_from_generated_to_loaded():
    spec, registry = gen_jit_spec("empty", [EMPTY], arch="9.0"), jit.JitSpecRegistry()
    assert jit.jit_spec_registry.get_all_specs()["empty"] is spec
    registry.register(spec)
    assert registry.get_spec_status("unknown") is None
    assert registry.get_spec_status("empty").status == "Not Compiled"
    assert spec.try_load() is None

    module = spec.build_and_load()
    assert module is gen_jit_spec("empty", [EMPTY], arch="sm_90a").try_load()
    assert spec.get_library_path().read_bytes().startswith(module.cubin)
    assert registry.get_spec_status("empty").library_path == spec.jit_library_path
    assert registry.get_stats() == {"total": 1, "compiled": 1, "not_compiled": 0}


def test_fast_math_is_off_unless_asked_for():
    def flags(**options):
        return gen_jit_spec("empty", [EMPTY], arch="9.0", **options).get_compile_commands()[0]

    assert set(flags(use_fast_math=True)) - set(flags()) == {"--use_fast_math"}


def test_only_reachable_headers_belong_to_a_recipe(tmp_path):
    (tmp_path / "gemm").mkdir()
    (tmp_path / "gemm" / "up.cuh").write_text('#include "../common.cuh"\n # include <tile.cuh>')
    (tmp_path / "common.cuh").write_text('#include "gemm/up.cuh"\n#include "config.cuh"')
    (tmp_path / "tile.cuh").write_text('// #include "unused.cuh"')
    (tmp_path / "unused.cuh").touch()
    sources = [GeneratedSource("a.cu", '#include "gemm/up.cuh"'), GeneratedSource("config.cuh", "")]
    files = gen_jit_spec("a", sources, extra_include_paths=[tmp_path], arch="9.0").recipe.files
    assert set(files) == {"a.cu", "config.cuh", "gemm/up.cuh", "common.cuh", "tile.cuh"}


def test_header_outside_the_include_paths_is_refused(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "a.cu").write_text('#include "../outer.cuh"')
    (tmp_path / "outer.cuh").touch()
    with pytest.raises(ValueError, match=r"outer\.cuh lies outside"):
        gen_jit_spec("a", [tmp_path / "inner" / "a.cu"], arch="9.0").build()


@pytest.mark.parametrize(
    "argument",
    [
        {"name": "../escape"},
        {"sources": []},
        {"sources": [EMPTY, SPILLING]},
        {"extra_cflags": ["-O3"]},
        {"extra_cuda_cflags": ["-I/usr/include"]},
        {"extra_ldflags": ["-lcuda"]},
        {"needs_device_linking": True},
        {"arch": "hopper"},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_bad_argument_is_refused_by_name(argument):
    with pytest.raises(ValueError, match=f"^{next(iter(argument))} must"):
        gen_jit_spec(**{"name": "empty", "sources": [EMPTY], "arch": "9.0", **argument})


def test_spills_are_found_in_the_build_log():
    roomy = gen_jit_spec("roomy", [SPILLING], arch="9.0")
    tight = gen_jit_spec("tight", [SPILLING], extra_cuda_cflags=["-maxrregcount=32"], arch="9.0")
    assert jit.performance_problems(roomy.build_log) == []
    (problem,) = jit.performance_problems(tight.build_log)
    assert "bytes spill stores" in problem


def test_ignored_setmaxnreg_is_found_in_the_build_log():
    text = 'extern "C" __global__ void k() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }'
    spec = gen_jit_spec("ignored", [GeneratedSource("k.cu", text)], arch="9.0")
    (problem,) = jit.performance_problems(spec.build_log)
    assert "setmaxnreg" in problem
