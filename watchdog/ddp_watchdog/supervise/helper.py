"""A host's helper: a process that outlives the ranks, and leaves when its input ends.

It carries evidence to the launching host, and reads ranks that keep no journal. `ddp run` adds
further jobs in a subclass.
"""

import fcntl
import json
import os
import signal
import socket
import threading
from pathlib import Path
from typing import Any

from ddp_watchdog.launch.settings import HELPER_NAME, resolve_settings
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.peers.helper_link import address_of, is_ours
from ddp_watchdog.supervise.channel import Channel, Handlers, answer_to
from ddp_watchdog.system.files import nearest_existing
from ddp_watchdog.system.processes import name_this_process

_RELAY_S = 10.0
_MOST_DESCRIPTORS = 253  # the kernel's limit for one message
_INPUT_BYTES = 1 << 20


class Helper:
    """Serves the launching host on its stdio, and this host's processes on a local socket."""

    def __init__(self) -> None:
        self._shares_folder = True

    def handlers(self) -> Handlers:
        """Return the methods that the launching host may call, by name."""
        return {"hello": self.hello, "collect": self.collect, "observe": self.observe}

    def serve(self) -> None:
        """Answer calls until the launching host closes our input, and then exit."""
        # Schedulers signal every process of a job, and we are needed most just after that.
        for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            signal.signal(signal.Signals[name], signal.SIG_IGN)
        name_this_process(HELPER_NAME)
        with ignoring(OSError):  # Hydra ends a process whose input pipe is full
            fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, _INPUT_BYTES)
        stdio = open(0, "rb", closefd=False), open(1, "wb", closefd=False)  # noqa: SIM115
        self._channel = Channel(*stdio, self.handlers())
        self._channel.closed.wait()
        os._exit(0)  # other threads may be waiting for a file system

    def hello(self, name: str, run_dir: str, marker: str) -> dict[str, Any]:
        """Start to listen, and say whether this host sees the launching host's run folder.

        `marker` is a file that the launching host has made there for us to find.
        """
        listener = socket.socket(socket.AF_UNIX)
        with ignoring(OSError):  # or the host is listed under two names, and has a helper already
            listener.bind(address_of(name))
            listener.listen(socket.SOMAXCONN)
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        if marker:
            self._shares_folder = False
            with ignoring(OSError):
                self._shares_folder = marker in os.listdir(nearest_existing(Path(run_dir)))
        return {"shares": self._shares_folder, "hostname": socket.gethostname()}

    def collect(self, run_dir: str) -> dict[str, tuple[str, bool]]:
        """Return the evidence that this host's ranks left, if the launching host cannot see it."""
        from ddp_watchdog.monitor.post_mortem import collect_journals, take_evidence  # slow to load

        collect_journals(Path(run_dir))
        return {} if self._shares_folder else take_evidence(Path(run_dir))

    def observe(self, variables: dict[str, str]) -> None:
        """Begin to look for ranks without a journal, among those that get these variables."""
        from ddp_watchdog.supervise.fallback.observer import Observer  # slow to load

        os.environ.update(variables)
        Observer(resolve_settings(), variables, in_helper=True).start()

    def answer_rank(self, descriptors: list[int], name: str, *arguments: Any) -> Any:
        """Answer a process of this host, which may have sent some open files along."""
        if name != "relay":
            raise ValueError(f"no such request: {name}")
        return answer_to(self._channel.ask(*arguments), _RELAY_S)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with ignoring(OSError):
                connection, _ = listener.accept()
                threading.Thread(target=self._serve_rank, args=[connection], daemon=True).start()

    def _serve_rank(self, connection: socket.socket) -> None:
        with ignoring(OSError, ValueError), connection, connection.makefile() as lines:
            if is_ours(connection):
                _, descriptors, _, _ = socket.recv_fds(connection, 1, _MOST_DESCRIPTORS)
                answer = self.answer_rank(descriptors, *json.loads(lines.readline()))
                connection.sendall(f"{json.dumps(answer)}\n".encode())


if __name__ == "__main__":
    Helper().serve()
