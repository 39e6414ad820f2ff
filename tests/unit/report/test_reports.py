"""What a report shows, and what it must not."""

import argparse
import errno
import random
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

import ddp
from ddp_watchdog.commands import report as report_command
from ddp_watchdog.diagnosis.causes import find_proved_fault
from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Call, Counts, Failure, Frame, Kind
from ddp_watchdog.model.host_evidence import HostEvidence, JobEvidence, Sample
from ddp_watchdog.model.run_folder import REPORT_NAME
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.page import render_html
from ddp_watchdog.report.phrases import name_ranks
from ddp_watchdog.report.record import Report
from ddp_watchdog.report.text import render
from ddp_watchdog.system import native
from ddp_watchdog.system.records import decode, encode
from histories import generate
from simulation import USERS_LINE, job_of, late, waiting


def report_of(fault, seed=0, **facts):
    job, culprit = generate(random.Random(seed), fault)
    evidence = JobEvidence([HostEvidence("", job, **facts)])
    verdict = find_proved_fault(job) or explain_silence(job)
    return build_report(Conclusion(evidence.job, verdict, evidence=evidence)), culprit


def tags_in(page):
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(page)
    return tags


@pytest.mark.parametrize("fault", ["stalled", "stopped", "crashed", "exited", "mismatch"])
def test_three_lines_give_the_verdict_the_evidence_and_what_to_try(fault):
    for seed in range(10):
        report, culprit = report_of(fault, seed)
        verdict, evidence, advice = render(report).splitlines()[:3]
        assert f"rank {culprit} " in verdict
        assert evidence == report.evidence[0]
        assert advice.startswith("Try: ")
        assert "svg" in tags_in(render_html(report))


def test_the_first_difference_is_marked():
    lines = render(report_of("mismatch")[0]).splitlines()
    (marked,) = [line for line in lines if line.startswith(" >")]
    assert "bcast" in marked
    assert "allreduce" in marked


def report_of_a_later_wait(wait, recent):
    """Rank 0 waits for allreduce #8, and rank 1 never comes."""
    job = job_of(waiting(0, wait, recent=recent), late(1, counts={"world": Counts(7, 7)}))
    return build_report(Conclusion(job, explain_silence(job)))


ISSUED = Call("allreduce", 8, kind=Kind.COLLECTIVE, started=2.0, ended=2.001)
EARLIER = ISSUED._replace(seq=7, started=1.0, ended=1.5)
ON_ANOTHER_GROUP = ISSUED._replace(comm="pair", started=3.0, ended=3.5)


@pytest.mark.parametrize(
    "wait", [ISSUED._replace(started=0.0, ended=0.0), ISSUED], ids=["polled", "interrupted"]
)
def test_a_call_that_has_returned_and_is_awaited_is_shown_as_waiting(wait):
    report = report_of_a_later_wait(wait, (EARLIER, ISSUED, ON_ANOTHER_GROUP))
    assert [call.ended_s for call in report.ranks[0].calls] == [-2.0, None, 0.0]
    assert render_html(report).count("<small>waiting</small>") == 1


def test_a_wait_with_a_record_of_its_own_is_shown_once():
    wait = ISSUED._replace(started=4.0, ended=0.0)
    report = report_of_a_later_wait(wait, (ISSUED, wait))
    assert [call.ended_s is None for call in report.ranks[0].calls] == [False, True]


def test_the_page_is_written_although_nobody_reads_the_text(monkeypatch, tmp_path):
    def closed_pipe(text):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    report = report_of("stalled")[0]
    (tmp_path / REPORT_NAME).write_text(encode(report))
    page = tmp_path / "page.html"
    arguments = argparse.Namespace(run_dirs=[tmp_path], job=None, logs=None, json=False, html=page)
    with monkeypatch.context() as patch, pytest.raises(BrokenPipeError):
        patch.setattr(sys.stdout, "write", closed_pipe)
        report_command.run(arguments)
    assert page.read_text() == render_html(report)


def test_the_out_of_memory_killer_changes_the_advice():
    assert "more memory" in report_of("crashed", out_of_memory=True)[0].advice[0]
    assert "more memory" not in report_of("crashed")[0].advice[0]


def test_a_native_stack_is_cut_down_and_names_its_transport():
    symbols = [
        "recv",
        "0x7f00",
        "mca_btl_tcp_endpoint_recv",
        *"abcdef",
        "PMPI_Allreduce",
        "__pyx_f",
    ]
    assert native.frames_that_matter(symbols) == [*symbols[:1], *symbols[2:5], "PMPI_Allreduce"]
    assert native.polled_transports(symbols) == ["TCP"]
    assert native.polled_transports(["mca_pml_ob1_send"]) == ["shared memory or TCP"]
    assert native.mpi_entry(symbols) == "MPI_Allreduce"
    assert native.mpi_entry(["clock_nanosleep", "time_sleep"]) is None


def test_many_ranks_are_named_in_ranges():
    assert name_ranks([3, 0, 1]) == "ranks 0, 1 and 3"
    assert name_ranks(set(range(512)) - {2}) == "ranks 0-1,3-511"


def test_a_wait_for_the_gpu_survives_the_trimming_of_a_native_stack():
    stack = [*(f"driver_{n}" for n in range(9)), "cudaStreamSynchronize", "at::native::item"]
    assert native.waits_for_gpu(native.frames_that_matter(stack))
    assert not native.waits_for_gpu(native.frames_that_matter(["cudaLaunchKernel", "sched_yield"]))


def test_a_users_text_stays_text_on_the_page():
    text = '"><script>alert(1)</script><img src=x>'
    frames = (Frame(text, 1, text),)
    job = job_of(waiting(0), late(1, host=text, failure=Failure("exception", text, frames, text)))
    page = render_html(build_report(Conclusion(job, find_proved_fault(job))))
    assert "&lt;script&gt;alert(1)" in page
    assert not tags_in(page) & {"script", "link", "img"}


def test_our_frames_are_folded_and_ranks_merged_by_what_is_left():
    def inside(*places):
        ours = [Frame(str(Path(ddp.__file__).parent / file), *rest) for file, *rest in places]
        return Sample((*ours, Frame("/project/train.py", 41, "main")))

    entry = ("comm/communicator.py", 31, "allreduce")
    samples = {
        0: inside(("comm/waiting.py", 20, "wait_until"), entry),
        1: inside(("comm/waiting.py", 24, "wait_until"), ("comm/group.py", 9, "call"), entry),
        2: Sample((USERS_LINE,)),
    }
    job = job_of(waiting(0), waiting(1), late(2))
    evidence = JobEvidence([HostEvidence("", job, samples=samples)])
    report = build_report(Conclusion(job, explain_silence(job), evidence=evidence))
    folded = (
        "Ranks 0 and 1, innermost call first:\n    [mpi-ddp]    allreduce\n    train.py:41  main"
    )
    assert folded in render(report)
    assert folded in render_html(report)
    assert [len(rank.stack) for rank in decode(encode(report), Report).ranks] == [3, 4, 1]
