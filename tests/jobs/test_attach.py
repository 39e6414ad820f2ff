"""`ddp attach` on jobs that were started without mpi-ddp."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from attaching import GLOO, UNWATCHED, assert_progress, attach, source_lines, torchrun, verdict_of
from launching import BIN, PROGRAMS, QUICK, Job, ddp_command, job_environment
from ports import reserved_port
from tiers import repeats_but
from verdicts import FAULTS, running_ranks

slow = pytest.mark.slow


def finishes_unharmed(job):
    (job.folder / "go").touch()
    job.succeed()


@pytest.mark.core
def test_a_stall_is_named_and_the_job_runs_on(start, tmp_path):
    job = start([UNWATCHED, "mpi", "stall"], ranks=3)
    running_ranks(job)
    result = attach(tmp_path, job.process.pid)
    report = verdict_of(result, "stalled", [2], "allreduce")
    assert report["waiting"] == [0, 1]
    assert "# wait_for_go" in source_lines(report, 2)
    assert report["ranks"][2]["waits_on"]["kind"] == "sleep"
    assert result.stdout.startswith("ddp: rank 2 stalled at unwatched.py:")
    assert "Stacks cannot prove" in result.stdout
    assert report["summary"] in ddp_command("report", tmp_path / "attached").stdout
    finishes_unharmed(job)


@slow
@pytest.mark.parametrize(
    ("case", "cause", "culprits", "op"),
    repeats_but(
        [
            ("mismatch", "mismatch", [0], "allreduce"),
            ("stall_before_pickled_calls", "stalled", [1], "allreduce"),
            ("stall_while_one_polls", "stalled", [1], "wait"),
            ("stopped", "stopped", [1], "allreduce"),
            ("early_exit", "exited", [0], "allreduce"),
            ("two_communicators", "undecided", [], "barrier"),
        ],
        "mismatch",
        "two_communicators",
    ),
)
def test_an_mpi4py_job_gets_its_verdict_from_any_rank(start, tmp_path, case, cause, culprits, op):
    ranks = running_ranks(start([UNWATCHED, "mpi", case], ranks=3))
    result = attach(tmp_path, ranks[2].pid, "--json")
    assert json.loads(result.stdout) == verdict_of(result, cause, culprits, op)
    assert [rank.status() == "stopped" for rank in ranks] == [False, case == "stopped", False]


@pytest.mark.repeat("core")
@pytest.mark.parametrize(
    "case",
    [
        pytest.param("uneven_work", marks=pytest.mark.core),
        pytest.param("long_evaluation", marks=slow),
    ],
)
def test_a_healthy_job_gets_no_report(start, tmp_path, case):
    job = start([UNWATCHED, "mpi", case], ranks=2)
    running_ranks(job, 2)
    result = attach(tmp_path, job.process.pid, "--json")
    assert_progress(result)
    assert result.stdout == "null\n"
    finishes_unharmed(job)


@slow
def test_a_pause_is_watched_until_it_ends(start, tmp_path):
    job = start([UNWATCHED, "mpi", "stall"], ranks=2)
    running_ranks(job, 2)
    command = [BIN / "ddp", "attach", str(job.process.pid), "--wait=100", f"--run-dir={tmp_path}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=job_environment(), **pipes) as attached:
        assert "may be a pause" in attached.stderr.readline()
        finishes_unharmed(job)
        assert attached.wait() == 0
    assert not (tmp_path / "report.json").exists()


@pytest.fixture
def compiled(tmp_path):
    if not (mpicc := shutil.which("mpicc", path=job_environment()["PATH"])):
        pytest.skip("needs mpicc")
    command = [mpicc, "-g", PROGRAMS / "unwatched.c", "-o", tmp_path / "program"]
    subprocess.run(command, check=True, timeout=120)
    return tmp_path / "program"


@slow
@pytest.mark.parametrize(
    ("case", "culprit"), repeats_but([("stall", 1), ("mismatch", 0), ("fast_loop", None)], "stall")
)
def test_a_compiled_job_behind_a_wrapper_script(start, tmp_path, compiled, case, culprit):
    job = start(["-c", '"$@"; exit', "sh", compiled, case], ranks=3, program="/bin/sh")
    ranks = running_ranks(job)
    result = attach(tmp_path, job.process.pid)
    if culprit is None:
        assert_progress(result)
    else:
        report = verdict_of(result, case.replace("stall", "stalled"), [culprit], "allreduce")
        assert [entry["pid"] for entry in report["ranks"]] == [rank.pid for rank in ranks]
        assert f"/* {case} */" in report["ranks"][culprit]["stack"][0]["source"]
    if case != "mismatch":
        finishes_unharmed(job)


@slow
def test_torchrun_ranks_wait_inside_backward_and_for_an_asynchronous_call(start, tmp_path):
    job = start([*torchrun(3), UNWATCHED, "gloo", "stall_in_training"], ranks=0, env=GLOO)
    job.wait_until(lambda: len([*tmp_path.glob("training-*")]) == 3, 120)
    report = verdict_of(attach(tmp_path, job.process.pid), "stalled", [2], "allreduce")
    assert report["waiting"] == [0, 1]
    assert "Ranks 0 and 1 waited" in report["evidence"][0]
    assert "# stall_in_training" in source_lines(report, 2)
    address = f"127.0.0.1:{(tmp_path / 'port').read_text()}"
    assert report["ranks"][2]["waits_on"] == {"kind": "socket", "detail": address}
    assert address in report["summary"] and address in report["advice"][0]


@pytest.mark.repeat
@slow
def test_spawned_ranks_are_found_and_the_stores_traffic_is_no_progress(start, tmp_path):
    env = GLOO | QUICK | {"TEST_PORT": str(reserved_port())}
    job = start([UNWATCHED, "spawn", "stall_while_the_store_is_asked"], ranks=0, env=env)
    ranks = running_ranks(job, 2)
    report = verdict_of(attach(tmp_path, ranks[0].pid), "stalled", [1], "allreduce")
    assert report["ranks"][1]["pid"] == ranks[1].pid


@pytest.mark.repeat
@slow
def test_a_job_that_uses_our_library_is_understood_too(start, tmp_path):
    job = start([FAULTS, "rank-1", "waits_for_a_go"], ranks=2, env={"DDP_HANG_TIMEOUT": "0"})
    job.wait_until((tmp_path / "waiting").exists)
    verdict_of(attach(tmp_path, job.process.pid), "stalled", [1], "barrier")
    finishes_unharmed(job)


@slow
@pytest.mark.skipif(os.geteuid() != 0, reason="changes user")
def test_another_users_job_gets_the_command_to_run(start):
    job = start([UNWATCHED, "mpi", "stall"], ranks=2)
    rank = running_ranks(job, 2)[0]
    as_nobody = ["unshare", "--mount", sys.executable, PROGRAMS / "as_nobody.py"]
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        result = attach(Path(name), rank.pid, prefix=as_nobody)
    assert (result.returncode, result.report) == (2, None)
    assert f"Run: sudo -u root {BIN / 'ddp'} attach {rank.pid}" in result.stderr


@pytest.mark.repeat
@slow
def test_where_tracing_is_forbidden_it_says_what_proc_shows_and_the_cure(start, tmp_path):
    job = start([UNWATCHED, "mpi", "stall"], ranks=2)
    running_ranks(job, 2)
    result = attach(tmp_path, job.process.pid, prefix=[sys.executable, PROGRAMS / "no_tracing.py"])
    assert (result.returncode, result.report) == (2, None), result.output
    assert "no permission to trace the ranks" in result.stderr
    assert "Run this command as root" in result.stderr
    assert "Rank 1: idle (sleeps" in result.stderr
    finishes_unharmed(job)


@slow
def test_of_two_jobs_below_one_process_it_asks_which(start, tmp_path):
    (tmp_path / "other").mkdir()
    other = Job(tmp_path / "other", [UNWATCHED, "mpi", "stall"], 2)
    try:
        jobs = start([UNWATCHED, "mpi", "stall"], ranks=2), other
        pids = [running_ranks(job, 2)[0].pid for job in jobs]
        result = attach(tmp_path, os.getpid())
    finally:
        other.kill()
    assert result.returncode == 2
    assert "has started 2 jobs" in result.stderr
    assert all(f"\n  {pid}  rank 0 of 2: python" in result.stderr for pid in pids), result.stderr


def test_a_bad_call_gets_its_cause_and_its_fix(ddp_main, tmp_path):
    (tmp_path / "file").touch()
    unused = next(pid for pid in range(2**22, 0, -1) if not psutil.pid_exists(pid))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as no_rank:
        for arguments, words in (
            ([], "Name one job"),
            ([no_rank.pid, "--job", 1], "Name one job"),
            ([unused], f"no process {unused}"),
            ([no_rank.pid], "(cat) is no rank"),
            ([no_rank.pid, "--wait", "nan"], "--wait cannot be nan"),
            ([no_rank.pid, "--wait", 1], "Give from 4"),
            (["--job", "7; ls"], "is no job id"),
            ([no_rank.pid, "--run-dir", tmp_path / "file" / "run"], "Choose another --run-dir"),
        ):
            result = ddp_main("attach", "--run-dir", tmp_path, *arguments)
            assert (result.returncode, result.stderr.count("\n")) == (2, 2), result.stderr
            assert words in result.stderr
