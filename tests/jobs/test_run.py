"""`ddp run` on real jobs."""

import json
import signal

import pytest

from tiers import repeats_but
from verdicts import FAULTS, journal_folders_of, running_ranks


def ddp_run(start, *arguments, restarts=2):
    options = ["-n", 3, "--max-restarts", restarts, "--hang-timeout", 1.5]
    return start(["run", *options, "--", "python", *arguments], ranks=0, program="ddp")


def causes(job):
    paths = [*sorted(job.run_dir.glob("attempts/*/report.json")), *job.run_dir.glob("report.json")]
    return [json.loads(path.read_text())["cause"] for path in paths]


@pytest.mark.repeat("core")
@pytest.mark.core
@pytest.mark.parametrize(
    ("fault", "cause"), [("stalls_once", "stalled"), ("killed_once", "crashed")]
)
def test_it_restarts_after_a_stall_or_a_kill(start, fault, cause):
    job = ddp_run(start, FAULTS, "rank-1", fault).succeed()
    assert causes(job) == [cause]
    assert journal_folders_of(job) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected", "words"),
    [
        ([FAULTS, "rank-1", "raises"], ["crashed"] * 2, "same exception"),
        (["-m", "ddp.train", "--lr", "x"], [], "options or input"),
    ],
)
def test_it_does_not_retry_what_will_fail_again(start, arguments, expected, words):
    job = ddp_run(start, *arguments, restarts=5).finish()
    assert job.returncode != 0
    assert causes(job) == expected
    assert words in job.output.rpartition("ddp run: the job failed")[2].splitlines()[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "number", repeats_but([signal.SIGINT, signal.SIGTERM, signal.SIGKILL], signal.SIGTERM)
)
def test_a_signal_ends_the_job_and_leaves_nothing(start, number):
    job = ddp_run(start, FAULTS, "healthy_until_told")
    running_ranks(job)
    job.process.send_signal(number)
    assert job.finish().returncode != 0
    assert "restart" not in job.output
    assert journal_folders_of(job) == []
