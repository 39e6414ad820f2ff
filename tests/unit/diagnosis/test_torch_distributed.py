"""The rules for ranks on Gloo and NCCL, which give up on a call by themselves."""

import math
from dataclasses import replace

import pytest

from ddp_watchdog.diagnosis.causes import find_proved_fault
from ddp_watchdog.diagnosis.flow import measure_flow
from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.diagnosis.interrupted_waits import still_waiting
from ddp_watchdog.diagnosis.limits import limit_s
from ddp_watchdog.diagnosis.silence import timeout_in_force
from ddp_watchdog.journal.exit_record import how_torch_gave_up
from ddp_watchdog.model.evidence import Call, Counts, Failure, Kind, RankSnapshot
from ddp_watchdog.model.host_evidence import HostEvidence, JobEvidence
from ddp_watchdog.model.network import Connection, NetworkState
from ddp_watchdog.model.route import Route
from simulation import job_of, late, outcome, waiting

CALL = Call("allreduce", 8, kind=Kind.COLLECTIVE, started=100.0)
GLOO, NCCL = Route("tcp", library="Gloo"), Route(library="NCCL")


def gave_up(rank, kind, entered_at=100.0, at=160.0):
    """As it is while it waits for the report, in its exit handler."""
    call, failure = CALL._replace(started=entered_at), Failure(kind, "", at=at)
    return still_waiting(waiting(rank, call, waits=(), failure=failure, finalising=True), GLOO, 0)


def verdict_of(*ranks):
    return outcome(find_proved_fault(job_of(*ranks)))


def test_ranks_whose_own_timeout_ran_out_are_not_blamed():
    victims = gave_up(0, "timeout"), gave_up(1, "connection")
    assert verdict_of(*victims, late(2)) == ("stalled", [2])
    assert verdict_of(*victims, gave_up(2, "timeout")) == ("transport", [])
    assert verdict_of(*victims, gave_up(2, "connection", 161.0, 161.01)) == ("stalled", [2])
    assert verdict_of(*victims, late(2, finalising=True, alive=False)) == ("exited", [2])


def test_a_crash_is_blamed_even_if_those_that_lost_their_connection_raised_first():
    crashed = late(2, failure=Failure("exception", "ValueError", at=163.0))
    assert verdict_of(gave_up(0, "connection"), gave_up(1, "connection"), crashed) == (
        "crashed",
        [2],
    )


@pytest.mark.parametrize(("silent_s", "verdict"), [(60, ("stalled", [1])), (0, ("crashed", [0]))])
def test_an_abort_on_nccl_is_its_timeout_only_after_a_silence(silent_s, verdict):
    dead = {"alive": False, "died_at": 160.0, "failure": Failure("signal", "Aborted")}
    aborted = still_waiting(waiting(0, CALL, waits=(), polled=(CALL,), **dead), NCCL, silent_s)
    ended = late(1, alive=False, died_at=160.1, cancelled_by="SIGTERM")
    assert verdict_of(aborted, ended) == verdict


@pytest.mark.parametrize(
    ("failure", "verdict"),
    [
        (Failure("signal", "Aborted"), ("stalled", [1])),
        (Failure("exception", "AssertionError: the loss is NaN", at=160.0), ("stalled", [1])),
        (Failure("signal", "Segmentation fault"), ("crashed", [0])),
    ],
)
def test_an_end_that_follows_nccls_timeout_needs_no_silence_to_be_a_victims(failure, verdict):
    dead = {"alive": False, "died_at": 160.0, "failure": failure, "library_failure": "timeout"}
    victim = still_waiting(waiting(0, CALL, waits=(), recent=(CALL,), **dead), NCCL, 0)
    assert verdict_of(victim, late(1)) == verdict


def test_a_victim_that_the_abort_let_run_to_its_end_has_not_exited_early():
    victim = {"waits": (), "recent": (CALL,), "alive": False, "library_failure": "timeout"}
    aborted = waiting(0, CALL, failure=Failure("signal", "Aborted"), **victim)
    finished = waiting(2, CALL, finalising=True, **victim)
    stuck = waiting(1, CALL, gpu_is_behind=True, library_failure="timeout")
    assert verdict_of(still_waiting(aborted, NCCL, 0), stuck, finished) == ("stalled", [1])


