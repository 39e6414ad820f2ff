"""What `ddp run` does after each kind of failure."""

import pytest

from ddp_watchdog.diagnosis.hangs import FINALIZE
from ddp_watchdog.model.evidence import Frame
from ddp_watchdog.model.route import Choice
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.report.record import CallRecord, RankRecord, Report, TransportRecord
from ddp_watchdog.supervise.restarts import RestartPolicy, may_recover


def report(cause, rank=None, **route):
    words = {"waiting": [], "collective": None, "summary": "", "advice": []}
    ranks, transport = [rank or RankRecord(0, "a")], TransportRecord(**route)
    return Report(cause=Cause(cause), culprits=[0], ranks=ranks, transport=transport, **words)


def test_each_network_is_tried_once():
    policy = RestartPolicy(lambda hosts: True)
    failure = report("transport", alternatives=[Choice("tcp", n) for n in "xy"])
    tried = [policy.after(failure, 1).restart and policy.choice.iface for _ in range(3)]
    assert tried == ["x", "y", False]


@pytest.mark.parametrize("enough", [True, False])
def test_a_host_blamed_twice_is_left_out_where_enough_remain(enough):
    policy = RestartPolicy(lambda hosts: enough)
    assert policy.after(report("stalled"), 1).restart
    assert policy.left_out == []
    assert policy.after(report("crashed"), 137).restart
    assert policy.left_out == ["a"] * enough
    assert policy.after(report("unreachable"), 1).restart == enough


@pytest.mark.parametrize("cause", ["mismatch", "deadlock", "exited", "diverged"])
def test_a_fault_of_the_program_is_not_retried(cause):
    assert not RestartPolicy(bool).after(report(cause), 1).restart
    assert not may_recover(report(cause))


@pytest.mark.parametrize("enough", [True, False])
def test_a_host_whose_helper_has_gone_is_left_out_whatever_the_verdict(enough):
    policy = RestartPolicy(lambda hosts: enough)
    assert policy.without(["b"], policy.after(report("undecided"), 1)).restart
    assert policy.left_out == ["b"] * enough


def test_only_a_lost_host_is_worth_fewer_ranks():
    policy = RestartPolicy(lambda hosts: 3 - len(hosts))
    assert all(policy.after(report("crashed"), 1).restart for _ in range(2))
    assert policy.left_out == []
    assert policy.after(report("unreachable"), 1).restart
    assert policy.left_out == ["a"]


def test_a_host_that_is_known_to_be_silent_is_not_tried_again():
    policy = RestartPolicy(lambda hosts: 0)
    assert not policy.without(["b"], policy.after(report("crashed"), 1), may_live=False).restart


def test_the_state_is_trusted_after_a_crash_but_not_after_a_refusal():
    assert may_recover(report("crashed"))
    assert may_recover(None)
    assert not may_recover(report("crashed", RankRecord(0, failure="refusal")))


@pytest.mark.parametrize(("steps", "last"), [((7, 7, 7), False), ((7, 7, 8), True)])
@pytest.mark.parametrize("journalled", [True, False])
def test_a_stall_at_the_same_step_and_line_is_not_retried_for_ever(steps, last, journalled):
    def restarts_after(step):
        rank = RankRecord(0, step=step if journalled else None, stack=(Frame("a.py", 3, "f"),))
        return policy.after(report("stalled", rank), 1, reached=step - 1).restart

    policy = RestartPolicy(lambda hosts: False)
    assert [restarts_after(step) for step in steps] == [True, True, last]


def test_an_exception_is_retried_until_it_comes_again_at_the_same_step():
    def raised(step):
        return report("crashed", RankRecord(0, step=step, failure="exception", traceback="E: x"))

    policy = RestartPolicy(lambda hosts: False)
    assert [policy.after(raised(step), 1).restart for step in (3, 4, 4)] == [True, True, False]


@pytest.mark.parametrize(("code", "restart"), [(-9, True), (137, True), (2, False)])
def test_without_a_report_only_a_kill_is_retried(code, restart):
    assert RestartPolicy(bool).after(None, code).restart == restart


@pytest.mark.parametrize("waiting", [[], [1]])
def test_a_job_whose_ranks_had_all_finished_is_not_run_again(waiting):
    failure = report("stalled")
    failure.collective, failure.waiting = CallRecord.of(FINALIZE), waiting
    assert RestartPolicy(lambda hosts: True).after(failure, 1).restart == bool(waiting)
