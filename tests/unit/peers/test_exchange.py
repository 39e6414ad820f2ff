"""Monitors on three hosts, of one rank each, that must reach one verdict together."""

import math

import pytest

from ddp_watchdog.model.evidence import Call, Failure, Kind
from ddp_watchdog.peers.exchange import leave_mailbox
from ddp_watchdog.peers.job_folder import JobFolder
from ddp_watchdog.peers.status import FINAL
from simulation import Host, late, simulate, waiting


def hosts_with(third, **options):
    return [Host(lambda _: [waiting(0)]), Host(lambda _: [waiting(1)]), Host(third, **options)]


def test_one_host_reports_a_stall_elsewhere_and_all_end_their_ranks():
    hosts = hosts_with(lambda _: [late(2)])
    reporter = simulate(*hosts)
    assert (reporter.verdict, reporter.conclusion.verdict.waiting) == (("stalled", [2]), (0, 1))
    assert reporter.conclusion.line.line == 88
    assert sum(bool(host.conclusion) for host in hosts) == 1
    assert all(10 <= host.ended_at < 13 for host in hosts)


def test_progress_on_any_host_keeps_the_job_alive():
    hosts = hosts_with(lambda now: [late(2, progress=int(now / 8))])
    assert simulate(*hosts, until_s=60).conclusion is None
    assert not any(host.disturbed for host in hosts)


def test_a_busy_rank_elsewhere_is_warned_of_once_for_all_hosts():
    hosts = hosts_with(lambda _: [late(2)], busy=[2])
    assert simulate(*hosts, until_s=60).conclusion is None
    (warning,) = [line for host in hosts for line in host.said]
    assert "rank 2 is late at data.py:88 in load, on host n3" in warning


def test_a_phase_elsewhere_sets_the_timeout():
    reporter = simulate(*hosts_with(lambda _: [late(2, phase_timeout_s=25)]))
    assert reporter.ended_at == pytest.approx(25, abs=2)  # a look, and three to ask the others


@pytest.mark.parametrize(
    ("rank", "cause"),
    [
        (late(2, failure=Failure("exception", "ValueError")), "crashed"),
        (late(2, alive=False), "crashed"),
        (late(2, finalising=True), "exited"),
    ],
)
def test_a_fault_that_is_proved_elsewhere_needs_no_timeout(rank, cause):
    reporter = simulate(*hosts_with(lambda _: [rank]), timeout_s=600)
    assert (reporter.verdict, reporter.conclusion.verdict.waiting) == ((cause, [2]), (0, 1))
    assert reporter.ended_at < 8


def test_a_mismatch_that_no_host_sees_alone_is_found():
    def making(rank, op):
        return Host(lambda _: [waiting(rank, Call(op, 8, kind=Kind.COLLECTIVE))])

    hosts = map(making, range(3), ["allreduce", "bcast", "allreduce"])
    assert simulate(*hosts, timeout_s=600).verdict == ("mismatch", [1])


def test_a_host_that_stops_answering_is_unreachable():
    reporter = simulate(*hosts_with(lambda _: [waiting(2)], frozen=(1, 99)))
    assert reporter.verdict == ("unreachable", [2])


def test_a_host_that_pauses_briefly_is_not():
    hosts = hosts_with(lambda now: [late(2, progress=int(now))], frozen=(1, 7))
    assert simulate(*hosts).conclusion is None


def test_a_mailbox_that_lags_only_delays_the_verdict():
    reporter = simulate(*hosts_with(lambda _: [late(2)]), lag_s=20, until_s=400)
    assert reporter.verdict == ("stalled", [2])


def test_an_old_answer_is_never_taken_for_a_new_one():
    hosts = hosts_with(lambda now: [late(2, progress=int(now / 8))])
    assert simulate(*hosts, lag_s=20, until_s=150).conclusion is None


def test_hosts_without_a_common_mailbox_blame_nobody():
    hosts = hosts_with(lambda _: [late(2)])
    assert simulate(*hosts, timeout_s=3, shared=False, until_s=90).verdict == ("undecided", [])
    assert all(host.verdict in (None, ("undecided", [])) for host in hosts)
    assert 30 <= hosts[0].ended_at < math.inf


def test_the_mailbox_stays_for_a_host_that_has_finished_and_waits_for_the_report(tmp_path):
    mailbox = JobFolder(tmp_path / "live/job")
    for name in ("n1", "n2"):
        mailbox.claim(FINAL, name)
    leave_mailbox(mailbox, "n1", hosts=2)
    assert mailbox.names(FINAL) == ["n1", "n2"]
    leave_mailbox(mailbox, "n2", hosts=2)
    leave_mailbox(mailbox, "n2", hosts=2)  # its last rank, and then its monitor
    assert list(tmp_path.iterdir()) == []
