"""The rules that turn snapshots into verdicts."""

import dataclasses
import math
import random

import pytest

from ddp_watchdog.diagnosis.causes import find_proved_fault
from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.diagnosis.limits import limit_s
from ddp_watchdog.diagnosis.silence import SilenceTimer, Work, timeout_in_force
from ddp_watchdog.diagnosis.wait_graph import WaitGraph
from ddp_watchdog.model.evidence import (
    Call,
    Counts,
    Failure,
    Frame,
    Kind,
    RankSnapshot,
)
from ddp_watchdog.model.host_evidence import HostEvidence, JobEvidence
from ddp_watchdog.model.verdict import odd_ones_out
from histories import generate
from simulation import job_of, late, outcome, waiting

seeds = pytest.mark.parametrize("seed", range(0, 400, 100))


def histories(seed, fault):
    return (generate(random.Random(seed + offset), fault) for offset in range(100))


@seeds
@pytest.mark.parametrize("fault", ["stalled", "stopped"])
def test_a_planted_hang_is_found_and_is_not_called_proved(seed, fault):
    for job, culprit in histories(seed, fault):
        verdict = explain_silence(job)
        assert outcome(verdict) == (fault, [culprit])
        assert culprit not in verdict.waiting
        assert find_proved_fault(job) is None


@seeds
@pytest.mark.parametrize("fault", ["crashed", "exited", "mismatch"])
def test_a_planted_fault_is_proved(seed, fault):
    for job, culprit in histories(seed, fault):
        assert outcome(find_proved_fault(job)) == (fault, [culprit])


@seeds
def test_a_healthy_history_proves_nothing_and_has_no_cycle(seed):
    for job, _ in histories(seed, None):
        assert find_proved_fault(job) is None
        assert WaitGraph(job).cycle_members() == []


def test_a_cycle_excludes_those_who_merely_wait_for_it():
    def receiving(rank, peer):
        return RankSnapshot(rank, waits=(Call("recv", 1, kind=Kind.RECEIVE, peer=peer),))

    job = job_of(*map(receiving, range(5), [1, 2, 0, 0, 3]))
    assert outcome(explain_silence(job)) == ("deadlock", [0, 1, 2])


def test_a_call_that_everyone_entered_is_the_transports_fault():
    assert outcome(explain_silence(job_of(waiting(0), waiting(1)))) == ("transport", [])
    sending = RankSnapshot(0, waits=(Call("send", 1, kind=Kind.SEND, peer=1, tag=4),))
    receiving = RankSnapshot(1, waits=(Call("recv", 1, kind=Kind.RECEIVE, peer=0),))
    assert outcome(explain_silence(job_of(sending, receiving))) == ("transport", [])


def test_a_rank_stuck_in_the_kernel_is_stopped():
    assert outcome(explain_silence(job_of(waiting(0), late(1, in_kernel=True)))) == ("stopped", [1])


def test_nobody_is_blamed_for_ranks_that_are_unseen():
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


@pytest.mark.parametrize(
    ("alive_at", "completed", "expected"),
    [(901.0, 1, ("crashed", [1])), (900.2, 1, ("undecided", [])), (901.0, 0, ("undecided", []))],
)
def test_a_shared_call_orders_kills_on_different_hosts(alive_at, completed, expected):
    def killed(rank, called_at, died_at, seen_alive_at, completed):
        return RankSnapshot(
            rank,
            host=f"host {rank}",
            alive=False,
            died_at=died_at,
            seen_alive_at=seen_alive_at,
            recent=(Call("barrier", 1, started=called_at, ended=called_at + 0.01),),
            counts={"world": Counts(1, completed)},
        )

    swept, first = (
        killed(0, 900.0, 901.3, alive_at, completed),
        killed(1, 5000.0, 5000.1, 5000.0, 1),
    )
    assert outcome(find_proved_fault(job_of(swept, first))) == expected


