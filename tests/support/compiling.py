"""Assertions on what the compiler makes of a kernel."""

import subprocess
import tempfile
from importlib import metadata

from flashinfer_moe import jit


def assert_compile_cleanly(specs):
    specs = list(specs)
    jit.build_jit_specs(specs)
    problems = {spec.name: jit.performance_problems(spec.build_log) for spec in specs}
    assert {name: lines for name, lines in problems.items() if lines} == {}


def machine_code(spec):
    [tool] = (f for f in metadata.files("nvidia-cuda-nvdisasm") if f.name == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(spec.build_and_load().cubin)
        cubin.flush()
        return subprocess.check_output([tool.locate(), "--print-code", cubin.name], text=True)