def test_a_rank_that_nccl_has_yet_to_abort_still_waits_for_its_message():
    receive = Call("recv", 1, kind=Kind.RECEIVE, peer=2, started=100.0)
    dead = {"alive": False, "failure": Failure("signal", "Aborted"), "library_failure": "timeout"}
    first = still_waiting(late(0, polled=(receive._replace(peer=1),), **dead), NCCL, silent_s=0)
    assert verdict_of(first, late(1, polled=(receive,)), late(2)) == ("stalled", [2])


def test_a_victim_is_not_put_back_in_a_call_that_has_ended_since_its_last_test():
    first, fatal = CALL._replace(seq=1), CALL._replace(seq=10)
    fields = {"polled": (first,), "recent": (first, fatal), "counts": {CALL.comm: Counts(10, 9)}}
    rank = still_waiting(late(0, failure=Failure("connection", "", at=1.0), **fields), GLOO, 0)
    assert rank.waits == (fatal,)


def test_a_timeout_outside_any_call_is_the_ranks_own_error():
    rank = still_waiting(late(0, failure=Failure("timeout", "", at=1.0)), GLOO, 0)
    assert verdict_of(rank, late(1)) == ("crashed", [0])


def test_a_rank_between_two_default_groups_is_late_and_has_not_exited():
    joining = waiting(0, Call("init", 2, comm="process groups"))
    left = late(1, counts={"process groups": Counts(1, 1)}, finalising=True)
    assert verdict_of(joining, left) is None
    assert outcome(explain_silence(job_of(joining, left))) == ("stalled", [1])
    assert verdict_of(joining, replace(left, alive=False)) == ("exited", [1])


def test_the_timeout_is_ten_times_as_long_until_a_rank_asks_for_the_others():
    assert timeout_in_force(job_of(RankSnapshot(0), RankSnapshot(1)), 300) == 3000
    assert timeout_in_force(job_of(RankSnapshot(0), waiting(1, Call("init", 1))), 300) == 300


def test_talk_with_the_store_is_no_flow_of_data():
    ends = "10.0.0.1:29500", "10.0.0.2:41000"
    network = NetworkState(connections=(Connection(*ends, 0.1), Connection(*ends[::-1], 0.1)))
    host = HostEvidence("n1", job_of(late(0)), network=network, route=NCCL)
    assert measure_flow(JobEvidence([host])).tcp_idle_s == 0.1
    host = replace(host, route=replace(NCCL, store="n1:29500"))
    assert measure_flow(JobEvidence([host])).tcp_idle_s == math.inf


class DistNetworkError(RuntimeError):
    __module__ = "torch.distributed"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (
            RuntimeError("[gloo/transport/tcp/pair.cc:5] Connection closed by peer [::1]:7"),
            "connection",
        ),
        (
            RuntimeError("[gloo/transport/tcp/unbound_buffer.cc:7] Timed out waiting 30ms"),
            "timeout",
        ),
        (RuntimeError("[Rank 0]: Ranks 1 failed to pass monitoredBarrier in 30 ms"), "timeout"),
        (
            DistNetworkError("Failed to recv, got 0 bytes. Connection was likely closed."),
            "connection",
        ),
        (DistNetworkError("The server socket has failed to listen: EADDRINUSE"), ""),
        (RuntimeError("DataLoader timed out after 5 seconds"), ""),
        (ConnectionResetError("Connection reset by peer"), ""),
    ],
)
def test_only_errors_for_an_absent_peer_make_a_rank_a_victim(error, kind):
    wrapped = ValueError("training failed")
    wrapped.__cause__ = error
    assert how_torch_gave_up(error) == how_torch_gave_up(wrapped) == kind


def test_a_rank_that_lost_its_connection_and_was_then_ended_is_not_blamed():
    victim = replace(gave_up(0, "connection"), alive=False, cancelled_by="SIGTERM", died_at=160.1)
    assert verdict_of(victim, late(1, alive=False, died_at=160.05)) == ("crashed", [1])


@pytest.mark.parametrize(("polled", "limit"), [((), 100), ((CALL,), 10)])
def test_a_call_in_which_nccl_may_still_be_connecting_gets_ten_times_the_timeout(polled, limit):
    job = job_of(*(waiting(rank, CALL, polled=polled) for rank in range(2)))
    silent = NetworkState(connections=())
    evidence = JobEvidence([HostEvidence("", job, silent_s=5, route=NCCL, network=silent)])
    assert limit_s(job, explain_silence(job), evidence, 10) == limit
