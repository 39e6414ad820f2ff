"""When the monitor of a single host warns, when it ends the job, and when it must not."""

from dataclasses import replace

import pytest

from ddp_watchdog.model.evidence import Call, Counts, Failure, Frame, Kind
from simulation import Host, late, simulate, waiting
from tolerances import ONE_LOOK_S


def one_is_late(**fields):
    return lambda _: [waiting(0), late(1, **fields)]


def test_an_idle_rank_is_blamed_at_the_timeout():
    host = simulate(Host(one_is_late()))
    assert (host.verdict, host.ended_at) == (("stalled", [1]), pytest.approx(10, abs=ONE_LOOK_S))


def test_an_optimizer_that_steps_alone_for_ever_is_no_progress():
    host = simulate(Host(lambda now: [waiting(0), late(1, step=now, step_is_counted=True)]))
    assert host.verdict == ("stalled", [1])


def test_a_busy_rank_gets_ten_times_as_long_and_one_warning():
    host = simulate(Host(one_is_late(), busy=[1]), until_s=200)
    assert (host.verdict, host.ended_at) == (("stalled", [1]), pytest.approx(100, abs=ONE_LOOK_S))
    (warning,) = host.said
    assert "rank 1 is late at data.py:88 in load" in warning
    assert "The limit is 100 s." in warning


