"""Launches a job, and launches it again for as long as that can help."""

import itertools
import time
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ddp_launch import slurm
from ddp_launch.launcher import attempt_prefix
from ddp_launch.run.command import Command, Launcher, Layout, build_command
from ddp_launch.run.outcome import conclude, failure_text, say, stored_report
from ddp_launch.run.placement import Slots, place
from ddp_launch.run.restarts import KILLED, RestartPolicy
from ddp_launch.run.supervisor import Supervisor
from ddp_launch.settings import REROUTE, RESTARTS, RUN_ID
from ddp_launch.stopping import is_listening
from ddp_watchdog.model.errors import SAVED_AND_STOPPED, UsageError
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.peers.job_folder import LIVE
from ddp_watchdog.report.record import Report
from ddp_watchdog.report.storage import shelve_report

_START_WITHIN_S = 60.0


@dataclass(frozen=True)
class JobSpec:
    """All that `ddp run` needs to build the command of each attempt."""

    launcher: Launcher
    layout: Layout  # without hosts
    hosts: list[Slots]
    per_host: int | None
    variables: dict[str, str]
    program: Sequence[str]
    run_dir: Path

    def command(self, left_out: Collection[str] = (), **variables: str) -> Command:
        names = [slots.host for slots in self.hosts if _short(slots.host) in map(_short, left_out)]
        hosts = place(self.layout.ranks, self.hosts, self.per_host, names) if self.hosts else {}
        layout = replace(self.layout, hosts=hosts)
        return build_command(self.launcher, layout, self.variables | variables, self.program)

    def fits_without(self, left_out: Collection[str]) -> bool:
        known = {_short(slots.host) for slots in self.hosts}
        try:
            return known.issuperset(map(_short, left_out)) and bool(self.command(left_out))
        except UsageError:
            return False


def _short(host: str) -> str:
    """A launcher and a host may disagree about its domain."""
    name = host.rpartition("@")[2]
    return name if name.replace(".", "").isdecimal() else name.partition(".")[0]


def run_attempts(job: JobSpec, max_restarts: int, requeue: bool) -> int:
    """Returns the exit code of the last attempt."""
    supervisor, policy = Supervisor(requeue), RestartPolicy(job.fits_without)
    run_id = uuid.uuid4().hex
    slurm.note_run_dir(job.run_dir)
    for restarts in itertools.count():
        variables = {RESTARTS: str(restarts), RUN_ID: run_id}
        if policy.choice:
            variables[REROUTE] = f"{policy.choice.transport}:{policy.choice.iface}"
        attempt = _Attempt(job, attempt_prefix(variables))
        code = supervisor.run(job.command(policy.left_out, **variables), attempt)
        status = KILLED - code if code < 0 else code
        report = attempt.conclude(failed=code not in (0, SAVED_AND_STOPPED), skip=policy.left_out)
        if supervisor.asked_to_save and attempt.listens() and status > KILLED and not report:
            code = status = SAVED_AND_STOPPED  # the launcher killed some as they were leaving
        # After SIGTERM the ranks save too, and then end as cancelled.
        preempted = report and report.cause == "cancelled" and attempt.listens()
        if requeue and (code == SAVED_AND_STOPPED or preempted):
            _requeue()
        if supervisor.ended_by:
            return status or KILLED + supervisor.ended_by
        if not (code or report) or code == SAVED_AND_STOPPED:
            return status
        outlook = policy.after(report, code)
        if not outlook.restart or restarts == max_restarts:
            reason = f"all {max_restarts} allowed are used" if outlook.restart else outlook.reason
            _say_failed(job.run_dir, report, f" No restart: {reason}." if max_restarts else "")
            break
        say(f"ddp run: restart {restarts + 1} of {max_restarts}: {outlook.reason}.")
        with ignoring(OSError):
            shelve_report(job.run_dir)
    return status or 1


def _requeue() -> None:
    if slurm.is_running():
        say(f"ddp run: requeueing job {slurm.job_id()}, to resume from its checkpoint.")
        if problem := slurm.requeue():
            say(f"ddp run: SLURM refused ({problem}). Submit it again, with the same run folder.")


def _say_failed(run_dir: Path, report: Report | None, refusal: str) -> None:
    if report:
        say(f"ddp run: {failure_text(run_dir, report, refusal)}")
    elif refusal:
        say(f"ddp run: the job failed.{refusal}")


class _Attempt:
    """One launch of a job, as its run folder shows it."""

    def __init__(self, job: JobSpec, prefix: str) -> None:
        self._job, self._run_dir = job, job.run_dir
        self._prefix = prefix
        self._listened = False
        # On one host the launcher has nobody to wait for, and the ranks leave no early sign.
        several = len(job.hosts) > 1 and job.layout.ranks > (job.per_host or 1)
        self._warn_at = time.monotonic() + _START_WITHIN_S if several else None

    def warn_unless_started(self) -> None:
        """Until a rank has started, no watchdog could tell of a launcher that hangs."""
        if self._warn_at is None:
            return
        if any(self._run_dir.glob(f"{LIVE}/{self._prefix}*")):
            self._warn_at = None
        elif time.monotonic() > self._warn_at:
            self._warn_at = None
            say(
                f"ddp run: warning: after {_START_WITHIN_S:g} s, no rank has shown itself in "
                f"{self._run_dir}, so nothing watches this job yet.\n"
                "The launcher may be waiting for a host: see that each answers it, and that no "
                "firewall is in the way. Or the program is slow to reach ddp.init()."
            )

    def listens(self) -> bool:
        """Whether its ranks have ever been ready to save on a signal."""
        self._listened = self._listened or is_listening(self._run_dir, self._prefix)
        return self._listened

    def has_failed(self) -> bool:
        return bool(stored_report(self._run_dir, self._prefix))

    def conclude(self, failed: bool, skip: Collection[str]) -> Report | None:
        report = stored_report(self._run_dir, self._prefix)
        if report and report.cause == "unreachable":
            skip = [*skip, *(rank.host for rank in report.blamed)]
        nodes = [s.host for s in self._job.hosts if _short(s.host) not in map(_short, skip)]
        return conclude(self._run_dir, failed, nodes, self._prefix)
