"""Types, raw bytes, file calls and exits without MPI_Finalize."""

import functools

import pytest

from ddp_watchdog.diagnosis.causes import find_proved_fault
from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.model.evidence import Call, Failure, Kind
from ddp_watchdog.recorders.mpi.digests import call_digest, extend_history
from simulation import job_of, late, outcome, waiting

LEFT = {"finalising": True, "noted": Failure("unfinalised", "code 0 and no MPI_Finalize")}


def job_in(*calls):
    return job_of(*(waiting(rank, call) for rank, call in enumerate(calls)))


def collective(op, arguments="", size=16, history=0):
    return Call(op, 1, bytes=size, kind=Kind.COLLECTIVE, arguments=arguments, history=history)


FLOATS, INTS = collective("bcast", "4 float32 root 0"), collective("bcast", "4 int32 root 0")
RAW = collective("bcast", "16 bytes root 0")


@pytest.mark.parametrize(
    ("calls", "culprits"),
    [
        ((FLOATS, RAW, RAW), None),
        ((FLOATS, FLOATS, INTS), [2]),
        ((RAW, RAW, RAW, FLOATS, FLOATS, INTS), [5]),
        ((RAW, FLOATS, INTS), [1, 2]),
        ((RAW, FLOATS, collective("bcast", "8 float32 root 0", 32)), [2]),
        ((FLOATS, FLOATS, collective("bcast", "16 bytes root 1")), [2]),
        ([collective("reduce", f"bor of {text}") for text in ("16 bytes", "4 int32")], None),
        ([collective("reduce", f"sum of {text}") for text in ("16 bytes", "4 int32")], [0, 1]),
        ((collective("file_write_all"), collective("file_write_at_all")), None),
        ((collective("file_write_all"), collective("file_read_at_all")), [0, 1]),
    ],
)
def test_raw_bytes_match_any_type_but_nothing_else(calls, culprits):
    assert outcome(find_proved_fault(job_in(*calls))) == (culprits and ("mismatch", culprits))


@pytest.mark.parametrize(
    ("earlier", "culprits"),
    [
        (["16 float32", "16 bytes", "16 float32"], None),
        (["16 float32", "16 bytes", "16 float32", "16 int32"], [3]),
        (["16 float32", "32 bytes", "16 float32"], [1]),
    ],
)
def test_the_same_holds_for_a_call_that_only_the_history_remembers(earlier, culprits):
    def after(size, name):
        calls = [call_digest(f"bcast {size}", name, raw=name == "bytes")]
        calls += [call_digest("barrier", "bytes", raw=False)] * 100
        return collective("barrier", history=functools.reduce(extend_history, calls, 1))

    job = job_in(*(after(*text.split()) for text in earlier))
    assert outcome(find_proved_fault(job)) == (culprits and ("mismatch", culprits))


def test_a_file_call_that_all_are_in_is_not_blamed_on_the_network():
    assert outcome(explain_silence(job_in(*[collective("file_sync")] * 2))) == ("undecided", [])


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        ({}, None),  # a launcher that forgives it leaves the others at work
        ({"alive": False, "died_at": 5.1, "cancelled_by": "SIGTERM"}, ("exited", [0])),
        ({"alive": False, "died_at": 5.0}, ("exited", [0])),
        ({"alive": False, "died_at": 4.0}, ("crashed", [1])),
        ({"alive": False, "died_at": 900.0, "cancelled_by": "SIGTERM"}, ("cancelled", [])),
        ({"alive": False, "died_at": 5.1, "failure": Failure("signal", "")}, ("crashed", [1])),
    ],
)
def test_an_exit_without_finalize_is_blamed_only_for_what_it_caused(other, verdict):
    job = job_of(late(0, alive=False, died_at=5.0, **LEFT), late(1, **other), late(2))
    assert outcome(find_proved_fault(job)) == verdict
