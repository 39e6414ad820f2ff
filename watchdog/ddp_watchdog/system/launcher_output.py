"""Writes to mpirun's own stderr. After a death, mpirun stops passing on what the ranks print."""

import ctypes
import os
import stat
import time
from pathlib import Path

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.processes import Process

_SYS_PIDFD_GETFD = 438
_UNTIL_IT_EXITS_S = 5.0


class LauncherOutput:
    """Open it while the launcher lives. It can be written after the launcher has gone."""

    def __init__(self, launcher: Process) -> None:
        self._launcher, self._descriptor, self._would_be_overwritten = launcher, -1, False
        with ignoring(OSError):
            pidfd = launcher.open_pidfd()
            self._descriptor = ctypes.CDLL(None).syscall(_SYS_PIDFD_GETFD, pidfd, 2, 0)
            os.close(pidfd)
        if self._descriptor < 0:  # that takes the right to trace it, and this does not
            with ignoring(OSError):
                flags = os.O_WRONLY | os.O_APPEND | os.O_NOCTTY
                self._descriptor = os.open(f"/proc/{launcher.pid}/fd/2", flags)
                # A file that is opened again has a position of its own.
                theirs = int(Path(f"/proc/{launcher.pid}/fdinfo/2").read_text().split()[3], 8)
                is_file = stat.S_ISREG(os.fstat(self._descriptor).st_mode)
                self._would_be_overwritten = is_file and not theirs & os.O_APPEND

    def write(self, text: str) -> bool:
        if self._would_be_overwritten:  # so write last
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # it waits for the rank's pipe to close
            deadline = time.monotonic() + _UNTIL_IT_EXITS_S
            while self._launcher.state() and time.monotonic() < deadline:
                time.sleep(0.001)
        with (
            ignoring(OSError, ValueError),
            open(self._descriptor, "wb", 0, closefd=False) as output,
        ):
            return bool(output.write(f"{text}\n".encode(errors="replace")))
        return False
