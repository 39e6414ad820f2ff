"""Starts a helper on each host of a job, and serves those that share no folder with this one."""

import contextlib
import fcntl
import os
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from ddp_launch.run.command import Command
from ddp_launch.run.placement import short_name
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.peers.helper_link import HELPER
from ddp_watchdog.peers.relay import RELAY, serve_mailbox
from ddp_watchdog.report.phrases import name_hosts
from ddp_watchdog.report.record import Report
from ddp_watchdog.report.storage import save_report
from ddp_watchdog.supervise.channel import PIECE_BYTES, Channel, answer_to
from ddp_watchdog.supervise.outcome import say
from ddp_watchdog.supervise.supervisor import Supervisor, sweep
from ddp_watchdog.system.files import decode, nearest_existing

# Not `-m`, under which a file of the user's could shadow a module.
_PROGRAM = [
    sys.executable,
    "-c",
    "import sys; sys.path = [p for p in sys.path if p]; "
    "from ddp_launch.helper.host import main; main()",
]
START_WITHIN_S = 60.0
_ANSWER_S = 15.0

OnHost = Callable[[str, Sequence[str]], Command]  # runs a program once, on the host of that name


def _save_report(text: str, run_dir: str, shared: bool) -> bool:
    save_report(decode(text, Report), Path(run_dir), shared)
    return True


class Helpers:
    """Each has a launcher of its own, so that the loss of one host ends no other's."""

    def __init__(
        self, supervisor: Supervisor, hosts: Sequence[str], on_host: OnHost, run_dir: Path
    ) -> None:
        self._supervisor, self.run_dir, self._name = supervisor, run_dir, uuid.uuid4().hex
        self._marker = nearest_existing(run_dir) / f".ddp-{self._name}"
        self._channels: dict[str, Channel] = {}
        self._greetings: dict[str, Future[Any]] = {}
        self._warned_of: set[str] = set()
        if not all(map(is_this_host, hosts)):
            with ignoring(OSError):
                self._marker.touch()
        marker = self._marker.name if os.path.exists(self._marker) else ""
        for host in hosts:
            command = Command(_PROGRAM, {}) if is_this_host(host) else on_host(host, _PROGRAM)
            process = supervisor.start(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            assert process.stdin and process.stdout
            with ignoring(OSError):
                fcntl.fcntl(process.stdin, fcntl.F_SETPIPE_SZ, PIECE_BYTES)
            handlers = {"mailbox": serve_mailbox, "report": _save_report}
            channel = self._channels[host] = Channel(process.stdout, process.stdin, handlers)  # type: ignore[arg-type]
            self._greetings[host] = channel.ask("hello", self._name, str(run_dir), marker)

    def wait_for(self, hosts: Collection[str]) -> None:
        """Warns of those whose helper is late, or has failed."""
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
    def hosts(self) -> list[str]:
        """Those whose helper has started, and not gone."""
        started = (h for h, g in self._greetings.items() if g.done() and not g.exception())
        return [host for host in started if not self._channels[host].closed.is_set()]

    def shares_folder(self, host: str) -> bool:
        return bool(self._greetings[host].result()["shares"])

    def files_at_start(self, host: str) -> dict[str, list[int]]:
        return dict(self._greetings[host].result()["files"])

    def variables(self, in_use: Collection[str]) -> dict[str, str]:
        """For ranks on those hosts."""
        apart = any(host in in_use and not self.shares_folder(host) for host in self.hosts)
        return {HELPER: self._name} | ({RELAY: "1"} if apart else {})

    def ask(self, host: str, *request: object) -> Future[Any]:
        return self._channels[host].ask(*request)

    def call(self, host: str, *request: object) -> Any:
        """Raises OSError without an answer."""
        return answer_to(self.ask(host, *request), _ANSWER_S)

    def call_all(self, *request: object) -> dict[str, Any]:
        """The answers that came. A host that gave none in time is not asked again."""
        asked = {host: self.ask(host, *request) for host in self.hosts}
        wait(asked.values(), _ANSWER_S)
        self.drop(host for host, future in asked.items() if not future.done())
        return {h: f.result() for h, f in asked.items() if f.done() and not f.exception()}

    def drop(self, hosts: Iterable[str]) -> None:
        names = set(map(short_name, hosts))
        for host in [host for host in self._greetings if short_name(host) in names]:
            self._channels[host].close()
            self._channels[host].closed.set()

    def close(self) -> None:
        """Then end whatever the job has left on this host."""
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


def is_this_host(host: str) -> bool:
    return short_name(host) in (short_name(socket.gethostname()), "localhost", "127.0.0.1")
