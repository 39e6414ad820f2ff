"""The watchdog spares healthy jobs, and copes with its own troubles."""

import json
import os
import re
import signal
import sys
import tempfile
import time
import venv
from pathlib import Path

import pytest

from ddp_watchdog.launch.own_python import own_python_variables
from launching import BIN, PROGRAMS, QUICK, SLOW_START, Job, ddp_command
from verdicts import (
    FAULTS,
    NEVER,
    SHORT,
    assert_verdict,
    journal_folders_of,
    lines_of,
    marked_line,
    monitored_ranks,
    running_ranks,
    sentinel_of,
)


@pytest.mark.parametrize(
    "arguments",
    [
        ["rank-1", "busy_worker"],
        ["rank-1", "patient_phase"],
        ["rank-1", "at_a_prompt"],
        ["rank-1", "workers_die_and_errors_are_logged"],
    ],
    ids=lambda arguments: arguments[-1],
)
def test_a_healthy_job_is_left_alone(start, arguments):
    job = start([FAULTS, *arguments], ranks=2, env=SHORT).succeed()
    assert job.warnings == []
    assert journal_folders_of(job) == []
    assert job.left_files == []


def test_a_rank_that_is_starved_of_its_core_is_at_most_called_late(start):
    """This test alone takes the cores from a rank on purpose, so it alone may ignore lateness."""
    job = start([FAULTS, "rank-1", "starved"], ranks=2, env=SHORT).succeed()
    assert [line for line in job.warnings if not re.search("rank 1 .*is (late|slow)", line)] == []
    assert journal_folders_of(job) == []
    assert job.left_files == []


def test_the_start_timeout_holds_only_until_the_ranks_have_joined(start):
    job = start([FAULTS, "slow_to_start_and_then_blocked"], ranks=2, env=SHORT | SLOW_START)
    assert assert_verdict(job, "stalled", [1])["collective"]["label"] == "round 3"


@pytest.mark.slow
def test_time_suspended_does_not_count(start):
    job = start([FAULTS, "healthy_until_told"], ranks=3, env=SHORT)
    frozen = [*running_ranks(job), sentinel_of(job)]
    for process in frozen:
        process.suspend()
    time.sleep(3)
    for process in frozen:
        process.resume()
    job.outlast_the_timeout()
    (job.folder / "go").touch()
    job.succeed()


def test_a_killed_sentinel_is_replaced(start):
    job = start([FAULTS, "healthy_until_told"], ranks=3, env=SHORT)
    ranks = running_ranks(job)
    sentinel_of(job).kill()
    ranks[2].suspend()
    assert_verdict(job, "stopped", [2])


@pytest.mark.slow
def test_ranks_wait_for_a_sentinel_that_is_slow_to_start(start, tmp_path):
    (slow := tmp_path / "python").write_text(f'#!/bin/sh\nsleep 2; exec "{sys.executable}" "$@"\n')
    slow.chmod(0o755)
    env = NEVER | own_python_variables() | {"DDP_PYTHON": str(slow)}
    job = start([FAULTS, "healthy_until_told"], ranks=3, env=env)
    ranks = running_ranks(job)
    (journals,) = journal_folders_of(job)
    assert all(journals.files(rank.pid).followed.exists() for rank in ranks)
    ranks[1].kill()
    assert_verdict(job, "crashed", [1])


@pytest.mark.repeat
@pytest.mark.slow
def test_a_rank_runs_the_monitor_where_no_sentinel_can_start(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.executable = '/nonexistent'")
    job = start([FAULTS, "rank-1", "blocked"], ranks=3, env=SHORT | {"PYTHONPATH": str(tmp_path)})
    assert_verdict(job, "stalled", [1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    ["echo Permission Denied >&2; exit 1", pytest.param("exec sleep 60", marks=pytest.mark.repeat)],
)
def test_without_py_spy_the_stack_comes_from_faulthandler(start, tmp_path, script):
    (tmp_path / "py-spy").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "py-spy").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(BIN), os.environ["PATH"]])
    job = start([FAULTS, "rank-1", "blocked"], ranks=2, env=SHORT | {"PATH": path})
    assert marked_line("blocked") in lines_of(assert_verdict(job, "stalled", [1])["ranks"][1])
    assert "faulthandler" in job.output


