"""Jobs in which no rank waits for another: before they meet, between calls, and at their end."""

import pytest

from ddp_watchdog.journal.folder import Identity
from ddp_watchdog.model.evidence import Failure, Frame, RankSnapshot, Teardown
from ddp_watchdog.model.route import Route
from ddp_watchdog.monitor.after_finish import watch_until_exit
from ddp_watchdog.report.build import build_report
from ddp_watchdog.sources.collector import HostCollector
from simulation import Clock, Host, MemoryMailbox, late, outcome, simulate, waiting
from tolerances import ONE_LOOK_S


def about(seconds):
    return pytest.approx(seconds, abs=2 * ONE_LOOK_S)


def all_idle(_):
    return [late(0), late(1)]


def finished(rank, teardown=Teardown.EXIT, **fields):
    return late(rank, finalising=True, teardown=teardown, **fields)


def test_ranks_that_print_and_delay_nobody_get_one_warning_and_run_on():
    host = simulate(Host(all_idle, prints=int), until_s=300)
    (warning,) = host.said
    assert (host.conclusion, host.disturbed) == (None, False)
    assert "data.py:88" in warning
    assert "still writes output" in warning


def test_they_are_ended_one_timeout_after_their_last_line():
    host = simulate(Host(all_idle, prints=lambda now: min(int(now), 25)))
    assert (host.verdict, host.ended_at) == (("stalled", [0, 1]), about(35))


def test_output_does_not_excuse_a_rank_that_others_wait_for():
    host = simulate(Host(lambda _: [waiting(0), late(1)], prints=int))
    assert (host.verdict, host.ended_at) == (("stalled", [1]), about(10))


def not_yet_met(_):
    return [RankSnapshot(0), RankSnapshot(1)]


def test_ranks_that_hang_before_they_meet_are_warned_of_and_get_ten_times_the_timeout():
    host = simulate(Host(not_yet_met), until_s=200)
    assert (host.verdict, host.ended_at) == (("stalled", [0, 1]), about(100))
    assert "data.py:88" in host.said[0]
    assert "DDP_START_TIMEOUT" in build_report(host.conclusion).advice[1]


def test_a_slow_start_gets_no_warning_before_half_the_timeout():
    assert simulate(Host(not_yet_met), timeout_s=300, until_s=140).said == []


@pytest.mark.parametrize(
    ("teardown", "ends_at", "words"),
    [
        (Teardown.LIBRARY, 10, "stalled in MPI_Finalize at data.py:88"),
        (Teardown.EXIT, 10, "could not exit"),
        (Teardown.NONE, 100, "stalled at data.py:88"),
    ],
)
def test_a_finished_rank_that_stays_idle_is_ended(teardown, ends_at, words):
    ranks = [finished(0, alive=False), finished(1, teardown)]
    host = simulate(Host(lambda _: ranks), until_s=200)
    assert (host.verdict, host.ended_at) == (("stalled", [1]), about(ends_at))
    assert words in build_report(host.conclusion).summary


@pytest.mark.parametrize("at_work", [{"busy": [1]}, {"prints": int}])
@pytest.mark.parametrize("script", [not_yet_met, lambda _: [finished(0), finished(1)]])
def test_work_before_the_first_call_or_after_the_last_is_never_ended(script, at_work):
    assert simulate(Host(script, **at_work), until_s=400).conclusion is None


def test_the_thread_that_keeps_a_rank_alive_is_named_with_its_line():
    note = Failure("lingering", "uploader", (Frame("/project/log.py", 7, "upload"),))
    ranks = [finished(0), late(1, teardown=Teardown.EXIT, noted=note)]
    report = build_report(simulate(Host(lambda _: ranks)).conclusion)
    assert report.culprits == [1]
    assert 'its thread "uploader", at log.py:7' in report.summary


@pytest.mark.parametrize(("inside", "culprits", "ends_at"), [([0], [1], 10), ([0, 1], [0, 1], 100)])
def test_spinning_in_mpi_finalize_is_no_work(inside, culprits, ends_at):
    host = Host(lambda _: [finished(0), finished(1)], busy=inside, inside_mpi=inside)
    simulate(host, until_s=200)
    assert (host.verdict, host.ended_at) == (("stalled", culprits), about(ends_at))


def test_a_rank_that_cannot_exit_is_named_after_the_other_hosts_have_left():
    leaves = Host(lambda now: [finished(0, alive=now < 3)])
    assert simulate(leaves, Host(lambda _: [finished(1)])).verdict == ("stalled", [1])


def test_it_is_spared_while_a_rank_of_another_host_works():
    works = Host(lambda _: [finished(0, Teardown.NONE)], busy=[0])
    assert simulate(works, Host(lambda _: [finished(1)]), until_s=300).conclusion is None


@pytest.mark.parametrize(
    ("teardown", "others_leave_at", "ends_at"),
    [(Teardown.EXIT, 0, 10), (Teardown.EXIT, 50, 60), (Teardown.NONE, 0, None)],
)
def test_after_its_last_evidence_a_host_waits_for_the_others(teardown, others_leave_at, ends_at):
    clock = Clock(1)
    peers = MemoryMailbox({}, clock)
    peers.names = lambda _: ["hosts"] * (clock.now < others_leave_at)
    host = Host(lambda _: [finished(0, teardown)])
    settings = Identity(0, 1, "n1", 0, 0, "/absent", 10, route=Route(hosts=2))
    host.start("n1", settings, clock, until_s=300)
    conclusion = watch_until_exit(HostCollector(host, clock), peers)
    ended = conclusion and (outcome(conclusion.verdict), clock.now)
    assert ended == (ends_at and (("stalled", [0]), about(ends_at)))


def test_a_rank_that_is_killed_is_not_shown_at_the_stack_of_an_earlier_warning():
    def script(now):
        if now < 20:
            return [waiting(0), late(1)]
        return [late(0, progress=now), late(1, progress=min(now, 30), alive=now < 30)]

    host = simulate(Host(script), timeout_s=300)
    assert "data.py:88" in host.said[0]
    report = build_report(host.conclusion)
    assert (report.culprits, [rank.stack for rank in report.ranks]) == ([1], [(), ()])


def test_a_rank_that_waited_long_in_its_own_code_gets_the_whole_timeout_to_exit():
    def script(now):
        return [finished(0, Teardown.EXIT if now > 50 else Teardown.NONE, alive=now < 58)]

    assert simulate(Host(script), timeout_s=6, until_s=100).conclusion is None
