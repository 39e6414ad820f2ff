"""The attempts of `ddp run`, with the recovery and the standby that come between them."""

import contextlib
import subprocess
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ddp_launch.run.fetching import fetch_results
from ddp_launch.run.job import JobSpec
from ddp_launch.run.recovery import find_backups, recover
from ddp_launch.run.standby import Standby, can_stand_by, prelude
from ddp_launch.stopping import is_listening
from ddp_watchdog.launch import slurm
from ddp_watchdog.launch.commands import Command, on_one_host
from ddp_watchdog.launch.launcher import attempt_prefix
from ddp_watchdog.launch.settings import RESTARTS, RUN_ID
from ddp_watchdog.model.errors import SAVED_AND_STOPPED
from ddp_watchdog.model.run_folder import LIVE
from ddp_watchdog.report.record import Report
from ddp_watchdog.supervise.attempts import Attempts, Ending
from ddp_watchdog.supervise.helpers import START_WITHIN_S, Helpers
from ddp_watchdog.supervise.outcome import conclude, say, stored_report
from ddp_watchdog.supervise.restarts import RestartPolicy, may_recover
from ddp_watchdog.supervise.supervisor import KILLED, Supervisor, sweep

_UNDER_WAY_AFTER_S = 8.0  # assumed, for a program that never reports that it has started


class Run:
    """All the attempts at one job."""

    def __init__(
        self, job: JobSpec, *, max_restarts: int, requeue: bool, standby: bool, notify: str
    ) -> None:
        self._job = job
        self._requeue = requeue
        self._supervisor = Supervisor(requeue)
        self._policy = RestartPolicy(job.fits_without)
        self._id = uuid.uuid4().hex
        self._attempts = Attempts("ddp run", self._supervisor, job.run_dir, max_restarts, notify)
        self._standby_job = None
        if standby and max_restarts and can_stand_by(job.program):
            self._job = replace(job, prelude=prelude(waits=False))
            self._standby_job = replace(job, prelude=prelude(waits=True))
        self._standby: Standby | None = None
        on_host = partial(on_one_host, job.launcher, job.layout.launcher_arguments)
        self._helpers = Helpers(
            "ddp_launch.helper.host",
            supervisor=self._supervisor,
            hosts=job.host_names,
            on_host=on_host,
            run_dir=job.run_dir,
        )
        self._first_host = self._hosts[0]  # of the latest attempt

    @property
    def _hosts(self) -> list[str]:
        return self._job.hosts_in_use(self._policy.left_out)

    def finish(self) -> int:
        """Run attempts until the job ends, and return the exit code of the last."""
        slurm.note_run_dir(self._job.run_dir)
        with contextlib.closing(self._helpers):
            try:
                status = self._attempts.run(self._attempt)
            finally:
                self._dismiss_standby()
            fetched = fetch_results(self._helpers, self._first_host)
        return status or int(not fetched)

    def _attempt(self, restarts: int) -> Ending:
        """Run one attempt, and if it fails, save what its ranks have left in memory."""
        supervisor = self._supervisor
        run_dir = self._job.run_dir
        self._helpers.wait_for(self._hosts)
        if supervisor.ended_by:
            return Ending(KILLED + supervisor.ended_by)
        self._first_host = self._hosts[0]
        marks = {RESTARTS: str(restarts), RUN_ID: self._id}
        # On one host the launcher has nobody to wait for, and the ranks leave no early sign.
        with_helper = set(self._hosts) & set(self._helpers.hosts)
        several = len(with_helper) == len(self._hosts) > 1
        when_under_way = partial(self._start_standby, restarts + 1)
        attempt = _Attempt(run_dir, attempt_prefix(marks), several, when_under_way)
        self._attempts.input.feed(launcher := self._launch(restarts))
        code = supervisor.follow(launcher, attempt, self._attempts.notifier.look)
        self._attempts.input.stop()
        sweep(marks)
        status = KILLED - code if code < 0 else code
        report = self._conclude(attempt.prefix, failed=code not in (0, SAVED_AND_STOPPED))
        if supervisor.asked_to_save and attempt.listens() and status > KILLED and not report:
            code = status = SAVED_AND_STOPPED  # the launcher killed some as they were leaving
        if code == SAVED_AND_STOPPED or not (code or report):
            if self._requeue and code:
                _requeue()
            return Ending(status or (KILLED + supervisor.ended_by if supervisor.ended_by else 0))

        backups = find_backups(self._helpers) if may_recover(report) else []
        decision = self._policy.after(report, code, tuple(backup.step for backup in backups))
        decision = self._policy.without(with_helper - set(self._helpers.hosts), decision)
        for backup in backups:
            recover(self._helpers, backup, self._hosts[0])
        self._helpers.call_all("forget")
        # After SIGTERM the ranks save too, and then end as cancelled.
        if self._requeue and report and report.cause == "cancelled" and attempt.listens():
            self._attempts.notifier.look(has_ended=True)  # now, since a requeue ends us too
            _requeue()
        return Ending(status, report, decision)

    def _conclude(self, prefix: str, failed: bool) -> Report | None:
        report = stored_report(self._job.run_dir, prefix)
        if report and report.cause == "unreachable":
            self._helpers.drop(rank.host for rank in report.blamed)
        if failed:
            self._helpers.fetch_evidence()
        return conclude(self._job.run_dir, failed, prefix)

    def _command(self, job: JobSpec, restarts: int) -> Command:
        variables = {RESTARTS: str(restarts), RUN_ID: self._id}
        variables |= self._policy.variables
        if slurm.job_id():  # or a step would wait for the CPUs of the standby's
            variables["SLURM_OVERLAP"] = "1"
        variables |= self._helpers.variables(self._hosts)
        return job.command(self._policy.left_out, **variables)

    def _launch(self, restarts: int) -> "subprocess.Popen[bytes]":
        standby = self._standby
        wanted = self._standby_command(restarts)
        if standby and standby.process.poll() is None and standby.command == wanted:
            self._standby = None
            standby.release()
            return standby.process
        self._dismiss_standby()
        stdin = subprocess.PIPE if self._attempts.input.repeats else None
        return self._supervisor.start(self._command(self._job, restarts), stdin=stdin)

    def _standby_command(self, restarts: int) -> Command | None:
        have_helpers = set(self._hosts) <= set(self._helpers.hosts)
        possible = have_helpers and restarts <= self._attempts.max_restarts
        return (
            self._command(self._standby_job, restarts) if self._standby_job and possible else None
        )

    def _start_standby(self, restarts: int) -> None:
        if not self._supervisor.ended_by and (command := self._standby_command(restarts)):
            self._standby = Standby(self._supervisor, self._helpers, command)

    def _dismiss_standby(self) -> None:
        standby = self._standby
        self._standby = None
        if standby:
            standby.dismiss()


