"""scripts/sanitize stays runnable, and calls nothing clean that is not."""

import runpy
from pathlib import Path

import pytest

from flashinfer_moe.runtime.cuda.device import RUN_AS_VARIABLE
from tests.faults.sanitized import FAMILIES, jobs_of

DONE = "job 1 of 2: route\njob 2 of 2: route\nall jobs gave the right results\n"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(Path(__file__).parents[2] / "scripts" / "sanitize")


def test_the_jobs_run_and_launch_every_kernel(script, monkeypatch):
    monkeypatch.setenv(RUN_AS_VARIABLE, "")  # the jobs set it
    jobs = [job for family in FAMILIES for job in jobs_of(family, "cpu")]
    for job in jobs:
        job.run("cpu")
    kinds = {spec.name.partition("_sm")[0] for job in jobs for spec in job.specs}
    assert kinds == {*script["KERNELS"], "gemv_up", "gemv_down"} - {"gemm", "finish"}


@pytest.mark.parametrize(
    ("log", "status", "verdict"),
    [
        (DONE + "========= ERROR SUMMARY: 0 errors", 0, "clean"),
        (
            DONE + "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
            0,
            "clean",
        ),
        (
            DONE + "========= RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)",
            0,
            "2 hazards",
        ),
        (DONE + "========= ERROR SUMMARY: 3 errors", 0, "3 errors"),
        (DONE, 0, "failed at job 2 of 2"),
        ("ImportError\n========= ERROR SUMMARY: 0 errors", 1, "failed at its start"),
        ("job 1 of 2: route", None, "timed out at job 1 of 2"),
    ],
)
def test_verdicts(script, log, status, verdict):
    assert script["verdict_of"](log, status) == verdict
