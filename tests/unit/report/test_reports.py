"""What a report shows, and what it must not."""

import random
from html.parser import HTMLParser

import pytest

from ddp_watchdog.diagnosis.causes import explain_silence, find_proved_fault
from ddp_watchdog.model.findings import Findings
from ddp_watchdog.model.host_evidence import HostEvidence, JobEvidence
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.page import render_html
from ddp_watchdog.report.text import render
from ddp_watchdog.system import native
from histories import generate
from launching import ddp_command
from verdicts import FAULTS, assert_verdict


def report_of(fault, seed=0, **facts):
    job, culprit = generate(random.Random(seed), fault)
    verdict = find_proved_fault(job) or explain_silence(job)
    return build_report(
        Findings(job, verdict, evidence=JobEvidence([HostEvidence("", job, **facts)]))
    ), culprit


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
        assert evidence == report["evidence"][0]
        assert advice.startswith("Try: ")
        assert "svg" in tags_in(render_html(report))


def test_the_first_difference_is_marked():
    lines = render(report_of("mismatch")[0]).splitlines()
    (marked,) = [line for line in lines if line.startswith(" >")]
    assert "bcast" in marked
    assert "allreduce" in marked


def test_the_out_of_memory_killer_changes_the_advice():
    assert "more memory" in report_of("crashed", out_of_memory=True)[0]["advice"][0]
    assert "more memory" not in report_of("crashed")[0]["advice"][0]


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


@pytest.mark.parametrize(("share", "others_may_read"), [("0", False), ("1", True)])
def test_a_report_keeps_secrets_and_keeps_text_as_text(start, tmp_path, share, others_may_read):
    env = {"API_TOKEN": "hunter2", "DDP_SHARE_EVIDENCE": share}
    with_umask = ["sh", "-c", 'umask 022 && exec "$@"', "sh"]
    job = start([FAULTS, "rank-1", "raises_near_secrets"], ranks=2, env=env, prefix=with_umask)
    assert_verdict(job, "crashed", [1])
    assert ddp_command("report", job.run_dir, "--html", tmp_path / "page.html").returncode == 0
    page, stored = (tmp_path / "page.html").read_text(), job.run_dir / "report.json"

    assert "hunter2" not in job.output + page + stored.read_text()
    assert "\x1b" not in job.output
    assert "&lt;script&gt;alert(7)" in page
    assert not tags_in(page) & {"script", "link", "img"}
    assert bool(stored.stat().st_mode & 0o044) == others_may_read
