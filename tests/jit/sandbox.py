"""Real processes that use the JIT, each test with a home, a cache and sources of its own."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

JIT = Path(__file__).parents[2] / "jit"

KERNEL = """
#include "math/value.cuh"
struct Params { int* out; int count; };
extern "C" __global__ void fill(Params params) {
  int value = kValue;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) value = value * params.out[step] + step;
  if (threadIdx.x < params.count) params.out[threadIdx.x] = value;
}
"""

PREAMBLE = """
import hashlib, json, os, sys
from pathlib import Path
from host import jit

def spec(name="fill", **options):
    folder = Path(os.environ["SOURCES"])
    options = {"arch": "sm_90a", "extra_include_paths": [folder], **options}
    return jit.gen_jit_spec(name, [folder / "fill.cu"], **options)

def first_call(spec):
    cubin = spec.build_and_load().cubin
    checksum, path = hashlib.sha256(cubin).hexdigest(), str(spec.get_library_path())
    print(json.dumps({"cubin": checksum, "path": path, "log": spec.build_log}))
"""
FIRST_CALL = "first_call(spec())"


class Outcome:
    def __init__(self, process):
        self.stdout, self.stderr = process.communicate(timeout=120)
        self.status = process.returncode

    @property
    def value(self):
        """The JSON that a successful process printed last."""
        assert self.status == 0, self.stderr
        return json.loads(self.stdout.splitlines()[-1])

    @property
    def compiled(self):
        assert self.status == 0, self.stderr
        return "flashinfer_moe: compiling" in self.stderr

    @property
    def error(self):
        assert self.status == 1, self.stderr
        return self.stderr


class Sandbox:
    """The JIT is installed under a package called `host`, which spares each process torch."""

    def __init__(self, root):
        self.root = root
        self.site, self.sources = root / "site", root / "sources"
        self.home, self.cache, self.tmp = root / "home", root / "cache", root / "tmp"
        for folder in (self.sources / "math", self.home, self.tmp):
            folder.mkdir(parents=True)
        shutil.copytree(JIT, self.site / "host" / "jit")
        self.set_release("1.0")
        (self.sources / "fill.cu").write_text(KERNEL)
        (self.sources / "math" / "value.cuh").write_text('#include "constants.cuh"\n')
        self.set_constants()

    def set_release(self, version):
        (self.site / "host" / "__init__.py").write_text(f"__version__ = {version!r}\n")

    def set_constants(self, value=7, steps=1):
        text = f"constexpr int kValue = {value}, kSteps = {steps};\n"
        (self.sources / "math" / "constants.cuh").write_text(text)

    def start(self, code=FIRST_CALL, prefix=(), **variables):
        """A variable given as None is unset. CACHE_DIR and the like stand for FLASHINFER_MOE_*."""
        ours = ("CACHE_DIR", "COMPILER", "DISABLE_JIT", "ARCH_LIST", "VERBOSE")
        foreign = ("FLASHINFER_", "XDG_", "MAX_JOBS")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
        inherited = os.environ.get("PYTHONPATH", "")
        defaults = {
            "CACHE_DIR": self.cache,
            "HOME": self.home,
            "TMPDIR": self.tmp,
            "SOURCES": self.sources,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(self.site), inherited])),
            "PYTHONDONTWRITEBYTECODE": 1,
        }
        for name, value in (defaults | variables).items():
            name = f"FLASHINFER_MOE_{name}" if name in ours else name
            environment.pop(name, None)
            if value is not None:
                environment[name] = str(value)
        return subprocess.Popen(
            [*prefix, sys.executable, "-c", PREAMBLE + code],
            cwd=self.home,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, code=FIRST_CALL, prefix=(), **variables):
        return Outcome(self.start(code, prefix, **variables))

    def entries(self):
        return sorted(self.cache.glob("cubins/*"))

    def builds(self):
        return sorted(self.cache.glob("builds/*"))

    def state(self):
        """Changes when anything in the sandbox is made, written or deleted."""
        return {path: path.stat().st_mtime_ns for path in [self.root, *self.root.rglob("*")]}

    def wait_for_compiler(self):
        """The id of the NVRTC worker that is at work in this sandbox's cache."""
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            for process in Path("/proc").glob("[0-9]*"):
                try:
                    ours = (process / "cwd").readlink().is_relative_to(self.cache)
                    if ours and b"libnvrtc" in (process / "maps").read_bytes():
                        return int(process.name)
                except OSError:
                    continue
            time.sleep(0.005)
        raise TimeoutError("no compiler started")


def make_read_only(*folders):
    """Returns the command prefix under which even root obeys the modes."""
    for folder in folders:
        for path in [folder, *folder.rglob("*")]:
            path.chmod(path.stat().st_mode & ~0o222)
    if os.geteuid():
        return []
    return usable_prefix("setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override")


def usable_prefix(*command):
    if not shutil.which(command[0]) or subprocess.run([*command, "true"]).returncode:
        pytest.skip(f"{command[0]} does not work here")
    return list(command)
