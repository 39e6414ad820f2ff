"""What a report says that a late rank waits for."""

import pytest

from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Call, Counts, Frame, JobSnapshot, RankSnapshot
from ddp_watchdog.model.host_evidence import Activity, HostEvidence, JobEvidence, Sample, Wait
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.record import WaitsOn

STACK = (Frame("/project/data.py", 88, "load"),)
LOCK = Wait("lock", "/cache/a.lock, held by pid 100 (python)", 100)


def report_of(sample, cores=0.0, wants_core=False, **state):
    waiter = RankSnapshot(0, "n1", 100, counts={"world": Counts(1)}, waits=(Call("barrier", 1),))
    job = JobSnapshot(2, {0: waiter, 1: RankSnapshot(1, "n1", 101, **state)})
    activity = Activity(cores, 0, wants_core=wants_core)
    host = HostEvidence("n1", job, activity={1: activity}, samples={1: sample})
    return build_report(Conclusion(job, explain_silence(job), 5, JobEvidence([host])))


def test_the_holder_of_a_lock_is_known_as_a_rank():
    report = report_of(Sample(STACK, waits_on=LOCK))
    assert report.summary == (
        "rank 1 stalled at data.py:88 in load, on host n1. "
        f"It waits for a file lock ({LOCK.detail}); that is rank 0."
    )
    assert LOCK.detail in report.advice[0]


def test_a_busy_rank_waits_for_nothing():
    report = report_of(Sample(STACK, waits_on=LOCK), cores=1)
    assert report.ranks[1].waits_on is None
    assert report.summary.endswith("on host n1.")


@pytest.mark.parametrize(("cores", "words"), [(0.01, "what else runs on n1"), (1, "loop for ever")])
def test_a_rank_that_gets_no_core_is_told_from_one_that_loops(cores, words):
    assert words in report_of(Sample(STACK), cores, wants_core=True).advice[0]


def test_a_rank_that_spins_for_its_gpu_waits_for_that():
    report = report_of(Sample(STACK, native=("poll", "cudaStreamSynchronize")), cores=1)
    assert report.ranks[1].waits_on == WaitsOn("gpu", "cudaStreamSynchronize")
    assert report.summary.startswith("rank 1 stalled waiting for its GPU at data.py:88")


@pytest.mark.parametrize("in_kernel", [False, True])
def test_the_file_is_named_whether_or_not_its_wait_can_be_interrupted(in_kernel):
    report = report_of(Sample(STACK, waits_on=Wait("file", "/a on nfs4")), in_kernel=in_kernel)
    assert report.cause == ("stopped" if in_kernel else "stalled")
    assert "the file /a on nfs4" in report.summary and "the file /a on nfs4" in report.advice[0]


def test_children_that_wait_for_each_other_end_the_chain():
    pipes = {7: Wait("pipe", "to 8", 8), 8: Wait("pipe", "to 7", 7)}
    sample = Sample(STACK, waits_on=Wait("child", "child", 7), children_wait_on=pipes)
    assert report_of(sample).summary.endswith("(to 8), which waits for a pipe (to 7).")


def test_a_prompt_is_not_called_a_file():
    report = report_of(Sample(STACK, waits_on=Wait("input", "its terminal (/dev/pts/3)")))
    assert report.summary.endswith("It waits for input from its terminal (/dev/pts/3).")
    assert "data.py:88" in report.advice[0] and "prompt" in report.advice[0]
