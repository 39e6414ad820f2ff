"""A verdict made afterwards, where the monitors died or the hosts could not talk."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ddp_watchdog.diagnosis.causes import find_proved_fault
from ddp_watchdog.diagnosis.deaths import before_the_end
from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.diagnosis.review import reviewed
from ddp_watchdog.model.conclusion import Conclusion, corrected_by_stacks
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.host_evidence import EvidenceRequest, HostEvidence, JobEvidence
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.run_folder import REPORT_NAME, TESTIMONIES
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.peers.job_folder import JobFolder
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.explain.endings import MORE_MEMORY
from ddp_watchdog.report.phrases import name_hosts
from ddp_watchdog.report.record import Report
from ddp_watchdog.report.storage import load_report, shelve_report
from ddp_watchdog.sources.collector import HostCollector
from ddp_watchdog.sources.journal_source import JournalSource, jobs_on_this_host
from ddp_watchdog.system.fence import refuse_if_fenced_off
from ddp_watchdog.system.files import write_text
from ddp_watchdog.system.records import decode, encode, write_json

_FORMAT = 1
_MONITOR_DEADLINE_S = 10.0


@dataclass(frozen=True)
class _Stored:
    """A file in `testimonies/`: one host's evidence, with the format's version."""

    format: int
    testimony: HostEvidence


def save_evidence(host: HostEvidence, run_dir: Path, shared: bool) -> None:
    refuse_if_fenced_off()
    name = re.sub(r"[^\w.-]", "_", f"{host.host}-{host.attempt}.json")
    (run_dir / TESTIMONIES).mkdir(parents=True, exist_ok=True)
    write_text(run_dir / TESTIMONIES / name, encode(_Stored(_FORMAT, host)), shared)


def take_evidence(run_dir: Path) -> dict[str, tuple[str, bool]]:
    """Remove what was saved here. For each path in the run folder: its text, and `shared`."""
    taken = {}
    for path in (run_dir / TESTIMONIES).glob("*.json"):
        taken[f"{TESTIMONIES}/{path.name}"] = path.read_text(), bool(path.stat().st_mode & 0o044)
        path.unlink()
    return taken


def collect_journals(run_dir: Path) -> bool:
    """Move into the run folder what its dead jobs left on this host.

    Returns whether a job of this run folder is still running here.
    """
    running = False
    for source, job in jobs_on_this_host(run_dir):
        if any(rank.alive for rank in job.ranks.values()):
            running = True
            continue
        if not source.folder.outlives_its_monitor(_MONITOR_DEADLINE_S):
            continue
        collector = HostCollector(source)
        # Ranks that ended well are of interest only beside another host's that did not.
        if collector.look() and (job.unseen or find_proved_fault(job)):
            evidence = _with_kills_on_the_host(collector.evidence(EvidenceRequest()), source)
            save_evidence(evidence, run_dir, source.settings.share_evidence)
        source.folder.remove()
        if source.settings.route.hosts == 1 and source.settings.job_folder:
            JobFolder(Path(source.settings.job_folder)).remove()
    return running


def _with_kills_on_the_host(evidence: HostEvidence, source: JournalSource) -> HostEvidence:
    """By now the job's cgroup may be gone, and few users may read the kernel's log."""
    struck = any(
        source.identities[number].memory_kills.may_have_killed(source.process(number))
        for number, rank in evidence.job.ranks.items()
        if rank.died_silently
    )
    return replace(evidence, out_of_memory=evidence.out_of_memory or struck)


def close_earlier_attempt(run_dir: Path, also: Sequence[str] = ()) -> None:
    """Shelve its report, first making one if it was killed, or that would later pass for ours."""
    with ignoring(OSError, UsageError):
        collect_journals(run_dir)
        update_report([run_dir])
    shelve_report(run_dir, also)


def update_report(run_dirs: Sequence[Path]) -> Report | None:
    """A report from the hosts' saved evidence, if they add to the stored one.

    It replaces that one, unless it was made from several folders.
    """
    stored = [load_report(run_dir) for run_dir in run_dirs if (run_dir / REPORT_NAME).exists()]
    hosts = _latest_attempt(run_dirs, [report.attempt for report in stored])
    if not hosts:
        return None
    evidence = JobEvidence(hosts)
    if fuller := [report for report in stored if len(report.ranks) >= len(evidence.job.ranks)]:
        report = _with_lack_of_memory(fuller[0], evidence)
    else:
        conclusion = _diagnose(evidence)
        report = build_report(reviewed(conclusion)) if conclusion else None
    if report and len(run_dirs) == 1:
        with ignoring(OSError):  # the reader may not be the folder's owner
            shared = any(p.stat().st_mode & 0o044 for p in (run_dirs[0] / TESTIMONIES).iterdir())
            write_json(run_dirs[0] / REPORT_NAME, report, shared)
    return report


def _with_lack_of_memory(report: Report, evidence: JobEvidence) -> Report | None:
    """For a host that was called unreachable, if what it has left since then tells why."""
    lost = {rank.host for rank in report.blamed if report.cause is Cause.UNREACHABLE}
    if not (hosts := sorted(lost & evidence.job.out_of_memory)):
        return None
    news = f"The out-of-memory killer struck on {name_hosts(hosts)}, where the job died."
    if news in report.evidence:
        return None
    report.evidence.insert(0, news)
    report.advice = [MORE_MEMORY]
    return report


def _latest_attempt(run_dirs: Iterable[Path], reported: Sequence[str | None]) -> list[HostEvidence]:
    paths = [path for run_dir in run_dirs for path in (run_dir / TESTIMONIES).glob("*.json")]
    found = []
    for path in sorted(paths, key=lambda path: path.stat().st_mtime):
        with ignoring(OSError, ValueError):
            stored = decode(path.read_text(), _Stored)
            if stored.format > _FORMAT:
                raise UsageError(f"{path} was written by a later mpi-ddp.\nUpgrade mpi-ddp.")
            found.append(stored.testimony)
    attempt = reported[0] if reported else found[-1].attempt if found else None
    by_host = {seen.host: seen for seen in found if seen.attempt == attempt}
    return sorted(by_host.values(), key=lambda seen: min(seen.job.ranks, default=0))


def _diagnose(evidence: JobEvidence) -> Conclusion | None:
    job = evidence.job
    verdict = find_proved_fault(job)
    hung = [t for t in evidence.hosts if t.runs and not find_proved_fault(t.job)]
    if hung and (not verdict or not verdict.culprits):
        # One host gave up on a hang, and the launcher then ended the ranks of the others.
        job = corrected_by_stacks(before_the_end(job), evidence.samples)
        waited_s = max(seen.silent_s for seen in hung)
        return Conclusion(job, find_proved_fault(job) or explain_silence(job), waited_s, evidence)
    return Conclusion(job, verdict, evidence=evidence) if verdict else None
