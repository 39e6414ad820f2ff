"""The loop of `ddp run` and `ddp watch`, which launches a job again while that can help."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.monitor.post_mortem import close_earlier_attempt
from ddp_watchdog.report.record import Report
from ddp_watchdog.report.storage import shelve_report
from ddp_watchdog.supervise.job_input import MOST_KEPT_BYTES, JobInput
from ddp_watchdog.supervise.notifying import Notifier
from ddp_watchdog.supervise.outcome import failure_text, say
from ddp_watchdog.supervise.restarts import RestartDecision
from ddp_watchdog.supervise.supervisor import KILLED, Supervisor

_INPUT_IS_LOST = (
    f"over {MOST_KEPT_BYTES >> 20} MiB came through a pipe on standard input, and cannot be read "
    "again. Give it as a file, with <"
)


@dataclass(frozen=True)
class Ending:
    """How one attempt ended."""

    status: int
    report: Report | None = None
    decision: RestartDecision | None = None  # None unless it failed


class Attempts:
    """Counts a job's attempts, and tells the user and the notifier how each has ended."""

    def __init__(
        self, name: str, supervisor: Supervisor, run_dir: Path, max_restarts: int, notify: str
    ) -> None:
        """`name` is that of our command, and begins each message."""
        with ignoring(OSError):  # or an earlier job's report would pass for this one's
            close_earlier_attempt(run_dir)
        self._name = name
        self._supervisor = supervisor
        self._run_dir = run_dir
        self.max_restarts = max_restarts
        self.input = JobInput(may_restart=max_restarts > 0)
        self.notifier = Notifier(notify, run_dir)

    def run(self, attempt: Callable[[int], Ending]) -> int:
        """Call `attempt` with the number of restarts so far, and return the last exit status."""
        try:
            for restarts in itertools.count():
                ending = attempt(restarts)
                self.notifier.look(has_ended=True)
                if ending.decision and not ending.report:
                    self.notifier.failed_without_report(ending.status)
                if not self._restarts_after(ending, restarts):
                    break
        finally:
            self.notifier.close()
        if ending.status or not ending.decision:
            return ending.status
        return KILLED + self._supervisor.ended_by if self._supervisor.ended_by else 1

    def _restarts_after(self, ending: Ending, restarts: int) -> bool:
        """Prepare the restart and return True, or say why there is none."""
        if not (decision := ending.decision):
            return False
        if decision.restart and self.input.is_lost:
            decision = RestartDecision(False, _INPUT_IS_LOST)
        elif decision.restart and restarts == self.max_restarts:
            decision = RestartDecision(False, f"all {restarts} allowed are used")
        if self._supervisor.ended_by or not decision.restart:
            was_possible = self.max_restarts and not self._supervisor.ended_by
            self._say_failed(
                ending.report, f" No restart: {decision.reason}." if was_possible else ""
            )
            return False
        news = f"restart {restarts + 1} of {self.max_restarts}: {decision.reason}."
        say(f"{self._name}: {news}")
        self.notifier.restarts(news, ending.report)
        with ignoring(OSError):
            shelve_report(self._run_dir)
        return True

    def _say_failed(self, report: Report | None, refusal: str) -> None:
        if report:
            say(f"{self._name}: {failure_text(self._run_dir, report, refusal)}")
        elif refusal:
            say(f"{self._name}: the job failed.{refusal}")
