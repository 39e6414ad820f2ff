"""Ranks that leave by a way of their own, that cannot leave, or that only seem to be stuck."""

import pytest

from launching import PROGRAMS, TIMED_START
from plain_jobs import WATCH
from tiers import repeats_but
from verdicts import NEVER, SHORT, assert_verdict, journal_folders_of, marked_line

EXITS = PROGRAMS / "exits.py"
pytestmark = pytest.mark.slow


def run(start, *arguments, env=SHORT):
    return start([*WATCH, EXITS, *arguments], ranks=2, env=env)


@pytest.mark.parametrize(
    "program",
    repeats_but(
        [
            "own_hook _exit",
            "own_hook abort",
            "own_hook kill",
            "own_hook Abort",
            "except_block _exit",
            "except_block Abort",
            "interrupted_record",
        ],
        "own_hook _exit",
        "interrupted_record",
    ),
)
def test_the_error_behind_a_direct_exit_is_named_with_its_line(start, program):
    summary = assert_verdict(run(start, *program.split(), env=NEVER), "crashed", [1])["summary"]
    assert f"exits.py:{marked_line('fail_on_rank_one', EXITS)} " in summary
    assert "KeyError: 'mask'" in summary
    assert ("is killed by signal" in summary) == (program == "interrupted_record")


@pytest.mark.repeat
def test_a_thread_that_keeps_a_finished_rank_alive_is_named(start):
    summary = assert_verdict(run(start, "thread_outlives"), "stalled", [1])["summary"]
    assert f'"uploader", at exits.py:{marked_line("upload", EXITS)} ' in summary


def test_a_rank_that_hangs_after_python_has_gone_is_ended(start):
    report = assert_verdict(run(start, "destructor_blocks"), "stalled", [1])
    assert "could not exit" in report["summary"]


@pytest.mark.repeat
def test_ranks_that_all_poll_a_stale_lock_in_silence_are_ended(start):
    assert_verdict(run(start, "stale_lock"), "stalled", [0, 1])


def test_ranks_that_poll_aloud_or_work_on_at_their_exit_are_spared(start):
    job = run(start, "healthy").succeed()
    assert journal_folders_of(job) == []


@pytest.mark.repeat
def test_ranks_that_all_hang_before_they_start_mpi_are_ended(start):
    command = ["watch", "--", "mpirun", "-n", 2, "python", EXITS, "blocked_before_mpi"]
    job = start(command, ranks=0, env=SHORT | TIMED_START, program="ddp")
    summary = assert_verdict(job, "stalled", [0, 1])["summary"]
    assert f"exits.py:{marked_line('blocked_before_mpi', EXITS)} " in summary
