"""`ddp watch` around torch.distributed on Gloo."""

import json
import signal

import pytest

from launching import PROGRAMS
from ports import reserved_port, store_options
from tiers import marks_for, repeats_but
from torch_jobs import EXPECTED, assert_diagnosed, watch
from verdicts import NEVER, assert_verdict, journal_folders_of, running_ranks

_ALL_VERSIONS = {
    "raises": [pytest.mark.versions],
    "loader_worker": [pytest.mark.versions],
    "own_timeout": [pytest.mark.versions, pytest.mark.repeat("versions")],
}
_OTHER_CAUSES = ("leaves_early", "all_send_first", "stopped")
_FORKED = [name for name in EXPECTED if EXPECTED[name][2] != "init" and name != "compiled"]


@pytest.mark.slow
@pytest.mark.parametrize("name", repeats_but(EXPECTED, "other_size"))
def test_a_fault_under_torchrun_gets_its_rank_call_line_and_cause(start, name):
    job = watch(start, name)
    report = assert_diagnosed(job, name)
    assert f"ddp watch: the job failed ({report['cause']}" in job.output
    assert "ddp: warning" not in job.output
    last_lines = "\n".join(job.output.splitlines()[-6:])
    assert report["summary"] in last_lines
    assert report["advice"][0] in last_lines


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=_ALL_VERSIONS.get(n) or marks_for(n, (), _OTHER_CAUSES))
        for n in _FORKED
    ],
)
def test_a_fault_in_ranks_that_the_program_forked(start, name):
    assert_diagnosed(watch(start, name, "fork"), name)


@pytest.mark.slow
def test_an_error_is_named_however_long_its_clean_up_takes(start):
    job = watch(start, "raises_and_lingers", "fork")
    assert "ValueError: an unreadable sample" in assert_verdict(job, "crashed", [2])["summary"]


@pytest.mark.slow
def test_an_error_that_was_caught_before_a_mismatch_is_not_its_cause(start):
    job = watch(start, "other_size_after_a_caught_error", "fork", env=NEVER)
    assert_verdict(job, "mismatch", [2])
    assert "KeyError" not in job.output


@pytest.mark.repeat
@pytest.mark.slow
def test_a_crash_under_spawn_names_the_error_and_not_the_exit(start):
    report = assert_diagnosed(watch(start, "raises", "spawn"), "raises")
    assert "ValueError: an unreadable sample" in report["summary"]


@pytest.mark.repeat("versions")
@pytest.mark.parametrize(
    "how",
    [
        pytest.param("fork", marks=[pytest.mark.versions, pytest.mark.repeat]),
        pytest.param("torchrun", marks=pytest.mark.slow),
    ],
)
def test_a_healthy_job_that_looks_hung_is_spared_and_nothing_is_left(start, how):
    job = watch(start, "healthy", how).succeed()
    assert "ddp:" not in job.output
    assert journal_folders_of(job) == []
    assert job.left_files == []


@pytest.mark.slow
@pytest.mark.versions
def test_a_group_is_freed_without_a_deadlock_whoever_owns_it_last(start):
    command = ["torchrun", "--nproc-per-node=2", *store_options(), PROGRAMS / "ends_of_groups.py"]
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    job = start(["watch", "--", *command], ranks=0, env=env, program="ddp").succeed()
    assert job.output.count("freed by the ") == 2 * 4
    assert "ddp:" not in job.output


@pytest.mark.repeat
@pytest.mark.slow
@pytest.mark.parametrize("rendezvous", ["--standalone", "--master-port={}"])
def test_torchruns_restart_goes_on_after_a_verdict(start, rendezvous):
    options = ["--max-restarts=1", rendezvous.format(reserved_port()), "--local-addr=127.0.0.1"]
    job = watch(start, "fails_at_first", options=options).succeed()
    report = json.loads((job.run_dir / "attempts/1/report.json").read_text())
    assert (report["cause"], report["culprits"]) == ("stalled", [1])
    assert "1 earlier attempt failed" in job.output


@pytest.mark.repeat
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_job_that_is_cancelled_blames_nobody(start, number):
    job = watch(start, "runs_until_told")
    running_ranks(job)
    job.process.send_signal(number)
    assert_verdict(job, "cancelled", [])
