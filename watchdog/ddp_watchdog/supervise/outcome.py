"""Collects the report that a launch has left, and words its failure."""

import shlex
import sys
from pathlib import Path

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.run_folder import REPORT_NAME, job_folder_for
from ddp_watchdog.monitor.post_mortem import collect_journals, update_report
from ddp_watchdog.peers.job_folder import JobFolder
from ddp_watchdog.report.phrases import name_ranks
from ddp_watchdog.report.record import Report
from ddp_watchdog.report.storage import load_report
from ddp_watchdog.report.text import closing_lines, render


def stored_report(run_dir: Path, prefix: str = "") -> Report | None:
    """Load the folder's report, if it has one whose attempt id begins with `prefix`."""
    with ignoring(OSError, UsageError):
        # Listed first, because NFS remembers that a name was missing.
        if any(path.name == REPORT_NAME for path in run_dir.iterdir()):
            report = load_report(run_dir)
            return report if report.attempt.startswith(prefix) else None
    return None


def conclude(run_dir: Path, failed: bool, prefix: str = "") -> Report | None:
    """Return the launch's report, making it now if the monitors could not, and clean up."""
    with ignoring(OSError, UsageError):
        collect_journals(run_dir)
        if failed and (late := update_report([run_dir])):
            say(f"\n{render(late)}\n")
    # The job's folder was kept for hosts that had not finished. Now only a frozen one may need it.
    report = stored_report(run_dir, prefix)
    if report and report.cause != "unreachable" and report.attempt.isalnum():
        for named in (True, False):
            JobFolder(job_folder_for(run_dir, report.attempt, named)).remove()
    return report


def torchrun_may_restart(report: Report) -> bool:
    """Whether torchrun could start the ranks again, so that its own status tells the outcome."""
    allowed = (host.variables.get("TORCHELASTIC_MAX_RESTARTS", "0") for host in report.hosts)
    return any(number != "0" for number in allowed)


def failure_text(run_dir: Path, report: Report, remark: str = "") -> str:
    blamed = f", {name_ranks(report.culprits)}" if report.culprits else ""
    where = f"Full report: ddp report {shlex.quote(str(run_dir))}"
    opening = f"the job failed ({report.cause.value}{blamed}).{remark}"
    return "\n".join(filter(None, [opening, closing_lines(report), where]))


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
