"""The watchdog thread of a rank: it sees to it that the host always has one monitor."""

import fcntl
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.monitor.loop import run_monitor
from ddp_watchdog.system.processes import name_this_process

_CHECK_EVERY_S = 0.5
_NAME = "ddp-watchdog"


class MonitorThread:
    """Whoever holds the journal folder's lock is the monitor. A sentinel inherits the lock."""

    def __init__(self, journals: JournalFolder, look_inside: Callable[[], None]) -> None:
        """`look_inside` notes what cannot be seen from outside the process."""
        self._folder, self._look_inside = journals, look_inside
        self._stopping = threading.Event()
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
                    with ignoring(Exception):  # the next turn tries again
                        run_monitor(self._folder)
                self.release()
            if self._stopping.wait(_CHECK_EVERY_S):
                return
            with ignoring(Exception):
                self._look_inside()
            self._claim()

    def _claim(self) -> None:
        """If the host has no monitor, take the lock and try to start a sentinel with it."""
        try:
            self._lock = os.open(self._folder.monitor_lock, os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.release()
            return
        self._sentinel = None
        search_path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
        with ignoring(OSError):
            self._sentinel = subprocess.Popen(
                [sys.executable, "-m", "ddp_watchdog.monitor.sentinel", str(self._folder.path)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))},
                cwd="/",  # so that no file of the user's shadows a module
                stdin=subprocess.DEVNULL,
                # It keeps stderr, to print the report after the last rank has died.
                stdout=subprocess.DEVNULL,
                pass_fds=[self._lock],
                start_new_session=True,
            )