def test_ctrl_c_blames_nobody(start):
    job = start([FAULTS, "healthy_until_told"], ranks=3, env=NEVER)
    monitored_ranks(job)  # deaths have an order only among ranks that were seen alive
    job.process.send_signal(signal.SIGINT)
    assert (job.finish().report["cause"], job.report["culprits"]) == ("cancelled", [])


@pytest.mark.slow
def test_a_rank_killed_before_it_could_record_sigterm_is_not_blamed(start):
    job = start([FAULTS, "healthy_until_told"], ranks=3, env=NEVER)
    ranks = monitored_ranks(job)
    job.process.send_signal(signal.SIGSTOP)  # or the launcher would race us to rank 2
    ranks[0].terminate()
    job.wait_until(lambda: ranks[0].status() == "zombie" and ranks[0].num_threads() == 1)
    ranks[2].kill()
    job.process.send_signal(signal.SIGCONT)
    assert (job.finish().report["cause"], job.report["culprits"]) == ("cancelled", [])


@pytest.mark.repeat
@pytest.mark.slow
def test_a_launcher_that_hangs_after_the_verdict_is_ended(start):
    job = start([FAULTS, "healthy_until_told"], ranks=3, env=NEVER)
    ranks = monitored_ranks(job)
    job.process.send_signal(signal.SIGSTOP)  # stands in for a deadlock that Open MPI 4.1 can have
    ranks[1].kill()
    assert_verdict(job, "crashed", [1])


@pytest.mark.repeat
@pytest.mark.slow
def test_a_script_around_the_ranks_may_go_on_after_the_verdict(start):
    script = ["-c", '"$@"; sleep 10; echo tidied up', "sh", "python", FAULTS, "rank-1", "blocked"]
    job = start(script, ranks=2, env=SHORT, program="/bin/sh").finish()
    assert (job.report["culprits"], job.output.count("tidied up")) == ([1], 2), job.output


def test_journals_give_the_verdict_when_the_monitor_died_too(start):
    """Only one rank survives. Of two, Open MPI kills the second as soon as the first is gone, at
    times before it has recorded SIGTERM, and then the journals prove no culprit."""
    job = start([FAULTS, "healthy_until_told"], ranks=2, env=NEVER)
    ranks = running_ranks(job, 2)
    sentinel = sentinel_of(job, 2)
    assert "still running" in ddp_command("report", job.run_dir).stdout
    sentinel.suspend()  # it keeps its lock, so none replaces it
    ranks[1].kill()
    job.wait_until(lambda: not any(r.is_running() and r.status() != "zombie" for r in ranks))
    sentinel.kill()
    job.finish()

    report = json.loads(ddp_command("report", job.run_dir, "--json").stdout)
    assert (report["cause"], report["culprits"]) == ("crashed", [1])
    assert journal_folders_of(job) == []


@pytest.mark.repeat
@pytest.mark.slow
def test_journals_of_a_killed_attempt_do_not_pass_for_the_next_ones(start):
    job = start([FAULTS, "healthy_until_told"], ranks=3, env=NEVER)
    running_ranks(job)
    for process in job.processes():
        process.suspend()
    job.kill()
    start(["-c", "import ddp; ddp.init()"], ranks=0, env=QUICK).succeed()
    assert "no failure" in ddp_command("report", job.run_dir).stdout
    assert (job.run_dir / "attempts/1/report.json").exists()


def test_the_report_is_printed_even_if_it_cannot_be_saved(start, tmp_path):
    (tmp_path / "run").write_text("a file in the way")
    job = start([FAULTS, "rank-1", "raises"], ranks=2).finish()
    assert "rank 1 crashed" in job.output
    assert "could not be saved" in job.output


