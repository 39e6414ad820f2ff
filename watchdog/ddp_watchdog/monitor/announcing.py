"""Saves and prints a job's report, once for all its hosts."""

import shlex
from pathlib import Path

from ddp_watchdog.journal.folder import Identity
from ddp_watchdog.model.findings import Findings
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.monitor.post_mortem import save_evidence
from ddp_watchdog.peers.exchange import EvidenceExchange
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.storage import save_report
from ddp_watchdog.report.text import render
from ddp_watchdog.system.files import GuardedIO

_SAVE_S = 10.0


def announce(findings: Findings, settings: Identity, exchange: EvidenceExchange | None) -> None:
    run_dir, shared = Path(settings.run_dir), settings.share_evidence
    files, unsaved = GuardedIO(), ["the file system does not answer"]
    partial = bool(exchange) and len(findings.job.unseen) > len(findings.job.mute)
    if partial:  # for `ddp report` to put together with what the other hosts knew
        own = findings.evidence.hosts[0]
        files.attempt(lambda: save_evidence(own, run_dir, shared), _SAVE_S)
    # To the other hosts, a job that failed on one looks cancelled. They must not win.
    tentative = partial and findings.verdict.cause in (Cause.CANCELLED, Cause.UNDECIDED)
    if exchange and not exchange.claim("tentative verdict" if tentative else "verdict"):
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
    if exchange and not tentative:
        exchange.announce_end()


def say(text: str) -> None:
    with ignoring(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(f"{text}\n".encode(errors="replace"))
