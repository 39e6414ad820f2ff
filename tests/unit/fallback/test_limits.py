"""When a job is ended whose ranks are seen only from outside. The timeout is 100 s."""

import math

import pytest

from ddp_watchdog.diagnosis.from_stacks import judge_for_ending
from ddp_watchdog.model.network import NetworkState
from stack_views import ACTIVE, host, link

NEVER = math.inf


def outcome(*views, timeout_s=100):
    conclusion, limit_s = judge_for_ending(views, timeout_s)
    return conclusion.verdict.cause.value, list(conclusion.verdict.culprits), limit_s


@pytest.mark.parametrize(
    ("doings", "expected"),
    [
        ("allreduce idle allreduce", ("stalled", [1], 100)),
        ("allreduce busy allreduce", ("stalled", [1], 1000)),
        ("allreduce stopped", ("stopped", [1], 100)),
        ("allreduce barrier allreduce", ("mismatch", [1], 100)),
        ("allreduce allreduce", ("undecided", [], 1000)),
        ("idle idle", ("stalled", [0, 1], 1000)),
        ("idle prints", ("stalled", [0, 1], NEVER)),
        ("idle busy", ("stalled", [0, 1], NEVER)),
        ("busy finalising", ("stalled", [0], NEVER)),
        ("recv busy busy", ("undecided", [], NEVER)),
        ("comm_accept bcast", ("undecided", [], NEVER)),
    ],
)
def test_the_limit_follows_the_rules_for_journals(doings, expected):
    assert outcome(host(doings)) == expected


def test_a_timeout_of_zero_ends_nothing():
    assert outcome(host("allreduce idle"), timeout_s=0) == ("stalled", [1], NEVER)


def test_idle_ranks_may_be_waiting_for_some_that_are_not_seen():
    assert outcome(host("idle idle", size=4)) == ("undecided", [], NEVER)
    assert judge_for_ending([host("idle idle", size=4)], 100, was_whole=True)[1] == 1000


@pytest.mark.parametrize(("spins", "limit_s"), [(True, NEVER), (False, 1000)])
def test_without_stacks_nobody_is_blamed_and_only_idle_ranks_are_ended(spins, limit_s):
    view = host("idle idle", unread={0: "denied", 1: "denied"}, spins_in_calls=spins)
    assert outcome(view) == ("undecided", [], limit_s)


@pytest.mark.parametrize(("doings", "limit_s"), [("allreduce", NEVER), ("idle", 1000)])
def test_data_at_an_rdma_port_may_be_the_jobs_own(doings, limit_s):
    moving = NetworkState(connections=(), ports=(ACTIVE,), ports_idle_s=0.0)
    views = host("allreduce", 2, network=moving), host(doings, 2, 1, network=moving)
    assert outcome(*views)[2] == limit_s


@pytest.mark.parametrize(("idle_s", "counted_s", "silent_s"), [(50, 500, 50), (500, 7, 7)])
def test_the_silence_counts_from_the_last_data_and_leaves_out_a_suspension(
    idle_s, counted_s, silent_s
):
    first = host(
        "allreduce", 2, network=link(1, 2, idle_s=idle_s), silent_s=500, counted_s=counted_s
    )
    second = host("idle", 2, 1, network=link(2, 1, idle_s=idle_s), silent_s=500)
    conclusion, _ = judge_for_ending([first, second], 100)
    assert (conclusion.waited_s, conclusion.verdict.culprits) == (silent_s, (1,))


def test_a_job_that_moves_is_not_judged():
    talking = host("allreduce", 2, network=link(1, 2, idle_s=0.1), silent_s=500)
    assert not judge_for_ending([talking, host("idle", 2, 1, network=link(2, 1))], 100)
    assert not judge_for_ending([host("allreduce idle", silent_s=500, change="rank 1 moves")], 100)