@pytest.mark.parametrize(
    ("of_the_killed", "of_the_failed", "culprit"),
    [
        ({}, {}, 0),
        ({"seen_alive_at": 903.0, "died_at": 903.1}, {}, 1),  # the launcher's work, much later
        ({"died_first": False}, {}, 1),  # another launcher, which may kill at once
        ({}, {"waits": ()}, 1),  # a fault in the program's own code
        ({}, {"seen_alive_at": None}, 1),  # no monitor was there to hold the launcher back
    ],
)
def test_a_segfault_inside_mpi_may_be_the_echo_of_a_kill(of_the_killed, of_the_failed, culprit):
    def dead(rank, at, **fields):
        last = Call("barrier", 1, started=at, ended=at + 0.01)
        times = {"died_at": at + 0.05, "seen_alive_at": at, "recent": (last,)}
        return RankSnapshot(
            rank, f"host {rank}", alive=False, counts={"world": Counts(2, 1)}, **times | fields
        )

    killed = dead(0, 900.0, **{"died_first": True} | of_the_killed)
    inside_mpi = {"failure": Failure("signal", "SIGSEGV"), "waits": (Call("barrier", 2),)}
    failed = dead(1, 5000.0, **inside_mpi | of_the_failed)
    assert outcome(find_proved_fault(job_of(killed, failed))) == ("crashed", [culprit])


def test_deaths_on_different_hosts_are_never_ordered_by_their_clocks():
    def dead(rank, host, at, **fields):
        return late(rank, host=host, alive=False, died_at=at, **fields)

    killed, echo = dead(0, "a", 900.0), dead(1, "b", 5.0, failure=Failure("network", ""))
    told = dead(1, "b", 5.0, cancelled_by="SIGTERM")
    assert outcome(find_proved_fault(job_of(killed, told))) == ("crashed", [0])
    assert outcome(find_proved_fault(job_of(killed, echo))) == ("crashed", [0])
    assert outcome(find_proved_fault(job_of(killed, dead(1, "b", 5.0)))) == ("undecided", [])
    assert outcome(find_proved_fault(job_of(waiting(0), echo))) == ("transport", [])
    aborted = dead(1, "a", 5.1, failure=Failure("network", ""), died_first=True)
    then_told = dead(0, "a", 5.0, cancelled_by="SIGTERM")
    assert outcome(find_proved_fault(job_of(then_told, aborted))) == ("transport", [])
    first_here = job_of(dead(0, "a", 1.0, died_first=True), dead(1, "a", 1.0), size=3)
    assert outcome(find_proved_fault(first_here)) == ("undecided", [])


@pytest.mark.parametrize(
    ("rank_0", "rank_1", "verdict"),
    [
        ({}, {}, ("undecided", [])),
        ({"cancelled_by": "SIGTERM"}, {}, ("crashed", [1])),
        ({}, {"out_of_memory": True}, ("crashed", [1])),
        ({"out_of_memory": True}, {"out_of_memory": True}, ("crashed", [0, 1])),
        ({"seen_alive_at": 4.9}, {"seen_alive_at": 4.9}, ("crashed", [0, 1])),
    ],
)
def test_with_no_monitor_a_rank_that_the_launcher_may_have_killed_is_not_blamed(
    rank_0, rank_1, verdict
):
    ends = enumerate([rank_0, rank_1, {"cancelled_by": "SIGTERM"}])
    job = job_of(*(late(rank, alive=False, died_at=5.0, **end) for rank, end in ends))
    assert outcome(find_proved_fault(job)) == verdict


