"""The rules that turn snapshots into verdicts, and the journal that supplies them."""

import dataclasses
import math
import random

import pytest

from ddp_watchdog.diagnosis import Cause, Verdict, explain_silence, find_proved_fault, odd_ones_out
from ddp_watchdog.evidence import Call, Counts, Failure, Frame, JobSnapshot, RankSnapshot
from ddp_watchdog.journal import Journal, read_journal
from ddp_watchdog.patience import Silence, limit_s, timeout_in_force
from ddp_watchdog.phrases import name_ranks

CALL = Call("allreduce", 8)


def waiting(rank, **fields):
    return RankSnapshot(rank, counts={"world": Counts(8, 7)}, waits=(CALL,), **fields)


def late(rank, **fields):
    return RankSnapshot(rank, counts={"world": Counts(7, 7)}, **fields)


def job_of(*ranks, size=None):
    return JobSnapshot(size or len(ranks), {rank.rank: rank for rank in ranks})


def outcome(verdict):
    return verdict and (verdict.cause.value, list(verdict.culprits))


@pytest.mark.parametrize("seed", range(20))
def test_planted_stalls_are_found_and_prove_nothing(seed):
    generator = random.Random(seed)
    size = generator.randint(2, 300)
    planted = sorted(generator.sample(range(size), generator.randint(1, min(3, size - 1))))
    job = job_of(*(late(rank) if rank in planted else waiting(rank) for rank in range(size)))
    innocent = tuple(rank for rank in range(size) if rank not in planted)
    assert explain_silence(job) == Verdict(Cause.STALLED, tuple(planted), innocent, CALL)
    assert find_proved_fault(job) is None


def test_nobody_is_blamed_when_all_have_arrived_or_some_are_unseen():
    assert outcome(explain_silence(job_of(waiting(0), waiting(1)))) == ("undecided", [])
    assert outcome(explain_silence(job_of(waiting(0), size=2))) == ("undecided", [])
    assert outcome(explain_silence(job_of(late(0), size=2))) == ("undecided", [])


def test_a_rank_that_finished_the_call_and_left_is_not_a_fault():
    done = RankSnapshot(1, counts={"world": Counts(8, 8)}, finalising=True, alive=False)
    assert find_proved_fault(job_of(waiting(0), done)) is None


def test_a_call_from_an_exit_handler_proves_nothing():
    assert find_proved_fault(job_of(waiting(0, finalising=True), late(1, finalising=True))) is None


def test_only_the_first_to_die_is_blamed():
    def dead(rank, at, **fields):
        return late(rank, alive=False, died_at=at, **fields)

    told = dead(0, 10.0, cancelled_by="SIGTERM")
    assert outcome(find_proved_fault(job_of(told, dead(1, 9.0), dead(2, 11.0)))) == ("crashed", [1])
    assert outcome(find_proved_fault(job_of(told, dead(1, 11.0)))) == ("cancelled", [])
    assert outcome(find_proved_fault(job_of(dead(0, 5.0), dead(1, 5.0)))) == ("undecided", [])


def test_an_error_that_echoes_another_is_not_blamed():
    def failed(rank, line, at):
        return late(rank, failure=Failure("exception", "", (Frame("a.py", line, "f"),), at=at))

    job = job_of(failed(0, 50, at=2.0), failed(1, 7, at=1.0), failed(2, 7, at=1.5))
    assert outcome(find_proved_fault(job)) == ("crashed", [1, 2])


def test_the_minority_is_odd_and_a_tie_is_everyone():
    assert odd_ones_out(dict(enumerate("aaba"))) == [2]
    assert odd_ones_out(dict(enumerate("abab"))) == [0, 1, 2, 3]
    assert odd_ones_out(dict(enumerate("aa"))) == []


@pytest.mark.parametrize(
    ("cores", "bytes_per_s", "limit"), [(0.01, 100, 10), (0.1, 0, 100), (0, 100_000, 100)]
)
def test_a_busy_rank_gets_ten_times_the_timeout(cores, bytes_per_s, limit):
    job, silence = job_of(waiting(0), late(1)), Silence()
    for second in range(12):
        silence.advance(job, 1.0)
        silence.add_work_sample({1: (cores * second, bytes_per_s * second)}, 10)
    verdict = explain_silence(job)
    assert limit_s(verdict, silence, 10) == limit
    nobody_waits = dataclasses.replace(verdict, waiting=())
    assert limit_s(nobody_waits, silence, 10) == (10 if limit == 10 else math.inf)


def test_the_late_ranks_phase_sets_the_timeout():
    assert timeout_in_force(job_of(waiting(0), late(1, phase_timeout_s=900)), 10) == 900
    assert timeout_in_force(job_of(waiting(0), late(1, phase_timeout_s=2)), 10) == 2
    assert timeout_in_force(job_of(waiting(0, phase_timeout_s=900), late(1)), 10) == 10
    assert timeout_in_force(job_of(waiting(0), late(1, phase_timeout_s=2)), 0) == 0


def test_a_background_call_is_a_wait_only_once_it_is_joined(tmp_path):
    journal = Journal(tmp_path / "journal")
    journal.step = 5
    journal.begin(journal.open_channel(), "model 1", 1, "allreduce", "bücket", 64, background=True)
    assert read_journal(tmp_path / "journal").waits == ()
    journal.mark_joining(True)
    call = Call("allreduce", 1, "bücket", 5, "model 1", 64)
    assert read_journal(tmp_path / "journal").waits == (call,)


def test_a_damaged_journal_is_not_believed(tmp_path):
    journal, damaged = Journal(tmp_path / "journal"), tmp_path / "damaged"
    journal.begin(journal.open_channel(), "world", 1, "barrier", "", 0, background=False)
    content = (tmp_path / "journal").read_bytes()
    for variant in (content[:-8], content.replace(b"barrier", b"barRier"), bytes(len(content))):
        damaged.write_bytes(variant)
        assert read_journal(damaged) is None


def test_many_ranks_are_named_in_ranges():
    assert name_ranks([3, 0, 1]) == "ranks 0, 1 and 3"
    assert name_ranks(set(range(512)) - {2}) == "ranks 0-1,3-511"
