"""What a verdict may say of the network, of a group that never forms, and of deaths together."""

import signal
from dataclasses import replace

import pytest

from ddp_watchdog.diagnosis.causes import find_proved_fault
from ddp_watchdog.diagnosis.review import explain_hang, reviewed
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Call, Counts, Failure, Frame, Kind, Traffic
from ddp_watchdog.model.host_evidence import HostEvidence, JobEvidence
from ddp_watchdog.model.network import Connection, NetworkState, Port
from ddp_watchdog.model.route import Route
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.text import closing_lines
from simulation import job_of, late, outcome, waiting

LINE = Frame("/project/train.py", 12, "main")
WATCHED = Call("allreduce", 8, kind=Kind.COLLECTIVE, site=LINE)
LOST = {"failure": Failure("connection", "RuntimeError: Connection closed by peer", at=1.0)}
QUIET = NetworkState(("10.0.0.2",), ())
BLOCKED = replace(QUIET, connections=(Connection("10.0.0.1:1", "10.0.0.2:2", 60, 900, 5),))
SILENT_PORT = replace(QUIET, ports=(Port("mlx5_0:1", "ACTIVE", "InfiniBand"),))


def report_on(*ranks, size=None, hosts=1, network=QUIET, **facts):
    job, route = job_of(*ranks, size=size), Route("tcp", hosts=hosts, library="Gloo")
    evidence = JobEvidence([HostEvidence("n1", job, route=route, network=network, **facts)])
    verdict = find_proved_fault(evidence.job) or explain_hang(evidence.job, evidence)
    return build_report(reviewed(Conclusion(evidence.job, verdict, evidence=evidence)))


@pytest.mark.parametrize(
    ("call", "fields", "hosts", "network", "cause"),
    [
        (WATCHED, {}, 1, QUIET, "undecided"),
        (WATCHED, {}, 2, QUIET, "undecided"),
        (WATCHED, LOST, 1, QUIET, "undecided"),
        (WATCHED, {}, 1, SILENT_PORT, "undecided"),
        (WATCHED, {}, 2, BLOCKED, "transport"),
        (WATCHED, {}, 2, SILENT_PORT, "transport"),
        (WATCHED, LOST, 2, QUIET, "transport"),
        (WATCHED._replace(kind=Kind.CHECKED), {}, 2, QUIET, "transport"),
    ],
)
def test_the_network_is_blamed_only_on_its_own_evidence(call, fields, hosts, network, cause):
    ranks = waiting(0, call, **fields), waiting(1, call)
    report = report_on(*ranks, hosts=hosts, network=network)
    assert outcome(report) == (cause, [])
    assert ("allreduce at train.py:12" in report.summary) == (cause == "undecided")


SEND = Call("send", 1, kind=Kind.SEND, peer=1, tag=0, site=LINE)
RECEIVE = Call("recv", 1, kind=Kind.RECEIVE, peer=0, tag=0)


@pytest.mark.parametrize(("own", "awaited"), [(SEND, RECEIVE), (WATCHED, WATCHED)])
def test_a_rank_that_leaves_with_a_call_under_way_is_blamed_for_the_lost_peer(own, awaited):
    counts, traffic = {"world": Counts(8, 7)}, {1: Traffic(sent=1)}
    left = late(0, finalising=True, recent=(own,), counts=counts, traffic=traffic)
    report = report_on(left, waiting(1, awaited, counts=counts, **LOST), hosts=2)
    assert outcome(report) == ("exited", [0])
    assert f"before its {own.op} at train.py:12" in report.summary


def test_a_rank_that_caught_the_same_error_and_left_is_not():
    caught = late(0, finalising=True, counts={"world": Counts(8, 7, trusted_until=8)})
    assert outcome(report_on(caught, waiting(1, WATCHED, **LOST), hosts=2)) == ("transport", [])


def joining(number, rank, size, store="", seq=1, **fields):
    call = Call("init", seq, store, arguments=f"rank {rank} of {size}", site=LINE)
    return waiting(number, call, **fields)


