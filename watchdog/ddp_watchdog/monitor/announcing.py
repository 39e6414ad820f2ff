"""Saves and prints a job's report, once for all its hosts."""

import shlex
from pathlib import Path

from ddp_watchdog.journal.folder import Identity
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.monitor.post_mortem import save_evidence
from ddp_watchdog.peers.exchange import EvidenceExchange
from ddp_watchdog.peers.relay import call_launching_host
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.storage import save_report
from ddp_watchdog.report.text import closing_lines, printable, render
from ddp_watchdog.system.files import GuardedIO
from ddp_watchdog.system.launcher_output import LauncherOutput
from ddp_watchdog.system.records import encode

_SAVE_S = 10.0


def announce(
    conclusion: Conclusion | None,
    settings: Identity,
    exchange: EvidenceExchange | None,
    mpirun: LauncherOutput | None,
) -> None:
    """Without a conclusion, another host has ended the job."""
    text, tentative = _save(conclusion, settings, exchange) if conclusion else ("", False)
    # After a death mpirun no longer passes on the ranks' output, so only its own host can print.
    unheard = not conclusion or conclusion.job.has_a_death
    hosts = conclusion.evidence.hosts[1:] if conclusion else ()
    handed_over = unheard and not tentative and any(h.runs_mpirun and not h.final for h in hosts)
    if exchange and text and not tentative:
        exchange.announce_end(text * handed_over)
    elif exchange and mpirun and not (text or tentative):
        text, unheard = exchange.await_end(), True
    if text and not handed_over and not (unheard and mpirun and mpirun.write(text)):
        say(text)


def _save(
    conclusion: Conclusion, settings: Identity, exchange: EvidenceExchange | None
) -> tuple[str, bool]:
    """Returns the text to print, unless another host has reported, and whether it is tentative."""
    run_dir, shared = Path(settings.run_dir), settings.share_evidence
    partial = bool(exchange) and len(conclusion.job.unseen) > len(conclusion.job.mute)
    if partial:  # for `ddp report` to put together with what the other hosts knew
        own = conclusion.evidence.hosts[0]
        GuardedIO().attempt(lambda: save_evidence(own, run_dir, shared), _SAVE_S)
    # To the other hosts, a job that failed on one looks cancelled. They must not win.
    tentative = partial and conclusion.verdict.cause in (Cause.CANCELLED, Cause.UNDECIDED)
    if exchange and not exchange.claim("tentative verdict" if tentative else "verdict"):
        return "", tentative
    return save_and_describe(
        conclusion, run_dir, shared, repeats=not settings.supervised
    ), tentative


def save_and_describe(
    conclusion: Conclusion, run_dir: Path, shared: bool, repeats: bool = False
) -> str:
    """Save the report of a job that is being ended, and return its text.

    With `repeats`, the text ends with the summary once more.
    """
    report = build_report(conclusion)
    unsaved = ["the file system does not answer"]

    def save() -> None:
        try:
            if not call_launching_host("report", encode(report), str(run_dir), shared):
                save_report(report, run_dir, shared)
            unsaved.clear()
        except OSError as error:
            unsaved[:] = [str(error.strerror)]

    GuardedIO().attempt(save, _SAVE_S)
    footer = f"Full report: ddp report {shlex.quote(str(run_dir))}"
    if unsaved:
        footer = f"The report could not be saved in {run_dir}: {unsaved[0]}."
    text = probe(lambda: render(report), f"ddp: {printable(report.summary)}")
    if repeats and (again := probe(lambda: closing_lines(report), "")):
        text += f"\n\n{again}"
    return f"\n{text}\n\nThe job was ended. {footer}"


def say(text: str) -> None:
    with ignoring(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(f"{text}\n".encode(errors="replace"))
