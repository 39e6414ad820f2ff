"""The attempts of `ddp run`, with the recovery and the standby that come between them."""

import contextlib
import subprocess
import uuid
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from ddp_launch.run.attempt import Attempt
from ddp_launch.run.fetching import fetch_results
from ddp_launch.run.job import JobSpec
from ddp_launch.run.lost_hosts import Heartbeats, LostHosts, fence_off
from ddp_launch.run.recovery import FALLBACK, find_backups, recover
from ddp_launch.run.standby import Standby, can_stand_by, prelude
from ddp_watchdog.launch import slurm
from ddp_watchdog.launch.commands import Command, on_one_host
from ddp_watchdog.launch.launcher import attempt_prefix
from ddp_watchdog.launch.settings import RESTARTS, RUN_ID
from ddp_watchdog.model.errors import SAVED_AND_STOPPED
from ddp_watchdog.model.run_folder import LIVE
from ddp_watchdog.peers.job_folder import JobFolder
from ddp_watchdog.report.record import Report
from ddp_watchdog.supervise.attempts import Attempts, Ending
from ddp_watchdog.supervise.helpers import Helpers
from ddp_watchdog.supervise.outcome import conclude, say, stored_report
from ddp_watchdog.supervise.restarts import RestartDecision, RestartPolicy, may_recover
from ddp_watchdog.supervise.supervisor import KILLED, Supervisor, sweep
from ddp_watchdog.system.fence import FENCE, marker_prefix


class Run:
    """All the attempts at one job."""

    def __init__(
        self,
        job: JobSpec,
        *,
        max_restarts: int,
        requeue: bool,
        standby: bool,
        notify: str,
        host_timeout_s: float,
    ) -> None:
        self._job = job
        self._requeue = requeue
        self._supervisor = Supervisor(requeue)
        self._policy = RestartPolicy(self._ranks_without)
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
        self._heartbeats = Heartbeats(self._helpers, host_timeout_s)
        self._first_counts: dict[int, list[int]] = {}  # of each host's ranks, by their total
        self._first_host = self._hosts[0]  # of the latest attempt

    def _ranks_without(self, names: Collection[str]) -> int:
        are_known = all(self._helpers.named([name]) for name in names)
        return self._job.ranks_without(self._helpers.named(names)) if are_known else 0

    @property
    def _left_out(self) -> list[str]:
        return self._helpers.named(self._policy.left_out)

    @property
    def _hosts(self) -> list[str]:
        return list(self._job.placed(self._left_out))

    def finish(self) -> int:
        """Run attempts until the job ends, and return the exit code of the last."""
        slurm.note_run_dir(self._job.run_dir)
        if len(self._job.host_names) > 1:
            self._heartbeats.start()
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
        placed = self._job.placed(self._left_out)
        self._first_host = next(iter(placed))
        if (ranks := sum(placed.values())) < self._job.layout.ranks:
            say(f"ddp run: going on with {ranks} of {self._job.layout.ranks} ranks.")
        marks = {RESTARTS: str(restarts), RUN_ID: self._id}
        prefix = attempt_prefix(marks)
        # On one host the launcher has nobody to wait for, and the ranks leave no early sign.
        several = len(placed) > 1 and set(placed) <= set(self._helpers.started)
        self._attempts.input.feed(launcher := self._launch(restarts))
        attempt = Attempt(
            launcher,
            run_dir=run_dir,
            prefix=prefix,
            may_wait_for_hosts=several,
            when_under_way=partial(self._start_standby, restarts + 1),
            lost_hosts=LostHosts(self._helpers, self._heartbeats, placed, prefix),
        )
        self._heartbeats.job_runs = True
        code = supervisor.follow(launcher, attempt, self._attempts.notifier.look)
        self._heartbeats.job_runs = False
        self._attempts.input.stop()
        has_lost_a_host = several and self._heartbeats.has_just_lost_one_of(placed)
        # mpirun may exit with 0 when it loses a host. Once sentinels run, their report shows that.
        code = code or int(has_lost_a_host and not attempt.has_started)
        sweep(marks)
        status = KILLED - code if code < 0 else code
        report = self._conclude(attempt.prefix, failed=code not in (0, SAVED_AND_STOPPED))
        if supervisor.asked_to_save and attempt.listens() and status > KILLED and not report:
            code = status = SAVED_AND_STOPPED  # the launcher killed some as they were leaving
        if code == SAVED_AND_STOPPED or not (code or report):
            if self._requeue and code:
                _requeue()
            return Ending(status or (KILLED + supervisor.ended_by if supervisor.ended_by else 0))

        decision = self._recover(report, code, attempt, has_lost_a_host)
        # After SIGTERM the ranks save too, and then end as cancelled. So they do if a host is lost.
        goes_on = decision.restart and not (supervisor.ended_by or supervisor.asked_to_save)
        goes_on &= restarts < self._attempts.max_restarts
        was_cancelled = report and report.cause == "cancelled" and not goes_on
        if self._requeue and was_cancelled and attempt.listens():
            self._attempts.notifier.look(has_ended=True)  # now, since a requeue ends us too
            _requeue()
        return Ending(status, report, decision)

    def _recover(
        self, report: Report | None, code: int, attempt: Attempt, has_lost_a_host: bool
    ) -> RestartDecision:
        """Choose the next attempt's hosts, and save for them what the ranks have left in memory."""
        helpers = self._helpers
        backups = find_backups(helpers) if may_recover(report) else []
        reached = tuple(backup.step for backup in backups)
        decision = self._policy.after(report, code, reached, is_killed=has_lost_a_host)
        if has_lost_a_host and may_recover(report) and attempt.listens() and not backups:
            say(f"ddp run: no memory holds the state any more, {FALLBACK}.")
        while True:
            answering = helpers.hosts
            gone = [host for host in helpers.started if host not in answering]
            silent = [host for host in gone if self._heartbeats.is_silent(host)]
            decision = self._policy.without(silent, decision, may_live=False)
            decision = self._policy.without(self._worth_leaving(gone, report), decision)
            for backup in backups:
                recover(helpers, backup, self._hosts)
            if helpers.hosts == answering:
                break
            backups = backups and find_backups(helpers)  # a further host was lost meanwhile
        helpers.call_all("forget")
        unreachable = report.blamed if report and report.cause == "unreachable" else []
        lost = {*silent, *helpers.named(rank.host for rank in unreachable)}
        if lost := lost | set(gone) & set(self._left_out):
            fence_off(helpers, sorted(lost))
            for folder in self._job.run_dir.glob(f"{LIVE}/{attempt.prefix}*"):
                JobFolder(folder).remove()
        return decision

    def _worth_leaving(self, gone: list[str], report: Report | None) -> list[str]:
        """A host that gave evidence has lost only its helper, which is not worth fewer ranks."""
        heard = self._helpers.named(host.name for host in report.hosts) if report else []
        left_out = self._left_out
        is_free = self._job.ranks_without([*left_out, *gone]) == self._job.ranks_without(left_out)
        return [host for host in gone if is_free or host not in heard]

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
        if len(job.host_names) > 1:
            variables[FENCE] = marker_prefix(job.run_dir, self._helpers.name)
        counts = list(job.placed(self._left_out).values())
        first_counts = self._first_counts.setdefault(sum(counts), counts)
        return job.command(self._left_out, first_counts, **variables)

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