@pytest.mark.parametrize(
    ("host", "timeout_s"),
    [
        (Host(lambda now: [waiting(0), late(1, progress=now // 9)]), 10),
        (Host(lambda now: [waiting(0), late(1, step=now // 9)]), 10),
        (Host(one_is_late()), 0),
        (Host(one_is_late(phase="download", phase_timeout_s=500)), 10),
        (Host(one_is_late(phase="download", phase_timeout_s=0)), 10),
        (Host(one_is_late(debugged=True)), 10),
        (Host(one_is_late(), stack=(Frame("/lib/pdb.py", 1, "interaction"),)), 10),
        (Host(lambda _: [late(0), late(1)], busy=[0]), 10),
        (Host(lambda _: [late(0, finalising=True), late(1)], busy=[1]), 10),
        (Host(lambda _: [waiting(0, stopped=True), late(1, stopped=True)]), 10),
        (Host(lambda now: [waiting(0), late(1, progress=now > 125 and now)], frozen=(3, 123)), 10),
    ],
    ids=[
        "slow progress",
        "slow steps",
        "no timeout",
        "a long phase",
        "a phase without limit",
        "held by a debugger",
        "at a prompt",
        "work that delays nobody",
        "work that delays only finalize",
        "the ranks are suspended",
        "the monitor was suspended too",
    ],
)
def test_a_healthy_job_is_neither_ended_nor_disturbed(host, timeout_s):
    simulate(host, timeout_s=timeout_s, until_s=130)
    assert (host.conclusion, host.disturbed) == (None, False)


def test_without_a_timeout_it_still_warns_once():
    (warning,) = simulate(Host(one_is_late()), timeout_s=0, until_s=100).said
    assert warning.startswith("ddp: warning: rank 1 is late")


def test_a_phase_can_shorten_the_timeout():
    assert simulate(Host(one_is_late(phase_timeout_s=3)), timeout_s=300).ended_at < 4


def test_ranks_that_are_all_idle_outside_mpi_are_all_blamed():
    assert simulate(Host(lambda _: [late(0), late(1)])).verdict == ("stalled", [0, 1])


def test_a_hang_with_nobody_to_blame_gets_ten_times_the_timeout():
    host = simulate(Host(lambda _: [waiting(0), waiting(1)]), timeout_s=3)
    assert (host.verdict, host.ended_at) == (("undecided", []), pytest.approx(30, abs=ONE_LOOK_S))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"alive": False}, "crashed"),
        ({"failure": Failure("exception", "ValueError")}, "crashed"),
        ({"finalising": True}, "exited"),
    ],
)
def test_a_proved_fault_does_not_wait_for_the_timeout(fields, cause):
    host = simulate(Host(one_is_late(**fields)), timeout_s=600)
    assert host.verdict == (cause, [1])
    assert host.ended_at < 2.5


def test_a_last_message_in_flight_is_not_an_early_exit():
    def script(now):
        call = Call("recv", 1 + int(now), kind=Kind.RECEIVE, peer=1)
        return [waiting(0, call, progress=int(now)), late(1, finalising=True)]

    assert simulate(Host(script)).conclusion is None


def collective(rank, op):
    return waiting(rank, Call(op, 8, kind=Kind.COLLECTIVE))


def test_a_tie_waits_for_the_rank_that_can_break_it():
    def script(now):
        third = collective(2, "allreduce") if now > 5 else late(2)
        return [collective(0, "bcast"), collective(1, "allreduce"), third]

    assert simulate(Host(script), timeout_s=600).verdict == ("mismatch", [0])


def test_a_mismatch_that_scrolls_out_of_the_journals_is_remembered():
    def script(now):
        if now < 0.1:
            return [*map(collective, range(2), ["allreduce"] * 2), collective(2, "bcast")]
        return [late(rank, counts={"world": Counts(99, 99)}, progress=now) for rank in range(3)]

    assert simulate(Host(script), timeout_s=600).verdict == ("mismatch", [2])


def test_ranks_that_save_after_a_signal_are_left_to_finish():
    def script(now):
        told = {"alive": False, "cancelled_by": "SIGTERM"}
        return [late(0, **told), late(1, **told) if now > 20 else late(1)]

    host = simulate(Host(script))
    assert (host.verdict, host.ended_at) == (("cancelled", []), pytest.approx(20, abs=ONE_LOOK_S))


def in_barrier(rank, comm, **fields):
    counts = {name: Counts(7 + (name == comm), 7) for name in ("world", "other")}
    return waiting(rank, Call("barrier", 8, comm=comm), counts=counts, **fields)


@pytest.mark.parametrize(("may_move_on", "ends_at"), [(False, 2), (True, 10)])
def test_a_lone_call_is_the_lone_ranks_mismatch(may_move_on, ends_at):
    ranks = [in_barrier(r, "world" if r else "other", may_move_on=may_move_on) for r in range(3)]
    host = simulate(Host(lambda _: ranks))
    assert host.verdict == ("mismatch", [0])
    assert host.ended_at == pytest.approx(ends_at, abs=ONE_LOOK_S)


def test_a_cycle_with_no_majority_is_a_deadlock():
    ranks = [in_barrier(0, "other"), in_barrier(1, "world")]
    assert simulate(Host(lambda _: ranks)).verdict == ("deadlock", [0, 1])


def test_an_exit_with_an_error_ends_ranks_that_are_still_at_work():
    gone = late(1, finalising=True, noted=Failure("exit", "code 3"))
    host = simulate(Host(lambda now: [late(0, progress=now), gone], busy=[0]), timeout_s=600)
    assert host.verdict == ("exited", [1])


@pytest.mark.parametrize("handlers", [[1], [0, 1, 2]])
def test_an_error_being_handled_is_the_cause_unless_all_ranks_handle_it(handlers):
    notes = dict.fromkeys(handlers, Failure("handling", "ValueError: bad sample"))
    ranks = [in_barrier(r, "world" if r else "other", noted=notes.get(r)) for r in range(3)]
    expected = ("crashed", [1]) if handlers == [1] else ("mismatch", [0])
    assert simulate(Host(lambda _: ranks)).verdict == expected


@pytest.mark.parametrize(
    ("looked_at", "expected"), [(4.9, ("mismatch", [0])), (5.1, ("crashed", [1]))]
)
def test_an_error_is_the_cause_only_if_it_was_seen_during_the_call(looked_at, expected):
    ranks = [in_barrier(r, "world" if r else "other") for r in range(3)]
    ranks[1] = replace(
        ranks[1],
        waits=(Call("barrier", 8, started=5.0),),
        noted=Failure("handling", "KeyError: 'size'", at=4.0),
        looked_at=looked_at,
    )
    assert simulate(Host(lambda _: ranks)).verdict == expected


@pytest.mark.parametrize(("kind", "cause"), [("handling", "exited"), ("leaving", "crashed")])
def test_an_error_is_why_a_rank_left_only_if_it_left_while_handling_it(kind, cause):
    note = Failure(kind, "KeyError: 'size'", at=4.0)
    counts = {"world": Counts(7, 7)}
    ranks = [in_barrier(0, "world"), late(1, finalising=True, noted=note, counts=counts)]
    assert simulate(Host(lambda _: ranks)).verdict == (cause, [1])
