import itertools
from types import SimpleNamespace

import pytest

from flashinfer_moe.autotuner import AutoTuner, timing
from flashinfer_moe.autotuner import tuner as tuner_module
from tests.autotuner.pretend_gpu import PretendGpu


@pytest.fixture(autouse=True)
def tuner(monkeypatch):
    """The process's tuner, fresh for each test."""
    monkeypatch.delenv(tuner_module.FILE_VARIABLE, raising=False)
    monkeypatch.setattr(tuner_module, "_process_tuner", None)
    return AutoTuner.get()


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test adds to `clock.us`."""
    clock = SimpleNamespace(us=0.0)

    def times(queue, *_):
        marks = [clock.us]
        for run in queue:
            run()
            marks.append(clock.us)
        return [end - start for start, end in itertools.pairwise(marks)]

    monkeypatch.setattr(timing, "_cpu_times", times)
    monkeypatch.setattr(timing, "_gpu_times", times)
    return clock


@pytest.fixture
def pretend(monkeypatch, clock):
    PretendGpu.unload()
    yield PretendGpu(monkeypatch, clock)
    PretendGpu.unload()