@pytest.mark.parametrize(
    ("places", "verdict", "words"),
    [
        ([(0, 4), (1, 4)], ("mismatch", [0, 1]), "Ranks 2 and 3 never came"),
        ([(0, 3), (1, 3), (1, 3)], ("mismatch", [2]), "rank 1 was given more than once"),
        ([(0, 3), (1, 4), (2, 3)], ("mismatch", [1]), "rank 1 gave a world size of 4"),
        # Processes from elsewhere may yet come to a store of the program's own.
        ([(0, 4, "n2:1"), (1, 4, "n2:1")], ("undecided", []), "Ranks 2 and 3 never came"),
        (
            [(0, 2, "a"), (1, 2, "a"), (0, 2, "b"), (1, 2, "b")],
            ("undecided", []),
            "no rank was late",
        ),
        ([(1, 2), (0, 2)], ("undecided", []), "was late"),
    ],
)
def test_places_that_make_no_group_are_named(places, verdict, words):
    report = report_on(*(joining(number, *place) for number, place in enumerate(places)))
    assert outcome(report) == verdict
    assert words in closing_lines(report)
    assert "train.py:12" in report.summary


def test_ranks_that_no_launcher_counted_are_missed_by_number():
    report = report_on(joining(0, 0, 4), joining(1, 1, 4), size=4)
    assert (outcome(report), report.evidence[0]) == (("undecided", []), "Ranks 2 and 3 never came.")


@pytest.mark.parametrize(("seq", "cause"), [(1, "transport"), (2, "undecided")])
def test_a_second_default_group_that_fails_is_not_the_networks_fault(seq, cause):
    report = report_on(joining(0, 0, 2, seq=seq, **LOST), joining(1, 1, 2, seq=seq), hosts=2)
    assert report.cause == cause
    assert ("PrefixStore" in report.advice[0]) == (seq == 2)


@pytest.mark.parametrize(("seq", "cause"), [(1, "transport"), (2, "undecided")])
def test_nor_is_a_connection_that_breaks_in_that_groups_first_call(seq, cause):
    first = WATCHED._replace(seq=1)
    made = Call("init", seq, site=Frame("/project/train.py", 7, "main"))
    lost = replace(waiting(0, first, **LOST), recent=(made, first))
    report = report_on(lost, waiting(1, first), hosts=2)
    assert report.cause == cause
    assert ("init_process_group at train.py:7" in report.summary) == (seq == 2)


def dead(rank, status, in_mpi=False, **fields):
    inside = {"waits": (WATCHED,), "waiting_threads": (1,)} if in_mpi else {}
    died = {"alive": False, "died_at": 5.0, "seen_alive_at": 4.9, "exit_status": status}
    return late(rank, host="n1", **died | inside | fields)


KILLED, BAD_ROOT, CODE_1 = signal.SIGKILL, 8 << 8, 1 << 8
FIRST = {"first_to_exit": True}


@pytest.mark.parametrize(
    ("ranks", "verdict"),
    [
        ([dead(0, BAD_ROOT, True), dead(1, BAD_ROOT, True)], ("crashed", [0, 1])),
        ([dead(0, KILLED, True, **FIRST), dead(1, BAD_ROOT, True)], ("crashed", [1])),
        (
            [dead(0, CODE_1, **FIRST), dead(1, CODE_1), dead(2, KILLED)],
            ("crashed", [0, 1]),
        ),
        # These may be the exits of handlers that answered the launcher's signal.
        ([dead(0, KILLED, **FIRST), dead(1, CODE_1)], ("undecided", [])),
        ([dead(0, CODE_1, **FIRST), dead(1, CODE_1)], ("undecided", [])),
    ],
)
def test_of_ranks_that_die_together_only_those_that_ended_themselves_are_named(ranks, verdict):
    assert outcome(report_on(*ranks)) == verdict


@pytest.mark.parametrize("struck", [True, False])
def test_the_out_of_memory_killer_is_named_although_it_took_every_rank(struck):
    report = report_on(dead(0, None), dead(1, None), out_of_memory=struck)
    assert report.culprits == []
    assert ("out-of-memory killer struck on host n1" in report.summary) == struck
