"""Puts the current process under watch as one rank of a job."""

import atexit
import contextlib
import ctypes
import dataclasses
import os
import socket
import sys
import time
from pathlib import Path
from types import TracebackType
from typing import Any

from ddp_watchdog import last_words
from ddp_watchdog.errors import UsageError
from ddp_watchdog.journal import Journal, read_journal
from ddp_watchdog.keeper import Keeper
from ddp_watchdog.processes import Process
from ddp_watchdog.spool import Identity, Spool

_PR_SET_PTRACER = 0x59616D61
_PR_SET_PTRACER_ANY = ctypes.c_ulong(-1)
_REPORT_DEADLINE_S = 15.0


class Watchdog:
    """Start it before MPI_Init. Where it cannot work, `problem` says why and the job runs on."""

    def __init__(self, job: str, rank: int, size: int, run_dir: Path, timeout_s: float) -> None:
        me = Process.of(os.getpid())
        self._identity = Identity(
            rank, size, socket.gethostname(), me.pid, me.start_ticks, str(run_dir), timeout_s
        )
        self.forked = False
        self.problem = ""
        self._spool: Spool | None = None
        self._keeper: Keeper | None = None
        self._error: BaseException | None = None
        try:
            self._open(Spool.for_job(job))
        except OSError as error:
            self.journal, self.problem = Journal(None), str(error)
        _permit_sampling()
        self._previous_hook, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._on_exit)
        os.register_at_fork(after_in_child=self._on_fork)

    def _open(self, spool: Spool) -> None:
        files = spool.files(os.getpid())
        self.journal = Journal(files.journal)
        last_words.record_signals(files)
        files.introduce(self._identity)
        self._spool, self._keeper = spool, Keeper(spool)
        self._keeper.start()

    def correct(self, **facts: Any) -> None:
        """Replace what was guessed before MPI started: fields of `Identity`."""
        self._identity = dataclasses.replace(self._identity, **facts)
        if self._spool:
            with contextlib.suppress(OSError):
                self._spool.files(os.getpid()).introduce(self._identity)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        # Programs also call the hook just to log. Python sets last_value only for a real one.
        fatal = getattr(sys, "last_value", None) is error and not is_interactive()
        recorded = fatal and not self.forked and self._record(error)
        # The report shows the traceback, once for all ranks.
        if not recorded or self._previous_hook is not sys.__excepthook__:
            self._previous_hook(kind, error, trace)

    def _record(self, error: BaseException) -> bool:
        self._error = error
        _flush_output()
        if self._spool:
            with contextlib.suppress(OSError):
                last_words.record_exception(self._spool.files(os.getpid()), error)
                return True
        self._spool = None  # no report is coming
        return False

    def _on_exit(self) -> None:
        if self.forked:
            return
        replaced = sys.excepthook != self._on_exception and not is_interactive()
        if replaced and not self._error and (error := getattr(sys, "last_value", None)):
            self._record(error)
        self.journal.mark_finalising()
        if self._identity.size == 1:
            Process.of(os.getpid()).unlink_mpi_segments()
        if self._error:
            self._leave_after_report(self._error)
        if self._keeper:
            self._keeper.stop()
        # A scheduler may kill the sentinel with the last rank, so the last rank tidies up.
        if self._spool and _all_finished(self._spool):
            self._spool.remove()

    def _leave_after_report(self, error: BaseException) -> None:
        """Exiting now would have the launcher kill the evidence; MPI_Finalize would hang."""
        _flush_output()
        if spool := self._spool:  # the monitor removes it once the report is out
            deadline = time.monotonic() + _REPORT_DEADLINE_S
            with contextlib.suppress(KeyboardInterrupt):
                while spool.path.exists() and time.monotonic() < deadline:
                    time.sleep(0.02)
            if spool.path.exists():
                sys.__excepthook__(type(error), error, error.__traceback__)
                _flush_output()
        if isinstance(error, KeyboardInterrupt):
            os._exit(130)
        os._exit(2 if isinstance(error, UsageError) else 1)

    def _on_fork(self) -> None:
        self.forked = True
        self.journal.let_go()
        last_words.stop_recording_signals()
        if self._keeper:
            self._keeper.release()
        _permit_sampling()


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def _all_finished(spool: Spool) -> bool:
    for identity in spool.identities():
        files = spool.files(identity.pid)
        journal = read_journal(files.journal)
        if not journal or not journal.finalising or files.exception.exists():
            return False
    return True


def _permit_sampling() -> None:
    """Under Yama only ancestors may read a process. Open it to its owner, as Open MPI does."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, _PR_SET_PTRACER_ANY, 0, 0, 0)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
