"""A host's helper. It outlives the ranks, and leaves when its input ends.

It keeps the memory that holds the ranks' state, lets standby ranks go, and carries evidence.
"""

import fcntl
import json
import os
import signal
import socket
import threading
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ddp_launch.helper import files
from ddp_launch.helper.slots import Owner, copy_in
from ddp_watchdog.launch.settings import HELPER_NAME
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.peers.helper_link import address_of, is_ours
from ddp_watchdog.supervise.channel import Channel, answer_to
from ddp_watchdog.system.files import nearest_existing
from ddp_watchdog.system.processes import name_this_process

_RELAY_S = 10.0
_MOST_DESCRIPTORS = 253  # the kernel's limit for one message


class Helper:
    """Serves the launching host on its stdio, and this host's processes on a local socket."""

    def __init__(self) -> None:
        self._slots: dict[Owner, list[int]] = {}
        self._decided: defaultdict[str, threading.Event] = defaultdict(threading.Event)
        self._released: set[str] = set()
        self._lock = threading.Lock()
        self._shares = True
        ours = self.hello, self.copies, self.forget, self.decide, self.collect
        handlers = files.HANDLERS | {handler.__name__: handler for handler in ours}
        stdio = open(0, "rb", closefd=False), open(1, "wb", closefd=False)  # noqa: SIM115
        self.channel = Channel(*stdio, handlers)

    def hello(self, name: str, run_dir: str, marker: str) -> dict[str, Any]:
        """Start to listen. `marker` is a file that the launching host has made for us to find."""
        listener = socket.socket(socket.AF_UNIX)
        with ignoring(OSError):  # or the host is listed under two names, and has a helper already
            listener.bind(address_of(name))
            listener.listen(socket.SOMAXCONN)
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        if marker:
            self._shares = False
            with ignoring(OSError):
                self._shares = marker in os.listdir(nearest_existing(Path(run_dir)))
        return {"shares": self._shares, "files": files.listing(run_dir)}

    def copies(self) -> list[dict[str, Any]]:
        with self._lock:
            found = [copy_in(slot, owner) for owner, slots in self._slots.items() for slot in slots]
        return [asdict(copy) for copy in found if copy]

    def forget(self) -> None:
        for owner in list(self._slots):
            self._keep(owner, [])

    def decide(self, attempt: str, release: bool) -> None:
        """Whether the standby ranks of that attempt are to run, or to leave."""
        with self._lock:
            self._released |= {attempt} if release else set()
            self._decided[attempt].set()

    def collect(self, run_dir: str) -> dict[str, tuple[str, bool]]:
        """The evidence that this host's ranks left, if the launching host cannot see it."""
        from ddp_watchdog.monitor.post_mortem import collect_journals, take_evidence  # slow to load

        collect_journals(Path(run_dir))
        return {} if self._shares else take_evidence(Path(run_dir))

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with ignoring(OSError):
                connection = listener.accept()[0]
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with ignoring(OSError, ValueError), connection, connection.makefile() as lines:
            if is_ours(connection):
                descriptors = socket.recv_fds(connection, 1, _MOST_DESCRIPTORS)[1]
                answer = self._answer(descriptors, *json.loads(lines.readline()))
                connection.sendall(f"{json.dumps(answer)}\n".encode())

    def _answer(self, descriptors: list[int], name: str, *arguments: Any) -> Any:
        if name == "relay":
            return answer_to(self.channel.ask(*arguments), _RELAY_S)
        if name == "keep":
            folder, rank, ranks, companions = arguments
            return self._keep(Owner(folder, rank, ranks, tuple(companions)), descriptors)
        with self._lock:
            decided = self._decided[arguments[0]]
        return decided.wait() and arguments[0] in self._released

    def _keep(self, owner: Owner, slots: list[int]) -> None:
        with self._lock:
            for earlier in self._slots.get(owner, ()):
                os.close(earlier)
            self._slots[owner] = slots


def main() -> None:
    # Schedulers signal every process of a job, and we are needed most just after that.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    name_this_process(HELPER_NAME)
    with ignoring(OSError):  # Hydra ends a process whose input pipe is full
        fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, 4 * files.CHUNK_BYTES)
    Helper().channel.closed.wait()
    os._exit(0)  # other threads may be waiting for a file system
