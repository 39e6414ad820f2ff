"""Runs the user's own launch command, and tells how each attempt ended."""

import contextlib
import os
import subprocess
import time
from collections.abc import Sequence
from functools import partial

from ddp_watchdog.launch import slurm
from ddp_watchdog.launch.commands import (
    Command,
    Launcher,
    family_of,
    is_mpirun,
    on_one_host,
    with_forwarding,
)
from ddp_watchdog.launch.hosts import hosts_named_in, is_this_host
from ddp_watchdog.launch.settings import RESTARTS, WATCH, Settings
from ddp_watchdog.model.errors import SAVED_AND_STOPPED
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.run_folder import ATTEMPTS
from ddp_watchdog.report.phrases import counted
from ddp_watchdog.report.storage import shelves
from ddp_watchdog.supervise.attempts import Attempts, Ending
from ddp_watchdog.supervise.fallback.before_start import BeforeStart
from ddp_watchdog.supervise.fallback.observer import Observer, observers_mailbox
from ddp_watchdog.supervise.fallback.policy import FallbackPolicy
from ddp_watchdog.supervise.fallback.unwatched import Unwatched
from ddp_watchdog.supervise.helpers import Helpers, OnHost
from ddp_watchdog.supervise.outcome import (
    conclude,
    say,
    stored_report,
    torchrun_may_restart,
)
from ddp_watchdog.supervise.restarts import RestartPolicy
from ddp_watchdog.supervise.supervisor import KILLED, Supervisor, sweep


class Watch:
    """All the attempts at one command."""

    def __init__(
        self, command: Command, settings: Settings, max_restarts: int, notify: str
    ) -> None:
        self._command = command
        self._settings = settings
        self._run_dir = run_dir = settings.run_dir.absolute()
        self._supervisor = Supervisor(in_batch_job=False, signals_group=True)
        self._attempts = Attempts("ddp watch", self._supervisor, run_dir, max_restarts, notify)
        self._policy = RestartPolicy(ranks_without=lambda hosts: 0)  # the command names them
        self._had_parent = run_dir.parent.exists()
        slurm.note_run_dir(run_dir)  # rank 0 does this too, but only if it can be reached
        self._hosts, on_host = _other_hosts(command.arguments)
        self._helpers = Helpers(
            "ddp_watchdog.supervise.helper",
            supervisor=self._supervisor,
            hosts=self._hosts,
            on_host=on_host,
            run_dir=run_dir,
        )

    def finish(self) -> int:
        """Return the command's last exit status, or 1 if that is 0 in spite of a verdict."""
        with contextlib.closing(self._helpers):
            self._helpers.wait_for(self._hosts)
            for host in self._helpers.hosts:
                if not is_this_host(host):  # it is to look for ranks that keep no journal
                    self._helpers.ask(host, "observe", self._command_for(0).variables)
            status = self._attempts.run(self._attempt)
        if not self._had_parent:
            with ignoring(OSError):  # the hosts met there, and left it empty
                self._run_dir.parent.rmdir()
        return status

    def _command_for(self, restarts: int) -> Command:
        variables = dict(self._command.variables)
        # If we never restart, the count of a `ddp watch` or `ddp run` around us still holds.
        if self._attempts.max_restarts or RESTARTS not in os.environ:
            variables[RESTARTS] = str(restarts)
        variables |= self._policy.variables
        if self._hosts:
            variables |= self._helpers.variables(self._hosts)
        return Command(self._command.arguments, variables)

    def _attempt(self, restarts: int) -> Ending:
        earlier = shelves(self._run_dir)
        code = self._launch(self._command_for(restarts))
        status = KILLED - code if code < 0 else code
        report = conclude(self._run_dir, failed=bool(code))
        shelved = [stored_report(shelf) for shelf in shelves(self._run_dir) if shelf not in earlier]
        reports = [*filter(None, shelved)]
        if reports:
            attempts = counted(len(reports), "earlier attempt")
            say(f"ddp watch: {attempts} failed. The reports are in {self._run_dir / ATTEMPTS}.")
        if code and reports and not report and self._attempts.max_restarts:
            report = reports[-1]  # another host's `ddp watch` has begun the restart already
        if report and (code or not torchrun_may_restart(report)):
            return Ending(status, report, self._policy.after(report, code))
        if code and code != SAVED_AND_STOPPED:
            return Ending(status, None, self._policy.after(None, code))
        return Ending(status or int(not all(map(torchrun_may_restart, reports))))

    def _launch(self, command: Command) -> int:
        """Run the command, end all that it leaves behind, and return its exit code."""
        job_input = self._attempts.input
        with contextlib.closing(_Watched(command, self._settings, self._helpers)) as watched:
            stdin = subprocess.PIPE if job_input.repeats else None
            child = self._supervisor.start(with_forwarding(command), stdin=stdin)
            job_input.feed(child)
            watched.start()
            code = self._supervisor.follow(child, watched, self._attempts.notifier.look)
            watched.finish(failed=bool(code))
        sweep({WATCH: command.variables[WATCH]})
        if code:
            self._helpers.fetch_evidence()
        return code


def _other_hosts(words: Sequence[str]) -> tuple[list[str], OnHost]:
    """List the hosts that need a helper, with a function that starts a program on one.

    They are those of the allocation, or those that the command names. A job that stays on this
    host needs none.
    """
    launcher, hosts = None, []
    if slurm.job_id():
        if "SLURM_STEP_NUM_TASKS" not in os.environ:  # or each node has a `ddp watch` of its own
            hosts = list(slurm.allocated_nodes())
    elif is_mpirun(words[0]) and (named := hosts_named_in(words)):
        launcher = Launcher(words[0], family_of(words[0]))
        hosts = named if launcher.family else []
    return [] if all(map(is_this_host, hosts)) else hosts, partial(on_one_host, launcher, words)


class _Watched:
    """A command that may be a script or restart its ranks, and so may run on after a verdict."""

    def __init__(self, command: Command, settings: Settings, helpers: Helpers) -> None:
        self._run_dir = settings.run_dir.absolute()
        self._started = time.monotonic()
        timeout_s = max(settings.hang_timeout_s, settings.start_timeout_s)
        self._unwatched = Unwatched(command, bool(helpers.hosts), timeout_s, say)
        self._before_start = BeforeStart(settings, command.variables)
        self._observer = Observer(settings, command.variables, in_helper=False)
        self._fallback = FallbackPolicy(
            settings,
            observer=self._observer,
            mailbox=observers_mailbox(settings),
            has_helpers=bool(helpers.hosts),
            say=say,
            say_no_journal=self._unwatched.say_no_journal,
        )

    def start(self) -> None:
        """Begin to look on this host for ranks that keep no journal."""
        self._observer.start()

    def has_failed(self) -> bool:
        """It counts only where a launcher would wait for a host that is frozen, or has left."""
        report = stored_report(self._run_dir)
        left = report and report.cause == "exited" and len(report.hosts) > 1
        return bool(report and (left or report.cause == "unreachable"))

    def listens(self) -> bool:
        return False

    def look(self) -> None:
        age_s = time.monotonic() - self._started
        with ignoring(Exception):
            self._unwatched.look(age_s, self._before_start.has_ranks or bool(self._observer.latest))
            if not self._unwatched.is_watched:
                self._before_start.look(age_s)
        with ignoring(Exception):
            self._fallback.look(age_s)

    def finish(self, failed: bool) -> None:
        self._unwatched.finish(failed)

    def close(self) -> None:
        self._fallback.close()
        self._unwatched.close()