def _requeue() -> None:
    if slurm.is_running():
        say(f"ddp run: requeueing job {slurm.job_id()}, to resume from its checkpoint.")
        if problem := slurm.requeue():
            say(f"ddp run: SLURM refused ({problem}). Submit it again, with the same run folder.")


class _Attempt:
    """One launch of a job, as its run folder shows it."""

    def __init__(
        self,
        run_dir: Path,
        prefix: str,
        may_wait_for_hosts: bool,
        when_under_way: Callable[[], None],
    ) -> None:
        """`when_under_way` runs after the job's start, for work that would slow that down."""
        self._run_dir = run_dir
        self.prefix = prefix
        self._started = time.monotonic()
        self._may_wait_for_hosts = may_wait_for_hosts
        self._listened = False
        self._when_under_way: Callable[[], None] | None = when_under_way

    def look(self) -> None:
        """Check on the launch. The supervisor calls this while it waits."""
        age_s = time.monotonic() - self._started
        if self._when_under_way and (self.listens() or age_s > _UNDER_WAY_AFTER_S):
            action = self._when_under_way
            self._when_under_way = None
            action()
        # Until a rank has started, no watchdog could tell of a launcher that hangs.
        if self._may_wait_for_hosts and any(self._run_dir.glob(f"{LIVE}/{self.prefix}*")):
            self._may_wait_for_hosts = False
        elif self._may_wait_for_hosts and age_s > START_WITHIN_S:
            self._may_wait_for_hosts = False
            say(
                f"ddp run: warning: after {START_WITHIN_S:g} s, no rank has shown itself in "
                f"{self._run_dir}, so nothing watches this job yet.\n"
                "The launcher may be waiting for a host: see that each answers it, and that no "
                "firewall is in the way. Or the program is slow to reach ddp.init()."
            )

    def listens(self) -> bool:
        """Whether its ranks have ever been ready to save on a signal."""
        self._listened = self._listened or is_listening(self._run_dir, self.prefix)
        return self._listened

    def has_failed(self) -> bool:
        return bool(stored_report(self._run_dir, self.prefix))
