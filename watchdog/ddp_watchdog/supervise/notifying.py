"""Finds a job's verdicts, findings and restarts in its run folder, and sends each of them once."""

import time
from pathlib import Path

from ddp_watchdog.launch import slurm
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.run_folder import NOTIFIED
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.report.findings import load_findings
from ddp_watchdog.report.record import Report
from ddp_watchdog.report.storage import shelves
from ddp_watchdog.report.text import printable
from ddp_watchdog.supervise.notify_command import NotifyCommand
from ddp_watchdog.supervise.outcome import stored_report, torchrun_may_restart
from ddp_watchdog.system.records import encode

# Another host's verdict may yet replace one of these, so it waits for the launch to end.
_TENTATIVE = (Cause.CANCELLED, Cause.UNDECIDED)
_TENTATIVE_FOR_S = 20.0


class Notifier:
    """Call `look` now and then while the job runs. Without a command it does nothing.

    Each host may have a `ddp watch` of its own. So an event is sent by whichever first makes its
    mark in `notified/`. That folder moves to `attempts/` together with the report and the findings.
    """

    def __init__(self, command: str, run_dir: Path) -> None:
        self._command = NotifyCommand(command) if command else None
        self._run_dir = run_dir
        self._earlier = set(shelves(run_dir))  # the attempts that need no further look
        self._handled: set[object] = set()
        self._first_seen_at: dict[object, float] = {}
        self._found_in: dict[object, Path] = {}  # where each report was last seen

    def look(self, has_ended: bool = False) -> None:
        """Send what is new. `has_ended` says that the launch is over, so its report is final."""
        if not self._command:
            return
        self._command.end_overdue()
        with ignoring(Exception):
            for shelf in shelves(self._run_dir):
                if shelf not in self._earlier and self._look_in(shelf, is_final=True):
                    self._earlier.add(shelf)
            self._look_in(self._run_dir, has_ended)

    def restarts(self, text: str, report: Report | None) -> None:
        """Send the event for a restart after this report. Call it before the report is shelved."""
        if self._command:
            self._command.let_the_latest_finish()
            key = _identity(report) if report else object()
            folder = self._found_in.get(key, self._run_dir)
            self._send("restart", key, text, report, folder / NOTIFIED / "restart")

    def failed_without_report(self, status: int) -> None:
        text = f"the job failed with exit status {status}, and left no report. Read its output."
        self._send("verdict", object(), text, None, self._run_dir / NOTIFIED / "failure")

    def close(self) -> None:
        if self._command:
            self._command.close()

    def _look_in(self, folder: Path, is_final: bool) -> bool:
        """Send the events of one attempt, and return whether it has a report."""
        for index, finding in enumerate(load_findings(folder)):
            mark = folder / NOTIFIED / f"finding-{index}"
            self._send("finding", encode(finding), finding.summary, finding, mark)
        if not (report := stored_report(folder)):
            return False
        key = _identity(report)
        self._found_in[key] = folder
        age_s = time.monotonic() - self._first_seen_at.setdefault(key, time.monotonic())
        if is_final or report.cause not in _TENTATIVE or age_s > _TENTATIVE_FOR_S:
            self._send("verdict", key, report.summary, report, folder / NOTIFIED / "verdict")
        if folder != self._run_dir and torchrun_may_restart(report):
            self.restarts("torchrun has started the ranks again.", report)
        return True

    def _send(self, event: str, key: object, text: str, record: object, mark: Path) -> None:
        """`key` tells this event from others of its kind."""
        if not self._command or (event, key) in self._handled:
            return
        self._handled.add((event, key))
        if _is_first_to_make(mark):
            # A chat shows the text alone, so that has to say which job it is about.
            job = f"Job {slurm.job_id()}" if slurm.job_id() else f"The job in {self._run_dir}"
            text = printable(f"{job}: {text}")
            fields = {"event": event, "text": text, "run_dir": str(self._run_dir), "record": record}
            self._command.start(f"{encode(fields)}\n")


def _identity(report: Report) -> object:
    return report.attempt, report.time


def _is_first_to_make(mark: Path) -> bool:
    """If the mark cannot be made at all, to send an event twice is better than never."""
    with ignoring(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        try:
            mark.touch(exist_ok=False)
        except FileExistsError:
            return False
    return True