def test_a_new_attempt_shelves_the_old_report(start, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "report.json").write_text("{}")
    start(["-c", "import ddp; ddp.init()"], ranks=0, env=QUICK).succeed()
    assert (tmp_path / "run" / "attempts" / "1" / "report.json").read_text() == "{}"


def test_a_bad_variable_gets_one_message(start):
    job = start(["-c", "import ddp; ddp.init()"], ranks=3, env={"DDP_HANG_TIMEOUT": "soon"})
    assert job.finish().returncode != 0
    assert job.output.count("DDP_HANG_TIMEOUT is 'soon'") == 1


@pytest.mark.slow
def test_damaged_evidence_ends_no_job_and_blames_nobody(start):
    job = start([FAULTS, "healthy_until_told"], ranks=3, env={"DDP_HANG_TIMEOUT": "0.5"})
    pids = [rank.pid for rank in monitored_ranks(job)]
    (journals,) = journal_folders_of(job)
    with journals.files(pids[0]).journal.open("r+b") as journal:
        journal.write(b"garbage!")
    journals.files(pids[1]).identity.write_text('{"rank": ')
    journals.files(pids[2]).exception.write_text("[1, 2")
    job.outlast_the_timeout()
    (job.folder / "go").touch()
    assert "ddp:" not in job.succeed().output
    assert not journals.path.exists()


@pytest.mark.slow
def test_two_jobs_on_one_host_are_judged_apart(start, tmp_path):
    healthy = start([FAULTS, "healthy_until_told"], ranks=3, env=SHORT)
    running_ranks(healthy)
    (tmp_path / "other").mkdir()
    assert_verdict(Job(tmp_path / "other", [FAULTS, "rank-1", "blocked"], 2, SHORT), "stalled", [1])
    (tmp_path / "go").touch()
    healthy.succeed()


@pytest.mark.repeat
@pytest.mark.slow
def test_with_no_py_spy_at_all_the_verdict_stands(start, tmp_path):
    venv.create(tmp_path / "empty", symlinks=True)
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nPATH= exec "{tmp_path}/empty/bin/python" "$@"\n'
    )
    python.chmod(0o755)
    env = SHORT | own_python_variables() | {"DDP_PYTHON": str(python)}
    job = start([FAULTS, "rank-1", "gil_held"], ranks=2, env=env)
    assert marked_line("gil_held") in lines_of(assert_verdict(job, "stalled", [1])["ranks"][1])
    assert "py-spy is not installed" in job.output


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="mounts file systems and changes user")


@pytest.mark.slow
@needs_root
@pytest.mark.parametrize(
    "mount",
    [
        "size=4k none run && head -c 4096 /dev/zero > run/x",
        pytest.param("ro none run", marks=pytest.mark.repeat),
    ],
)
def test_a_full_or_read_only_run_folder_costs_only_the_file(start, tmp_path, mount):
    (tmp_path / "run").mkdir()
    prefix = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o {mount} && exec "$@"', "sh"]
    job = start([FAULTS, "rank-1", "blocked"], ranks=2, env=SHORT, prefix=prefix).finish()
    assert "rank 1 stalled" in job.output
    assert "could not be saved" in job.output


@needs_root
@pytest.mark.slow
def test_it_works_for_an_ordinary_user():
    as_nobody = ["unshare", "--mount", sys.executable, PROGRAMS / "as_nobody.py"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o777)
        env = SHORT | {"HOME": name, "TMPDIR": name}
        job = Job(folder, [FAULTS, "rank-1", "blocked_worker"], 2, env, prefix=as_nobody)
        culprit = assert_verdict(job, "stalled", [1])["ranks"][1]
        assert marked_line("blocked") in lines_of(culprit["children"][0])
        assert (job.run_dir / "report.json").stat().st_uid == 65534
