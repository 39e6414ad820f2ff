"""Runs the user's own launch command, once, and tells how it ended."""

import contextlib
import os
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
from ddp_watchdog.launch.settings import WATCH, Settings
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.monitor.post_mortem import close_earlier_attempt
from ddp_watchdog.report.phrases import counted
from ddp_watchdog.report.record import Report
from ddp_watchdog.report.storage import shelved_reports
from ddp_watchdog.supervise.fallback.before_start import BeforeStart
from ddp_watchdog.supervise.fallback.observer import Observer, observers_mailbox
from ddp_watchdog.supervise.fallback.policy import FallbackPolicy
from ddp_watchdog.supervise.fallback.unwatched import Unwatched
from ddp_watchdog.supervise.helpers import Helpers, OnHost
from ddp_watchdog.supervise.outcome import conclude, failure_text, say, stored_report
from ddp_watchdog.supervise.supervisor import KILLED, Supervisor, sweep


def run_watched(command: Command, settings: Settings) -> int:
    """Returns the command's exit status, or 1 if that is 0 in spite of a verdict."""
    run_dir = settings.run_dir.absolute()
    supervisor = Supervisor(in_batch_job=False, signals_group=True)
    with ignoring(OSError):
        close_earlier_attempt(run_dir)
    slurm.note_run_dir(run_dir)  # rank 0 does this too, but only if it can be reached
    earlier = shelved_reports(run_dir)
    had_parent = run_dir.parent.exists()
    hosts, on_host = _other_hosts(command.arguments)
    helpers = Helpers(
        "ddp_watchdog.supervise.helper",
        supervisor=supervisor,
        hosts=hosts,
        on_host=on_host,
        run_dir=run_dir,
    )
    with contextlib.closing(helpers):
        helpers.wait_for(hosts)
        variables = command.variables | (helpers.variables(hosts) if hosts else {})
        command = Command(command.arguments, variables)
        with contextlib.closing(_Watched(command, settings, helpers)) as watched:
            child = supervisor.start(with_forwarding(command))
            watched.start()
            code = supervisor.follow(child, watched)
            watched.finish(failed=bool(code))
        sweep({WATCH: variables[WATCH]})
        if code:
            helpers.fetch_evidence()
    report = conclude(run_dir, failed=bool(code))
    if not had_parent:
        with ignoring(OSError):  # the hosts met there, and left it empty
            run_dir.parent.rmdir()
    shelved = filter(None, (stored_report(p.parent) for p in shelved_reports(run_dir) - earlier))
    if reports := [*shelved]:
        attempts = counted(len(reports), "earlier attempt")
        say(f"ddp watch: {attempts} failed. The reports are in {run_dir / 'attempts'}.")
    if report and (code or not _was_restarted(report)):
        say(f"ddp watch: {failure_text(run_dir, report)}")
    failed = not all(map(_was_restarted, filter(None, [*reports, report])))
    return KILLED - code if code < 0 else code or int(failed)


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


def _was_restarted(report: Report) -> bool:
    """Whether torchrun could start the ranks again, so that its own status tells the outcome."""
    allowed = (host.variables.get("TORCHELASTIC_MAX_RESTARTS", "0") for host in report.hosts)
    return any(number != "0" for number in allowed)


class _Watched:
    """A command that may be a script or restart its ranks, and so may run on after a verdict."""

    def __init__(self, command: Command, settings: Settings, helpers: Helpers) -> None:
        self._command = command
        self._helpers = helpers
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
        """Have each host look for ranks that keep no journal."""
        self._observer.start()
        for host in self._helpers.hosts:
            if not is_this_host(host):
                self._helpers.ask(host, "observe", self._command.variables)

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
