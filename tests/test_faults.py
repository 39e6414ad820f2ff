"""Break real jobs, and check what their owner is told."""

import json
import os
import signal
import time

import psutil
import pytest

from ddp_watchdog.spool import Spool
from launching import BIN, PROGRAMS, ddp_command

FAULTS = PROGRAMS / "faults.py"
SHORT, NEVER = {"DDP_HANG_TIMEOUT": "1.5"}, {"DDP_HANG_TIMEOUT": "600"}


def marked_line(name):
    lines = FAULTS.read_text().splitlines()
    return 1 + next(i for i, line in enumerate(lines) if line.endswith(f"# {name}"))


def lines_of(holder):
    return [frame["line"] for frame in holder["stack"] if frame["file"].endswith("faults.py")]


def spools_of(job):
    mine = str(job.run_dir)
    return [s for s in Spool.on_this_host() if any(i.run_dir == mine for i in s.identities())]


def sentinels_of(job):
    def is_sentinel(process):
        try:
            return "ddp_watchdog.sentinel" in process.cmdline()
        except psutil.Error:
            return False

    return list(filter(is_sentinel, job.processes()))


def running_ranks(job, count=3):
    files = [job.folder / f"running-{rank}" for rank in range(count)]
    job.wait_until(lambda: all(file.exists() and file.read_text() for file in files))
    return [psutil.Process(int(file.read_text())) for file in files]


def assert_verdict(job, cause, culprits):
    report = job.finish(deadline_s=60).report
    assert (report["cause"], report["culprits"]) == (cause, culprits), job.output
    assert job.returncode != 0
    assert job.output.count(report["summary"]) == 1, job.output
    assert spools_of(job) == []
    return report


@pytest.mark.parametrize(
    ("fault", "cause", "env"),
    [
        ("blocked", "stalled", SHORT),
        ("gil_held", "stalled", SHORT),
        ("blocked_worker", "stalled", SHORT),
        ("spins", "stalled", {"DDP_HANG_TIMEOUT": "0.5"}),
        ("stopped", "stopped", SHORT),
        ("raises", "crashed", NEVER),
        ("raises_with_own_hook", "crashed", NEVER),
        ("segfault", "crashed", NEVER),
    ],
)
def test_the_rank_the_line_and_the_cause_are_named(start, fault, cause, env):
    report = assert_verdict(start([FAULTS, "rank-1", fault], ranks=3, env=env), cause, [1])
    assert marked_line(fault) in lines_of(report["ranks"][1])
    assert f"faults.py:{marked_line(fault)} in {fault}" in report["summary"]
    if fault != "segfault":  # the launcher may end the others before they reach the call
        assert report["waiting"] == [0, 2]
        assert report["collective"]["label"] == "round 3"
    if fault == "blocked_worker":
        assert marked_line("blocked") in lines_of(report["ranks"][1]["children"][0])


@pytest.mark.parametrize(("fault", "cause"), [("killed", "crashed"), ("exits", "exited")])
def test_a_rank_that_leaves_is_blamed_not_those_killed_after_it(start, fault, cause):
    assert_verdict(start([FAULTS, "rank-1", fault], ranks=3, env=NEVER), cause, [1])


@pytest.mark.parametrize(
    ("program", "cause", "culprits"),
    [
        ("blame_crosses_communicators", "stalled", [2]),
        ("everyone_blocked", "stalled", [0, 1, 2]),
        ("deadlock", "deadlock", [0, 1, 2]),
    ],
)
def test_waits_are_followed_to_their_root(start, program, cause, culprits):
    assert_verdict(start([FAULTS, program], ranks=3, env=SHORT), cause, culprits)


def test_a_stall_inside_backward_is_named(start):
    job = start([FAULTS, "stall_inside_backward"], ranks=2, env={"DDP_HANG_TIMEOUT": "3"})
    assert assert_verdict(job, "stalled", [1])["collective"]["label"].startswith("bucket")


def test_a_mismatch_names_the_minority_at_once(start):
    report = assert_verdict(start([FAULTS, "mismatch"], ranks=3, env=NEVER), "mismatch", [0])
    assert (report["collective"]["op"], report["collective"]["label"]) == ("allreduce", "loss")
    assert marked_line("mismatch") in lines_of(report["ranks"][0])


