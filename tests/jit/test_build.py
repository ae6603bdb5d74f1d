"""Builds that race, fail or are killed."""

import os
import signal

import pytest

from flashinfer_moe.jit import ninja_run
from tests.jit.sandbox import FIRST_CALL, Outcome

SLOW = 1500  # Unrolled steps that keep the compiler busy for long enough to be caught at it.

LOCKS = {
    "working": "",
    "doing nothing": "import fcntl; fcntl.flock = lambda *arguments: None\n",
    "failing": "import errno, fcntl\n"
    "def refuse(*arguments): raise OSError(errno.ENOLCK, 'No locks available')\n"
    "fcntl.flock = refuse\n",
}
START_TOGETHER = """
import filelock, time
Path(f"ready-{os.getpid()}").touch()
while len(list(Path().glob("ready-*"))) < 8:
    time.sleep(0.005)
"""


@pytest.mark.parametrize("locks", LOCKS)
def test_eight_cold_starts_at_once(sandbox, locks):
    processes = [sandbox.start(LOCKS[locks] + START_TOGETHER + FIRST_CALL) for _ in range(8)]
    outcomes = [Outcome(process) for process in processes]
    assert len({outcome.value["cubin"] for outcome in outcomes}) == 1
    compiles = sum(outcome.compiled for outcome in outcomes)
    assert compiles == 1 if locks == "working" else compiles > 1
    assert len(sandbox.entries()) == 1
    assert not sandbox.builds()


def test_processes_that_want_the_same_kernels_in_other_orders_share_the_work(sandbox):
    code = "jit.build_jit_specs([spec(name) for name in {!r}], verbose=True)"
    processes = [sandbox.start(code.format(names)) for names in ("abcd", "dcba")]
    outcomes = [Outcome(process) for process in processes]
    assert [outcome.status for outcome in outcomes] == [0, 0]
    assert sum(outcome.stderr.count("flashinfer_moe: compiled") for outcome in outcomes) == 4


def test_lock_that_is_never_released_is_named_and_then_ignored(sandbox):
    code = """
import fcntl
from host.jit import locks
locks.PATIENCE_SECONDS = 0.1
spec().lock_path.parent.mkdir(parents=True)
stuck = spec().lock_path.open("w")
fcntl.flock(stuck, fcntl.LOCK_EX)
first_call(spec())
"""
    outcome = sandbox.run(code)
    assert outcome.compiled
    assert (
        f"waiting for another process to compile fill (it holds {sandbox.cache}" in outcome.stderr
    )


def test_lock_that_the_disk_has_lost_does_not_fail_the_build(sandbox):
    code = """
import errno, fcntl
def flock(file, operation):
    if operation == fcntl.LOCK_UN:
        raise OSError(errno.ESTALE, "Stale file handle")
fcntl.flock = flock
"""
    assert sandbox.run(code + FIRST_CALL).compiled


def test_variables_meant_for_other_builds_do_no_harm(sandbox):
    jobserver = "-j2 --jobserver-auth=fifo:gone"
    assert sandbox.run(NINJA_STATUS="%z ", MAKEFLAGS=jobserver, CLICOLOR_FORCE=1).compiled


@pytest.mark.parametrize(
    "step", ["tempfile.mkdtemp", "subprocess.Popen", "os.fsync", "Path.replace", "shutil.rmtree"]
)
def test_process_killed_at_any_step_does_not_hold_up_the_next(sandbox, step):
    die = (
        f"import shutil, subprocess, tempfile; {step} = lambda *_, **__: os.kill(os.getpid(), 9)\n"
    )
    killed = sandbox.run("import filelock, ninja\n" + die + FIRST_CALL)
    assert killed.status == -signal.SIGKILL
    assert "compiling" in killed.stderr
    published = step == "shutil.rmtree"
    assert len(sandbox.entries()) == published

    outcome = sandbox.run()
    assert outcome.compiled != published
    assert "waiting" not in outcome.stderr


