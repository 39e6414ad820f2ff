"""Launches a job, and launches it again for as long as that can help."""

import contextlib
import shlex
import shutil
import sys
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ddp_launch.command import Command, Launcher, Layout, build_command
from ddp_launch.placement import Slots, place
from ddp_launch.restarts import RestartPolicy
from ddp_launch.settings import REROUTE, RESTARTS
from ddp_launch.supervisor import Supervisor
from ddp_watchdog.errors import UsageError
from ddp_watchdog.job_folder import LIVE
from ddp_watchdog.post_mortem import collect_journals, update_report
from ddp_watchdog.report import REPORT_NAME, Report, load_report, shelve_report
from ddp_watchdog.text import render


@dataclass(frozen=True)
class JobSpec:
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


def run_attempts(job: JobSpec, max_restarts: int) -> int:
    """Returns the exit code of the last attempt."""
    supervisor, policy = Supervisor(), RestartPolicy(job.fits_without)
    restarts = 0
    while True:
        variables = {RESTARTS: str(restarts), "DDP_RUN_ID": uuid.uuid4().hex}
        if policy.choice:
            variables[REROUTE] = f"{policy.choice.transport}:{policy.choice.iface}"
        code, report = _attempt(supervisor, job.command(policy.left_out, **variables), job.run_dir)
        status = 128 - code if code < 0 else code
        if supervisor.ended_by:
            return status or 128 + supervisor.ended_by
        if not (code or report) or not max_restarts:
            return status or int(bool(report))
        outlook = policy.after(report, code)
        if not outlook.restart or restarts == max_restarts:
            reason = f"all {max_restarts} allowed are used" if outlook.restart else outlook.reason
            _say(f"ddp run: no restart: {reason}.")
            return status or 1
        restarts += 1
        _say(f"ddp run: restart {restarts} of {max_restarts}: {outlook.reason}.")
        with contextlib.suppress(OSError):
            shelve_report(job.run_dir)


def _attempt(supervisor: Supervisor, command: Command, run_dir: Path) -> tuple[int, Report | None]:
    earlier = _stored_report(run_dir)

    def new_report() -> Report | None:
        report = _stored_report(run_dir)
        return None if report == earlier else report

    code = supervisor.run(command, has_failed=lambda: bool(new_report()))
    with contextlib.suppress(OSError, UsageError):
        collect_journals(run_dir)
        if code and (late := update_report([run_dir])):
            _say(f"\n{render(late)}\n\nFull report: ddp report {shlex.quote(str(run_dir))}")
    if report := new_report():
        # It was kept for hosts that never left. The launcher has ended them, or cannot.
        if report.get("attempt", "").isalnum():
            shutil.rmtree(run_dir / LIVE / report["attempt"], ignore_errors=True)
        with contextlib.suppress(OSError):
            (run_dir / LIVE).rmdir()
    return code, report


def _stored_report(run_dir: Path) -> Report | None:
    with contextlib.suppress(OSError, UsageError):
        # Listed first, because NFS remembers that a name was missing.
        if any(path.name == REPORT_NAME for path in run_dir.iterdir()):
            return load_report(run_dir)
    return None


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
