"""Runs the user's `--notify` command, so that it can neither harm the job nor hold it up."""

import os
import select
import signal
import subprocess
import sys
import tempfile
import time

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.supervise.outcome import say

_LIMIT_S = 60.0
_AT_THE_END_S = 5.0
_FOR_ORDER_S = 1.0
# The shell reports a failure, since a sweep for orphans may take the exit status before we can.
_SCRIPT = 'sh -c "$1" || echo "ddp: warning: the --notify command failed with code $?." >&2'


class NotifyCommand:
    """Each event gets a process of its own, in the background."""

    def __init__(self, command: str) -> None:
        self._command = command
        self._started: list[tuple[subprocess.Popen[bytes], float]] = []
        # All the command's processes inherit this pipe, so it closes when the last has gone. That
        # includes the child in which a program such as `mail` does its work.
        self._all_gone, self._inherited = os.pipe()

    def start(self, text: str) -> None:
        """Run the command with this on its standard input."""
        try:
            # A file cannot fill up and block us, as a pipe does if the command never reads it.
            with tempfile.TemporaryFile("w+") as event:
                event.write(text)
                event.seek(0)
                process = subprocess.Popen(
                    ["/bin/sh", "-c", _SCRIPT, "sh", self._command],
                    stdin=event,
                    stdout=sys.stderr,  # the standard output is the job's
                    pass_fds=[self._inherited],
                    start_new_session=True,
                )
            self._started.append((process, time.monotonic()))
        except OSError as error:
            say(f"ddp: warning: the --notify command could not be started: {error.strerror}.")

    def let_the_latest_finish(self) -> None:
        """Wait for a moment, so that a quick command gets two events in their order."""
        for process, _ in self._started[-1:]:
            with ignoring(subprocess.TimeoutExpired):
                process.wait(_FOR_ORDER_S)

    def end_overdue(self, limit_s: float = _LIMIT_S) -> None:
        running = [(process, at) for process, at in self._started if process.poll() is None]
        self._started = [(p, at) for p, at in running if time.monotonic() - at < limit_s]
        for process, at in set(running) - set(self._started):
            with ignoring(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            seconds = time.monotonic() - at
            say(f"ddp: warning: the --notify command was ended, unfinished after {seconds:.0f} s.")

    def close(self) -> None:
        """Give the commands a few seconds, and then end those that still run."""
        os.close(self._inherited)
        (pipe := select.poll()).register(self._all_gone, select.POLLHUP)
        if not pipe.poll(1000 * _AT_THE_END_S):
            self.end_overdue(limit_s=0.0)
        os.close(self._all_gone)
