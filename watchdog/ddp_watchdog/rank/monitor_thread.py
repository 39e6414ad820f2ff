"""The watchdog thread of a rank, which starts the host's monitor whenever there is none."""

import fcntl
import importlib
import os
import subprocess
import threading
from collections.abc import Callable

from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.launch.own_python import own_python_command
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.processes import name_this_process

_CHECK_EVERY_S = 0.5
_NAME = "ddp-watchdog"
SENTINEL = "ddp_watchdog.monitor.sentinel"


class MonitorThread:
    """Whoever holds the journal folder's lock is the monitor. A sentinel inherits the lock."""

    def __init__(self, journals: JournalFolder, look_inside: Callable[[], None]) -> None:
        """`look_inside` notes what cannot be seen from outside the process."""
        self._folder, self._look_inside = journals, look_inside
        self._stopping = threading.Event()
        self.has_failed = False  # the host cannot have a monitor
        self._lock: int | None = None
        self._sentinel: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self._claim()  # here rather than in the thread, so that it comes before MPI_Init
        threading.Thread(target=self._keep, name=_NAME, daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)

    def _keep(self) -> None:
        name_this_process(_NAME)  # so that what it writes does not pass for the program's output
        while True:
            if self._lock is not None:
                if self._sentinel is None or self._sentinel.wait() != 0:
                    self._monitor_in_this_thread()
                self.release()
            if self.has_failed or self._stopping.wait(_CHECK_EVERY_S):
                return
            with ignoring(Exception):
                self._look_inside()
            self._claim()

    def _monitor_in_this_thread(self) -> None:
        """Stand in for a sentinel that cannot start, if this environment has our dependencies."""
        try:
            loop = importlib.import_module("ddp_watchdog.monitor.loop")
        except Exception:
            self.has_failed = True
            return
        with ignoring(Exception):  # the next turn tries again
            loop.run_monitor(self._folder)

    def _claim(self) -> None:
        """If the host has no monitor, take the lock and try to start a sentinel with it."""
        try:
            self._lock = os.open(self._folder.monitor_lock, os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.release()
            return
        self._sentinel = None
        with ignoring(OSError):
            self._sentinel = subprocess.Popen(
                own_python_command(SENTINEL, self._folder.path),
                cwd="/",
                stdin=subprocess.DEVNULL,
                # It keeps stderr, to print the report after the last rank has died.
                stdout=subprocess.DEVNULL,
                pass_fds=[self._lock],
                start_new_session=True,
            )
