"""Runs a launcher, passes signals on to it, and sees that nothing outlives it."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, Protocol

from ddp_watchdog.launch.commands import Command
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.rank.monitor_thread import SENTINEL
from ddp_watchdog.system.processes import Process, terminate

KILLED = 128  # launchers exit with this plus the signal that killed a rank
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_LINGER_S = 20.0  # for a launcher whose job has been reported, or a sentinel that is reporting
_TO_SAVE_S = 25.0  # SLURM kills after 30 s by default
_POLL_S = 0.02
_LOOK_EVERY_S = 0.5
_prctl = ctypes.CDLL(None).prctl


class Attempt(Protocol):
    """What the supervisor asks about the launch that it runs."""

    def has_failed(self) -> bool:
        """Whether the job has a verdict, so that a launcher which stays on is to be ended."""

    def listens(self) -> bool:
        """Whether the ranks would save their state on SIGUSR1, and not die of it."""

    def look(self) -> None:
        """Do any other work. It is called twice a second."""


class Supervisor:
    """Starts commands and follows them.

    In a batch job, a signal first asks the ranks to save, as soon as they listen for that.
    """

    def __init__(self, in_batch_job: bool, signals_group: bool = False) -> None:
        """`signals_group` is for a command that may be a shell, which passes on no signal."""
        self._signals_group = signals_group
        self.ended_by: int | None = None
        self.asked_to_save = False
        self._in_batch_job = in_batch_job
        self._child: subprocess.Popen[bytes] | None = None
        # Orphans become our children, so that we can find them however they detach.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        for number in (*_ENDING, signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, _: FrameType | None) -> None:
        if number in _ENDING:
            self.ended_by = number
        if self._in_batch_job and number in (signal.SIGUSR1, signal.SIGTERM):
            self.asked_to_save = True
        elif self._child and self._child.returncode is None:
            send = os.killpg if self._signals_group and number in _ENDING else os.kill
            with contextlib.suppress(ProcessLookupError):
                send(self._child.pid, signal.SIGTERM if number == signal.SIGQUIT else number)

    def start(self, command: Command, **streams: Any) -> "subprocess.Popen[bytes]":
        try:
            # In a session of its own, it gets a terminal's Ctrl-C once, from us, and not twice.
            return subprocess.Popen(
                command.arguments,
                env=os.environ | command.variables,
                start_new_session=True,
                close_fds=False,  # the user's shell or launcher may have opened some for it
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0),
                **streams,
            )
        except OSError as error:
            raise UsageError(f"Cannot start {command.arguments[0]}: {error.strerror}.") from None

    def follow(
        self, child: "subprocess.Popen[bytes]", attempt: Attempt, notify: Callable[[], None]
    ) -> int:
        """Wait for the launcher to end, and return its exit code. `notify` runs after each look."""
        self._child = child
        if self.ended_by:
            child.terminate()
        deadline, told = None, False
        while child.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_LOOK_EVERY_S)
            attempt.look()
            notify()
            if self._in_batch_job and attempt.listens() and self.asked_to_save and not told:
                told = True
                child.send_signal(signal.SIGUSR1)
            if deadline is None and self._in_batch_job and self.ended_by:
                deadline = time.monotonic() + (_TO_SAVE_S if told else 0)
            elif deadline is None and attempt.has_failed():
                deadline = time.monotonic() + _LINGER_S
            elif deadline and time.monotonic() > deadline:
                if self.ended_by or attempt.has_failed():  # or it has started its ranks again
                    terminate([Process.of(child.pid)], 2.0)
                deadline = None
        return child.returncode


def sweep(variables: Mapping[str, str]) -> None:
    """End those of our descendants that were started with these variables."""

    def left() -> list[Process]:
        family = Process.of(os.getpid()).descendants()
        return [p for p in family if variables.items() <= p.environment().items()]

    deadline = time.monotonic() + _LINGER_S
    while any(map(_is_sentinel, left())) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    terminate(left(), 1.0)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _is_sentinel(process: Process) -> bool:
    runs = process.state() not in (None, "T")
    return runs and SENTINEL in process.command()