@pytest.mark.parametrize("ranks", [0, 3])
def test_an_error_on_every_rank_is_printed_once(start, ranks):
    job = start([FAULTS, "everyone_raises"], ranks=ranks, env=NEVER)
    assert_verdict(job, "crashed", list(range(ranks or 1)))
    assert job.output.count("Traceback") == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ["rank-1", "busy"],
        ["rank-1", "busy_worker"],
        ["rank-1", "patient_phase"],
        ["rank-1", "at_a_prompt"],
        ["rank-1", "workers_die_and_errors_are_logged"],
        ["busy_after_the_last_call"],
    ],
    ids=lambda arguments: arguments[-1],
)
def test_a_healthy_job_is_left_alone(start, arguments):
    job = start([FAULTS, *arguments], ranks=2, env=SHORT).succeed()
    assert spools_of(job) == []
    assert not job.run_dir.exists()


def test_timeout_zero_warns_and_never_ends(start):
    job = start([FAULTS, "rank-1", "waits_for_a_go"], ranks=2, env={"DDP_HANG_TIMEOUT": "0"})
    job.wait_until(lambda: "ddp: warning" in job.output)
    (job.folder / "go").touch()
    assert f"rank 1 is late at faults.py:{marked_line('waits_for_a_go')}" in job.succeed().output


@pytest.mark.parametrize("with_sentinel", [False, True])
def test_time_suspended_does_not_count(start, with_sentinel):
    job = start([FAULTS, "healthy_until_told"], ranks=3, env=SHORT)
    frozen = running_ranks(job) + (sentinels_of(job) if with_sentinel else [])
    for process in frozen:
        process.suspend()
    time.sleep(3)
    for process in frozen:
        process.resume()
    (job.folder / "go").touch()
    job.succeed()


def test_a_killed_sentinel_is_replaced(start):
    job = start([FAULTS, "healthy_until_told"], ranks=3, env=SHORT)
    ranks = running_ranks(job)
    job.wait_until(lambda: len(sentinels_of(job)) == 1)
    sentinels_of(job)[0].kill()
    ranks[2].suspend()
    assert_verdict(job, "stopped", [2])


def test_a_rank_runs_the_monitor_where_no_sentinel_can_start(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.executable = '/nonexistent'")
    job = start([FAULTS, "rank-1", "blocked"], ranks=3, env=SHORT | {"PYTHONPATH": str(tmp_path)})
    assert_verdict(job, "stalled", [1])


@pytest.mark.parametrize("script", ["echo Permission Denied >&2; exit 1", "exec sleep 60"])
def test_without_py_spy_the_stack_comes_from_faulthandler(start, tmp_path, script):
    (tmp_path / "py-spy").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "py-spy").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(BIN), os.environ["PATH"]])
    job = start([FAULTS, "rank-1", "blocked"], ranks=2, env=SHORT | {"PATH": path})
    assert marked_line("blocked") in lines_of(assert_verdict(job, "stalled", [1])["ranks"][1])
    assert "faulthandler" in job.output


def test_ctrl_c_blames_nobody(start):
    job = start([FAULTS, "healthy_until_told"], ranks=3, env=NEVER)
    running_ranks(job)
    job.process.send_signal(signal.SIGINT)
    assert (job.finish().report["cause"], job.report["culprits"]) == ("cancelled", [])


def test_journals_give_the_verdict_when_the_monitor_died_too(start):
    job = start([FAULTS, "healthy_until_told"], ranks=3, env=NEVER)
    ranks = running_ranks(job)
    job.wait_until(lambda: len(sentinels_of(job)) == 1)
    (sentinel,) = sentinels_of(job)
    assert "still running" in ddp_command("report", job.run_dir).stdout
    sentinel.suspend()  # it keeps its lock, so none replaces it
    ranks[1].kill()
    job.wait_until(lambda: not any(r.is_running() and r.status() != "zombie" for r in ranks))
    sentinel.kill()
    job.finish()

    report = json.loads(ddp_command("report", job.run_dir, "--json").stdout)
    assert (report["cause"], report["culprits"]) == ("crashed", [1])
    assert spools_of(job) == []


def test_the_report_is_printed_even_if_it_cannot_be_saved(start, tmp_path):
    (tmp_path / "run").write_text("a file in the way")
    job = start([FAULTS, "rank-1", "raises"], ranks=2).finish()
    assert "rank 1 crashed" in job.output
    assert "could not be saved" in job.output


def test_a_new_attempt_shelves_the_old_report(start, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "report.json").write_text("{}")
    start(["-c", "import ddp; ddp.init()"], ranks=0).succeed()
    assert (tmp_path / "run" / "attempts" / "1" / "report.json").read_text() == "{}"


def test_a_bad_variable_gets_one_message(start):
    job = start(["-c", "import ddp; ddp.init()"], ranks=3, env={"DDP_HANG_TIMEOUT": "soon"})
    assert job.finish().returncode != 0
    assert job.output.count("DDP_HANG_TIMEOUT is 'soon'") == 1
