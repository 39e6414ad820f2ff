"""A verdict made afterwards, where the monitors died or the hosts could not talk."""

import contextlib
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ddp_watchdog.collect.collector import Witness
from ddp_watchdog.collect.journal_source import jobs_on_this_host
from ddp_watchdog.diagnosis.causes import before_the_end, explain_silence, find_proved_fault
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.findings import Findings, corrected_by_stacks
from ddp_watchdog.model.host_evidence import Hearing, Request, Testimony
from ddp_watchdog.peers.job_folder import JobFolder
from ddp_watchdog.report.build import (
    REPORT_NAME,
    TESTIMONIES,
    Report,
    build_report,
    load_report,
    shelve_report,
)
from ddp_watchdog.system.files import decode, encode, write_json, write_text

_FORMAT = 1
_MONITOR_PATIENCE_S = 10.0


@dataclass(frozen=True)
class _Stored:
    format: int
    testimony: Testimony


def save_testimony(testimony: Testimony, run_dir: Path, shared: bool) -> None:
    name = re.sub(r"[^\w.-]", "_", f"{testimony.host}-{testimony.attempt}.json")
    (run_dir / TESTIMONIES).mkdir(parents=True, exist_ok=True)
    write_text(run_dir / TESTIMONIES / name, encode(_Stored(_FORMAT, testimony)), shared)


def collect_journals(run_dir: Path) -> bool:
    """Move into the run folder what its dead jobs left on this host.

    Returns whether a job of this run folder is still running here.
    """
    running = False
    for observer, job in jobs_on_this_host(run_dir):
        if any(rank.alive for rank in job.ranks.values()):
            running = True
            continue
        if not observer.spool.outlives_its_monitor(_MONITOR_PATIENCE_S):
            continue
        witness = Witness(observer)
        # Ranks that ended well are of interest only beside another host's that did not.
        if witness.look() and (job.unseen or find_proved_fault(job)):
            save_testimony(witness.testify(Request()), run_dir, observer.settings.share_evidence)
        observer.spool.remove()
        if observer.settings.route.hosts == 1 and observer.settings.job_folder:
            JobFolder(Path(observer.settings.job_folder)).remove()
    return running


def close_earlier_attempt(run_dir: Path, also: Sequence[str] = ()) -> None:
    """Shelve its report, first making one if it was killed, or that would later pass for ours."""
    with contextlib.suppress(OSError, UsageError):
        collect_journals(run_dir)
        update_report([run_dir])
    shelve_report(run_dir, also)


def update_report(run_dirs: Sequence[Path]) -> Report | None:
    """A report from the hosts' testimonies, if they cover more ranks than the stored one.

    It replaces that one, unless it was made from several folders.
    """
    stored = [load_report(run_dir) for run_dir in run_dirs if (run_dir / REPORT_NAME).exists()]
    testimonies = _latest_attempt(run_dirs, [report.get("attempt") for report in stored])
    if not testimonies:
        return None
    hearing = Hearing(testimonies)
    if any(len(report.get("ranks", ())) >= len(hearing.job.ranks) for report in stored):
        return None
    if not (findings := _diagnose(hearing)):
        return None
    report = build_report(findings)
    if len(run_dirs) == 1:
        with contextlib.suppress(OSError):  # the reader may not be the folder's owner
            shared = any(p.stat().st_mode & 0o044 for p in (run_dirs[0] / TESTIMONIES).iterdir())
            write_json(run_dirs[0] / REPORT_NAME, report, shared)
    return report


def _latest_attempt(run_dirs: Iterable[Path], reported: Sequence[str | None]) -> list[Testimony]:
    paths = [path for run_dir in run_dirs for path in (run_dir / TESTIMONIES).glob("*.json")]
    found = []
    for path in sorted(paths, key=lambda path: path.stat().st_mtime):
        with contextlib.suppress(OSError, ValueError):
            stored = decode(path.read_text(), _Stored)
            if stored.format > _FORMAT:
                raise UsageError(f"{path} was written by a later mpi-ddp.\nUpgrade mpi-ddp.")
            found.append(stored.testimony)
    attempt = reported[0] if reported else found[-1].attempt if found else None
    by_host = {testimony.host: testimony for testimony in found if testimony.attempt == attempt}
    return sorted(by_host.values(), key=lambda testimony: min(testimony.job.ranks, default=0))


def _diagnose(hearing: Hearing) -> Findings | None:
    job = hearing.job
    verdict = find_proved_fault(job)
    hung = [t for t in hearing.testimonies if t.runs and not find_proved_fault(t.job)]
    if hung and (not verdict or not verdict.culprits):
        # One host gave up on a hang, and the launcher then ended the ranks of the others.
        job = corrected_by_stacks(before_the_end(job), hearing.samples)
        waited_s = max(testimony.silent_s for testimony in hung)
        return Findings(job, find_proved_fault(job) or explain_silence(job), waited_s, hearing)
    return Findings(job, verdict, hearing=hearing) if verdict else None


if __name__ == "__main__":
    collect_journals(Path(sys.argv[1]))
