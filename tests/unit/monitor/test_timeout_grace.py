"""A program's own timeout raises in the ranks that wait, and an uncaught one ends the job."""

import math
from dataclasses import replace

import pytest

from ddp_watchdog.model.evidence import Counts, Failure
from simulation import Host, late, simulate, waiting
from tolerances import ONE_LOOK_S


def timed(seconds):
    return waiting(0, counts={"world": Counts(8, 7, timeout_s=seconds)})


def job(timeout_s, afterwards, other=None):
    """Rank 0 waits until it may raise and its timeout has passed. Rank 1 never comes."""

    def script(now):
        raised = now > max(host.timed_out_at, timeout_s)
        return afterwards(now) if raised else [timed(timeout_s), other or late(1)]

    return (host := Host(script))


def goes_on(now):
    return [late(0, progress=int(now * 10)), late(1, progress=int(now * 10))]


def test_a_caught_timeout_ends_nothing():
    host = simulate(job(4, goes_on), timeout_s=300)
    assert (host.conclusion, host.timed_out_at) == (None, pytest.approx(4, abs=ONE_LOOK_S))


def test_an_uncaught_one_is_reported_as_the_hang_was_seen():
    failed = replace(timed(4), failure=Failure("timeout", "Timed out", at=5))
    moved_on = late(1, failure=Failure("exception", "Rank 0 gave up waiting", at=5))
    host = simulate(job(4, lambda _: [failed, moved_on]), timeout_s=300)
    assert host.verdict == ("stalled", [1])
    assert host.conclusion.waited_s == pytest.approx(4, abs=ONE_LOOK_S)


def test_a_later_crash_is_not_taken_for_the_timeout():
    crashed = late(0, failure=Failure("exception", "ValueError", at=5))
    assert simulate(job(4, lambda _: [crashed, late(1)]), timeout_s=300).verdict == ("crashed", [0])


def test_a_rank_that_cannot_raise_is_ended_soon_after():
    host = simulate(Host(lambda _: [timed(4), late(1)]), timeout_s=300)
    # The timeout and the wait after it may each end a look late.
    assert (host.verdict, host.ended_at) == (("stalled", [1]), pytest.approx(9, abs=1.1))


def test_a_busy_rank_still_gets_ten_times_as_long():
    host = simulate(Host(lambda _: [timed(3), late(1)], busy=[1]), timeout_s=300)
    assert host.timed_out_at == pytest.approx(30, abs=ONE_LOOK_S)


def test_a_proved_hang_waits_only_for_a_short_timeout():
    finished = late(1, finalising=True)
    assert simulate(job(8, goes_on, finished), timeout_s=300).conclusion is None
    host = simulate(job(60, goes_on, finished), timeout_s=300)
    assert (host.verdict, host.timed_out_at) == (("exited", [1]), math.inf)
    assert host.ended_at < 3


@pytest.mark.parametrize("order", [1, -1])
def test_ranks_raise_whichever_host_has_decided(order):
    waiter, culprit = [0, 1][::order]

    def script(now):
        raised = now > waits.timed_out_at
        return [late(waiter, progress=int(now * 10)) if raised else replace(timed(4), rank=waiter)]

    waits = Host(script)
    host = simulate(*[waits, Host(lambda _: [late(culprit)])][::order], timeout_s=300)
    # Between hosts it takes up to three looks: to ask, to answer and to pass the decision on.
    assert (host.conclusion, waits.timed_out_at) == (None, pytest.approx(5, abs=1.5))