def test_a_mute_host_is_blamed_only_if_no_rank_that_is_seen_is_late():
    mute = {2: late(2, host="c")}
    job = dataclasses.replace(job_of(waiting(0), waiting(1), size=3), mute=mute)
    assert outcome(explain_silence(job)) == ("unreachable", [2])
    job = dataclasses.replace(job_of(waiting(0), late(1), size=3), mute=mute)
    assert outcome(explain_silence(job)) == ("stalled", [1])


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
    job, silence = job_of(waiting(0), late(1)), SilenceTimer()
    for second in range(12):
        silence.advance(job, 1.0)
        silence.add_work_sample({1: Work(cores * second, bytes_per_s * second)}, 10)
    verdict = explain_silence(job)
    evidence = JobEvidence([HostEvidence("", job, activity={1: silence.activity(1)})])
    assert limit_s(job, verdict, evidence, 10) == limit
    nobody_waits = dataclasses.replace(verdict, waiting=())
    assert limit_s(job, nobody_waits, evidence, 10) == (10 if limit == 10 else math.inf)


@pytest.mark.parametrize(
    ("work", "busy"),
    [
        (lambda second: Work(0.01 * second, 0, wants_core=True), True),
        (lambda second: Work(0, 0, wants_core=second != 3), True),
        (lambda second: Work(0.01 * second, 0, wants_core=second % 4 == 1), False),
        (lambda second: Work(0, 0, 0.01 * second, 2 * second, poller_wants_core=True), True),
        (lambda second: Work(0, 0, 0.01 * second, 5000 * second, poller_wants_core=True), False),
    ],
    ids=["computes", "gets no turn", "wakes now and then", "computes between polls", "only polls"],
)
def test_a_rank_that_waits_for_a_core_is_not_idle(work, busy):
    silence = SilenceTimer()
    for second in range(8):
        silence.advance(job_of(late(0)), 1.0)
        silence.add_work_sample({0: work(second)}, 10)
    assert silence.activity(0).busy == busy


def test_the_late_ranks_phase_sets_the_timeout():
    assert timeout_in_force(job_of(waiting(0), late(1, phase_timeout_s=900)), 10) == 900
    assert timeout_in_force(job_of(waiting(0), late(1, phase_timeout_s=2)), 10) == 2
    assert timeout_in_force(job_of(waiting(0, phase_timeout_s=900), late(1)), 10) == 10
    assert timeout_in_force(job_of(waiting(0), late(1, phase_timeout_s=2)), 0) == 0


@pytest.mark.parametrize(
    ("cores", "polls_per_s", "works"),
    [(1.0, 500_000, False), (0.06, 1000, False), (1.0, 500, True), (0.1, 50, True)],
    ids=["spins", "naps", "computes", "computes on a crowded host"],
)
def test_work_between_polls_is_told_from_mere_polling(cores, polls_per_s, works):
    silence = SilenceTimer()
    for second in range(4):
        silence.advance(job_of(late(0)), 1.0)
        silence.add_work_sample({0: Work(0, 0, cores * second, polls_per_s * second)}, 10)
    assert (silence.activity(0).busy, silence.activity(0).only_polls) == (works, not works)


def test_an_old_mismatch_is_judged_at_a_call_that_enough_ranks_still_have():
    def rank(number, last, odd=False):
        calls = (
            Call("barrier", seq, kind=Kind.COLLECTIVE, history=seq + 1000 * odd)
            for seq in range(last - 63, last + 1)
        )
        return RankSnapshot(number, counts={"world": Counts(last, last)}, recent=tuple(calls))

    verdict = find_proved_fault(job_of(rank(0, 300), rank(1, 301), rank(2, 300, odd=True)))
    assert (outcome(verdict), verdict.settled) == (("mismatch", [2]), True)


def test_a_rank_whose_host_has_run_ahead_of_a_stuck_kernel_is_the_stall():
    on_gpu, barrier = Call("allreduce", 1, comm="world (NCCL)"), Call("barrier", 2)
    counts = {on_gpu.comm: Counts(1, 0), "world": Counts(1, 1)}
    first = waiting(0, on_gpu, counts=counts)
    ahead = waiting(1, barrier, counts=counts | {"world": Counts(2, 1)}, gpu_is_behind=True)
    verdict = explain_silence(job_of(first, ahead))
    assert (outcome(verdict), verdict.call, verdict.unbreakable) == (
        ("stalled", [1]),
        on_gpu,
        False,
    )
