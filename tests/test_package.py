import os
import subprocess
import sys
from pathlib import Path

import pytest

import flashinfer_moe as fm

IMPORT = """
import sys, torch
before = set(sys.modules)
import flashinfer_moe
assert not torch.cuda.is_initialized()
print(*set(sys.modules) - before)
"""


def test_import_is_light_and_writes_nothing(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"HOME": str(tmp_path), "PYTHONPATH": str(Path(fm.__file__).parents[1])}
    imported = subprocess.check_output(
        [sys.executable, "-c", IMPORT], cwd=tmp_path, env=environment, text=True
    ).split()
    heavy = ("cuda", "safetensors", "huggingface_hub", "torch._dynamo", "flashinfer_moe.jit")
    assert [name for name in imported if name.startswith(heavy)] == []
    assert list(tmp_path.iterdir()) == []


def test_flashinfers_calls_do_not_import_the_compiler():
    code = "import sys, flashinfer_moe.fused_moe; assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=Path(fm.__file__).parents[1], check=True)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no_such_name"):
        _ = fm.no_such_name


def test_a_star_import_has_the_lazy_native_names():
    assert {"MoELayer", "why_unsupported"} <= set(fm.__all__)


def test_public_modules_resolve_after_a_plain_import():
    code = """import flashinfer_moe as fm
fm.jit.core.JitSpec, fm.jit.env.FLASHINFER_JIT_DIR, fm.quantization.fp4_quantize
fm.comm.allreduce_fusion, fm.dsv3_ops.fused_topk_deepseek, fm.cute_dsl.utils.get_mma_sf_shape
fm.checkpoints.CheckpointError"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(fm.__file__).parents[1], check=True)


def test_the_folders_of_jit_env_follow_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FLASHINFER_MOE_CACHE_DIR", str(tmp_path))
    names = ("CACHE", "WORKSPACE", "JIT")
    folders = [getattr(fm.jit.env, f"FLASHINFER_{name}_DIR") for name in names]
    assert folders == [tmp_path, tmp_path, tmp_path / "cubins"]
    with pytest.raises(AttributeError, match="FLASHINFER_GEN_SRC_DIR"):
        _ = fm.jit.env.FLASHINFER_GEN_SRC_DIR
