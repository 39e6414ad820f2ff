"""Saves and prints a job's report, once for all its hosts."""

import contextlib
import shlex
from pathlib import Path

from ddp_watchdog.council import Council
from ddp_watchdog.findings import Findings
from ddp_watchdog.job_folder import JobFolder
from ddp_watchdog.post_mortem import save_testimony
from ddp_watchdog.report import build_report, save_report
from ddp_watchdog.spool import Identity
from ddp_watchdog.text import render
from ddp_watchdog.verdict import Cause

_SAVE_S = 10.0


def announce(findings: Findings, settings: Identity, council: Council | None) -> None:
    run_dir, shared = Path(settings.run_dir), settings.share_evidence
    files, unsaved = JobFolder(run_dir), ["the file system does not answer"]
    partial = bool(council) and len(findings.job.unseen) > len(findings.job.mute)
    if partial:  # for `ddp report` to put together with what the other hosts knew
        own = findings.hearing.testimonies[0]
        files.attempt(lambda: save_testimony(own, run_dir, shared), _SAVE_S)
    # To the other hosts, a job that failed on one looks cancelled. They must not win.
    tentative = partial and findings.verdict.cause in (Cause.CANCELLED, Cause.UNDECIDED)
    if council and not council.claim("tentative verdict" if tentative else "verdict"):
        return
    report = build_report(findings)

    def save() -> None:
        try:
            save_report(report, run_dir, shared)
            unsaved.clear()
        except OSError as error:
            unsaved[:] = [str(error.strerror)]

    files.attempt(save, _SAVE_S)
    footer = f"Full report: ddp report {shlex.quote(str(run_dir))}"
    if unsaved:
        footer = f"The report could not be saved in {run_dir}: {unsaved[0]}."
    say(f"\n{render(report)}\n\nThe job was ended. {footer}")
    if council and not tentative:
        council.announce_end()


def say(text: str) -> None:
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(f"{text}\n".encode(errors="replace"))
