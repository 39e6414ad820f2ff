"""Starts a helper on each host of a job, and serves those that share no folder with this one."""

import contextlib
import fcntl
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from ddp_watchdog.launch.commands import Command
from ddp_watchdog.launch.hosts import is_this_host, short_name
from ddp_watchdog.launch.own_python import own_python_command
from ddp_watchdog.model.finding import Finding
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.peers.helper_link import HELPER
from ddp_watchdog.peers.relay import RELAY, serve_mailbox
from ddp_watchdog.report.findings import save_finding
from ddp_watchdog.report.phrases import name_hosts
from ddp_watchdog.report.record import Report
from ddp_watchdog.report.storage import save_report
from ddp_watchdog.supervise.channel import PIECE_BYTES, Channel, answer_to
from ddp_watchdog.supervise.outcome import say
from ddp_watchdog.supervise.supervisor import Supervisor, sweep
from ddp_watchdog.system.files import nearest_existing, write_text
from ddp_watchdog.system.records import decode

START_WITHIN_S = 60.0
_ANSWER_S = 15.0

OnHost = Callable[[str, Sequence[str]], Command]  # runs a program once, on the host of that name


def _save_finding(text: str, run_dir: str, shared: bool) -> bool:
    save_finding(decode(text, Finding), Path(run_dir), shared)
    return True


def _save_report(text: str, run_dir: str, shared: bool) -> bool:
    save_report(decode(text, Report), Path(run_dir), shared)
    return True


class Helpers:
    """The helpers of all hosts.

    Each has a launcher of its own, so that the loss of one host ends no other host's helper.
    """

    def __init__(
        self,
        module: str,
        *,
        supervisor: Supervisor,
        hosts: Sequence[str],
        on_host: OnHost,
        run_dir: Path,
    ) -> None:
        """Start that module on each host."""
        self.run_dir = run_dir
        self._supervisor = supervisor
        self.name = uuid.uuid4().hex
        self._marker = nearest_existing(run_dir) / f".ddp-{self.name}"
        self._channels: dict[str, Channel] = {}
        self._greetings: dict[str, Future[Any]] = {}
        self._warned_of: set[str] = set()
        if not all(map(is_this_host, hosts)):
            with ignoring(OSError):
                self._marker.touch()
        marker = self._marker.name if os.path.exists(self._marker) else ""
        program = own_python_command(module)
        for host in hosts:
            command = Command(program, {}) if is_this_host(host) else on_host(host, program)
            process = supervisor.start(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            assert process.stdin and process.stdout
            with ignoring(OSError):
                fcntl.fcntl(process.stdin, fcntl.F_SETPIPE_SZ, PIECE_BYTES)
            handlers = {"mailbox": serve_mailbox, "report": _save_report, "finding": _save_finding}
            channel = self._channels[host] = Channel(process.stdout, process.stdin, handlers)  # type: ignore[arg-type]
            self._greetings[host] = channel.ask("hello", self.name, str(run_dir), marker)

    def wait_for(self, hosts: Collection[str]) -> None:
        """Wait until those hosts have answered, and warn of any that are late or have failed."""
        greetings = [self._greetings[host] for host in hosts]
        deadline = time.monotonic() + START_WITHIN_S
        while wait(greetings, 0.2).not_done and time.monotonic() < deadline:
            if self._supervisor.ended_by:
                return
        if all(greeting.done() for greeting in self._greetings.values()):
            self._unmark()
        if missing := sorted(set(hosts) - set(self.hosts) - self._warned_of):
            self._warned_of.update(missing)
            say(
                f"ddp: warning: no helper answers on {name_hosts(missing)}. Without one, a failure "
                "loses the steps since the last checkpoint, and a verdict needs a shared run "
                f"folder.\nThe launcher may be waiting for a host, or it lacks {sys.executable}."
            )

    @property
    def started(self) -> list[str]:
        """List the hosts whose helper has ever answered."""
        return [host for host, g in self._greetings.items() if g.done() and not g.exception()]

    @property
    def hosts(self) -> list[str]:
        """List the hosts whose helper has started, and has not gone."""
        return [host for host in self.started if not self._channels[host].closed.is_set()]

    def hostname(self, host: str) -> str:
        """Return what the host calls itself, as reports do. The user may have given an address."""
        greeting = self._greetings[host]
        return (
            greeting.result()["hostname"] if greeting.done() and not greeting.exception() else host
        )

    def named(self, names: Iterable[str]) -> list[str]:
        """List the hosts that go by any of these names."""
        short = set(map(short_name, names))
        return [h for h in self._greetings if {short_name(h), short_name(self.hostname(h))} & short]

    def shares_folder(self, host: str) -> bool:
        return bool(self._greetings[host].result()["shares"])

    def files_at_start(self, host: str) -> dict[str, list[int]]:
        return dict(self._greetings[host].result()["files"])

    def variables(self, in_use: Collection[str]) -> dict[str, str]:
        """Return the variables that lead ranks on those hosts to their helpers."""
        apart = any(host in in_use and not self.shares_folder(host) for host in self.hosts)
        return {HELPER: self.name} | ({RELAY: "1"} if apart else {})

    def ask(self, host: str, *request: object) -> Future[Any]:
        return self._channels[host].ask(*request)

    def call(self, host: str, *request: object) -> Any:
        """Call one helper and wait. Raises OSError if no answer comes."""
        return answer_to(self.ask(host, *request), _ANSWER_S)

    def call_all(self, *request: object) -> dict[str, Any]:
        """Call all helpers, and return their answers. A host that is silent is not asked again."""
        asked = {host: self.ask(host, *request) for host in self.hosts}
        wait(asked.values(), _ANSWER_S)
        self.drop(host for host, future in asked.items() if not future.done())
        return {h: f.result() for h, f in asked.items() if f.done() and not f.exception()}

    def fetch_evidence(self) -> None:
        """Gather the journals of a failed attempt, whose sentinels SLURM may have killed."""
        for taken in self.call_all("collect", str(self.run_dir)).values():
            for name, (text, shared) in taken.items():
                if not (path := self.run_dir / name).exists():
                    with ignoring(OSError):
                        path.parent.mkdir(parents=True, exist_ok=True)
                        write_text(path, text, shared)

    def drop(self, hosts: Iterable[str]) -> None:
        for host in self.named(hosts):
            self._channels[host].abandon()

    def close(self) -> None:
        """Let the helpers go, and then end whatever the job has left on this host."""
        self._unmark()
        leaving = [self._channels[host] for host in self.hosts]
        for channel in self._channels.values():
            channel.close()
        deadline = time.monotonic() + 2.0
        for channel in leaving:  # a launcher that is killed leaves its files behind
            channel.closed.wait(max(deadline - time.monotonic(), 0))
        sweep({})

    def _unmark(self) -> None:
        with contextlib.suppress(OSError):
            self._marker.unlink()