def test_process_killed_while_its_compiler_runs_does_not_hold_up_the_next(sandbox):
    sandbox.set_constants(steps=SLOW)
    process = sandbox.start()
    sandbox.wait_for_compiler()
    process.kill()
    assert Outcome(process).status == -signal.SIGKILL
    outcome = sandbox.run()
    assert outcome.compiled
    assert "waiting" not in outcome.stderr

    (abandoned,) = sandbox.builds()  # Too young to be told from a live build.
    os.utime(abandoned, (1, 1))
    sandbox.set_constants()
    assert sandbox.run().compiled
    assert not sandbox.builds()


def test_interrupt_stops_the_compiler_and_cleans_up(sandbox):
    sandbox.set_constants(steps=SLOW)
    catch = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    process = sandbox.start(catch + FIRST_CALL)
    sandbox.wait_for_compiler()
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in Outcome(process).stderr
    assert sandbox.builds() == sandbox.entries() == []


def test_killed_compiler_is_reported_as_such(sandbox):
    sandbox.set_constants(steps=SLOW)
    process = sandbox.start()
    compiler = sandbox.wait_for_compiler()
    [log] = sandbox.cache.glob(f"builds/*/*/{ninja_run.LOG}")
    log.write_text("last words " * 20)  # the shell then writes over the start
    os.kill(compiler, signal.SIGKILL)
    error = Outcome(process).error
    assert "was killed (Killed) while compiling fill" in error
    assert "MAX_JOBS" in error
    assert "last words" in error
    assert sandbox.builds() == sandbox.entries() == []


def test_compile_error_comes_with_the_log(sandbox):
    sandbox.set_constants(value="undeclared")
    error = sandbox.run().error
    assert "BuildError" in error
    assert 'math/constants.cuh(1): error: identifier "undeclared" is undefined' in error
    assert sandbox.builds() == sandbox.entries() == []


def test_cubin_cut_short_by_a_compiler_that_reports_success_is_refused(sandbox):
    whole = sandbox.run("sys.stdout.write(spec().build_and_load().cubin.hex())").stdout
    (sandbox.home / "cut").write_bytes(bytes.fromhex(whole)[:-1])
    nvcc = sandbox.home / "nvcc"
    nvcc.write_text('#!/bin/sh\n[ $1 = --version ] && echo V12.0.0 || cp "$HOME/cut" kernel.cubin')
    nvcc.chmod(0o755)
    assert "wrote only part of fill's cubin" in sandbox.run(COMPILER=nvcc).error


def test_one_ninja_run_builds_what_is_missing_and_reports_progress(sandbox):
    code = """
spec("a").build()
runs, reports = [], []
sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and runs.append(event))
jit.build_jit_specs(map(spec, "abcc"), progress=lambda *report: reports.append(report))
print(json.dumps([len(runs), reports]))
"""
    outcome = sandbox.run(code)
    assert outcome.value == [1, [[0, 2], [1, 2], [2, 2]]]
    assert outcome.stderr.count("compiling") == 1
    assert len(sandbox.entries()) == 3


@pytest.mark.parametrize(("free_gib", "jobs"), [(0, 1), (3, 6), (500, 20)])
def test_jobs_are_bounded_by_memory_and_cores(monkeypatch, free_gib, jobs):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(20))
    monkeypatch.setattr(ninja_run, "free_memory", lambda: free_gib << 30)
    assert ninja_run.job_limit() == jobs
    monkeypatch.setenv("MAX_JOBS", "7")
    assert ninja_run.job_limit() == 7


def test_ninja_is_held_to_that_bound(sandbox):
    code = """
runs = []
sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and runs.append(arguments[1]))
spec().build()
print(json.dumps(runs[-1][1:]))
"""
    assert sandbox.run(code, MAX_JOBS=7).value == ["-j7"]


def test_free_memory_obeys_the_container(monkeypatch, tmp_path):
    limit, statistics = tmp_path / "memory.max", tmp_path / "memory.stat"
    monkeypatch.setattr(ninja_run, "_CGROUP_FILES", [(limit, statistics, "anon")])
    statistics.write_text("anon 1000\nfile 3000\n")
    limit.write_text("5000\n")
    assert ninja_run.free_memory() == 4000
    limit.write_text("max\n")
    assert ninja_run.free_memory() > 5000
