"""A verdict for a job that was killed together with its monitor."""

from pathlib import Path

from ddp_watchdog.diagnosis import find_proved_fault
from ddp_watchdog.findings import Findings
from ddp_watchdog.observer import jobs_on_this_host
from ddp_watchdog.report import REPORT_NAME, build_report, save_report


def collect_journals(run_dir: Path) -> bool:
    """Turn the journals that dead jobs of this run folder left on this host into its report.

    Returns whether a job of this run folder is still running here.
    """
    running = False
    for observer, job in jobs_on_this_host(run_dir):
        if any(rank.alive for rank in job.ranks.values()):
            running = True
            continue
        verdict = find_proved_fault(job)
        if verdict and not (run_dir / REPORT_NAME).exists():
            report = build_report(Findings(job, verdict), observer.settings)
            save_report(report, run_dir, observer.settings.share_evidence)
        observer.spool.remove()
    return running
