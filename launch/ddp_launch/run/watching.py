"""Runs the user's own launch command, once, and tells how it ended."""

import os
from pathlib import Path

from ddp_launch import slurm
from ddp_launch.run.command import Command
from ddp_launch.run.outcome import conclude, failure_text, say, stored_report
from ddp_launch.run.restarts import KILLED
from ddp_launch.run.supervisor import Supervisor
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.monitor.post_mortem import close_earlier_attempt
from ddp_watchdog.report.phrases import counted
from ddp_watchdog.report.storage import shelved_reports


def run_watched(command: Command, run_dir: Path) -> int:
    """Returns the command's exit status, or 1 if that is 0 in spite of a verdict."""
    supervisor = Supervisor(in_batch_job=False, signals_group=True)
    with ignoring(OSError):
        close_earlier_attempt(run_dir)
    earlier, had_parent = shelved_reports(run_dir), run_dir.parent.exists()
    code = supervisor.run(command, _Watched(run_dir))
    # Inside a step, each node has a `ddp watch` of its own.
    nodes = [] if "SLURM_STEP_NUM_TASKS" in os.environ else list(slurm.allocated_nodes())
    report = conclude(run_dir, failed=bool(code), nodes=nodes)
    if not had_parent:
        with ignoring(OSError):  # the hosts met there, and left it empty
            run_dir.parent.rmdir()
    if restarts := len(shelved_reports(run_dir) - earlier):
        attempts = counted(restarts, "earlier attempt")
        say(f"ddp watch: {attempts} failed. The reports are in {run_dir / 'attempts'}.")
    if report:
        say(f"ddp watch: {failure_text(run_dir, report)}")
    return KILLED - code if code < 0 else code or int(bool(report))


class _Watched:
    """A command that may be a script or restart its ranks, and so may run on after a verdict."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir

    def has_failed(self) -> bool:
        """Only where a launcher would wait for a host that is frozen, or has left."""
        report = stored_report(self._run_dir)
        left = report and report.cause == "exited" and len(report.hosts) > 1
        return bool(report and (left or report.cause == "unreachable"))

    def listens(self) -> bool:
        return False

    def warn_unless_started(self) -> None:
        pass
