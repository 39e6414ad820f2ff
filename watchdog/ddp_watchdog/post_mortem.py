"""A verdict for a job that was killed together with its monitor."""

from pathlib import Path

from ddp_watchdog.diagnosis import find_proved_fault
from ddp_watchdog.explanation import Findings
from ddp_watchdog.observer import Observer
from ddp_watchdog.report import REPORT_NAME, build_report, save_report
from ddp_watchdog.spool import Spool


def collect_journals(run_dir: Path) -> bool:
    """Turn the journals that dead jobs of this run folder left on this host into its report.

    Returns whether a job of this run folder is still running here.
    """
    running = False
    for spool in Spool.on_this_host():
        observer = Observer(spool)
        job = observer.look()
        if not job or Path(observer.settings.run_dir).resolve() != run_dir.resolve():
            continue
        if any(rank.alive for rank in job.ranks.values()):
            running = True
            continue
        verdict = find_proved_fault(job)
        if verdict and not (run_dir / REPORT_NAME).exists():
            save_report(build_report(Findings(job, verdict)), run_dir)
        spool.remove()
    return running
