import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.jit.sandbox import Sandbox


@pytest.fixture
def sandbox(tmp_path):
    # Every test thereby shows that spaces, shell and glob characters and non-ASCII do no harm.
    return Sandbox(tmp_path / "a $b 'c' [d] é")


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    """The variables under which a process finds fake_driver.c in place of libcuda."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("fake_driver.c")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-ldl"]
    subprocess.run(["cc", source, "-o", folder / "libcuda.so.1", *flags], check=True)
    folders = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}
