"""Puts the current process under watch as one rank of a job."""

import atexit
import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar

from ddp_watchdog.journal import exit_record
from ddp_watchdog.journal.folder import Identity, JournalFolder
from ddp_watchdog.journal.writer import Channel, Journal
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import stack_of
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.rank import gc_time, tracing
from ddp_watchdog.rank.closing import close_if_last, wait_for_report
from ddp_watchdog.rank.direct_exits import error_behind_exit, uncaught_error, watch_direct_exits
from ddp_watchdog.rank.error_notes import ErrorNotes
from ddp_watchdog.rank.monitor_thread import MonitorThread
from ddp_watchdog.system.exits import hold_exit_pipe
from ddp_watchdog.system.host_facts import listed_variables
from ddp_watchdog.system.processes import Process, wait_until_idle

_TRIES_TO_RECORD = 3
_GLOO_THREAD, _GLOO_DEADLINE_S = "pt_gloo_runloop", 2.0
# Libraries whose threads feed, log or draw, and never call another rank.
_QUIET_THREADS = ("ddp", "tqdm", "multiprocessing", "torch.utils.data", "tensorboard", "wandb")


class Watchdog:
    """Start it before MPI_Init. Where it cannot work, `problem` says why and the job runs on."""

    running: ClassVar["Watchdog | None"] = None  # a process has at most one

    def __init__(self, job: str, identity: Identity) -> None:
        Watchdog.running = self
        self.job, self.identity = job, dataclasses.replace(identity, closes_at_exit=True)
        self.forked = False
        self.problem = ""
        self.intercepts_mpi = False  # the program's own calls of mpi4py are journalled
        self._started = self._closed = False
        self._exit_pipe: int | None = None
        self._tracer = 0
        self._folder: JournalFolder | None = None
        self._monitor: MonitorThread | None = None
        self._error: BaseException | None = None
        # A last collective, for which the ranks may wait as they would in MPI_Finalize.
        self.at_finish: Callable[[], None] | None = None
        self.before_close: list[Callable[[], None]] = []
        try:
            self._open(JournalFolder.for_job(job))
        except OSError as error:
            self.journal, self.problem = Journal(None, identity.size), str(error)
        self._previous_hook, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._on_exit)
        gc_time.start_measuring()
        watch_direct_exits(self._on_direct_exit)
        os.register_at_fork(after_in_child=self._on_fork)

    @classmethod
    def for_mpi(cls, job: str, identity: Identity) -> "Watchdog":
        """Start one, or take over the one that torch.distributed has started for the same job."""
        running = cls.running
        if not running or running.job != job or running.forked:
            return cls(job, identity)
        if not running.intercepts_mpi:
            running.correct(**vars(identity))
        return running

    @functools.cached_property
    def startup_channel(self) -> Channel:
        return self.journal.open_channel("startup")

    @contextlib.contextmanager
    def starting_mpi(self) -> Iterator[None]:
        """Journal the code that runs MPI_Init, which waits for every rank."""
        with self.journal.collective(self.startup_channel, "init"):
            yield

    def _open(self, journals: JournalFolder) -> None:
        files = self._files = journals.files(os.getpid())
        self.journal = Journal(files, self.identity.size)
        exit_record.record_signals(files)
        self._notes = ErrorNotes(files.noted, self.journal)
        if self.identity.launcher_kills_at_once:
            with ignoring(OSError):
                self._exit_pipe = hold_exit_pipe(files.exit_pipe)
        files.save_identity(self.identity)
        self._folder, self._monitor = journals, MonitorThread(journals, self._look_inside)
        self._monitor.start()
        if tracing.is_up_to_the_process():
            self._permit_tracing(files.await_monitor())
            os.environ.update(tracing.tracer_variable(self._tracer))

    def _permit_tracing(self, monitor: int) -> None:
        if monitor not in (0, self._tracer):
            self._tracer = monitor
            if not tracing.has_mpi_started():
                tracing.permit(monitor)

    def _look_inside(self) -> None:
        self._notes.look()
        self.journal.training.note_gc(gc_time.total_s())
        if self._tracer:  # the sentinel may have been started again
            self._permit_tracing(self._files.monitor_pid())
        others = (
            thread for thread in threading.enumerate() if thread is not threading.main_thread()
        )
        homes = (getattr(getattr(t, "_target", None), "__module__", t.__module__) for t in others)
        self.journal.note_threads(all(str(home).startswith(_QUIET_THREADS) for home in homes))

    @property
    def _is_monitored(self) -> bool:
        return bool(self._folder and self._monitor and not self._monitor.has_failed)

    @property
    def scratch(self) -> Path:
        """A folder for this host's ranks, which goes when the job ends."""
        return self._folder.path if self._folder else Path(self.identity.job_folder)

    def correct(self, **facts: Any) -> None:
        """Replace what was guessed before MPI started: fields of `Identity`."""
        facts["closes_at_exit"] = True
        self.identity = dataclasses.replace(self.identity, **facts)
        if self._folder:
            with ignoring(OSError):
                self._files.save_identity(self.identity)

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
        self._error, interruption = error, None
        for _ in range(_TRIES_TO_RECORD if self._is_monitored else 0):
            try:
                _flush_output()
                self._notes.close(error)
                exit_record.record_exception(self._files, error, interruption)
                return True
            except Exception as later:  # as from torch's handler for the death of a loader worker
                interruption = later
        self._folder = None  # no report is coming
        return False

    def _on_exit(self) -> None:
        if self.forked:
            return
        if not (self._error or is_interactive()) and (error := uncaught_error()):
            self._record(error)
        self.close()

    def _on_direct_exit(self, succeeds: bool, error: BaseException | None) -> None:
        if self.forked or self._error:
            return
        if error and not is_interactive():
            self._record(error)
        elif succeeds and self.identity.is_without_mpi:
            # Scripts end so to skip a slow teardown, and only MPI's launchers mind.
            self.journal.mark_finalising()

    def end_child(self, error: BaseException | None) -> None:
        """For a rank that `multiprocessing` started, in place of the two hooks above."""
        if isinstance(error, SystemExit):
            # torch's `spawn` exits in this way once it has saved the traceback for its parent.
            if error.code and error.__context__ and _raised_by_spawn(error):
                self._record(error.__context__)
            elif self._folder:
                self._notes.note_exit(error, error.code)
        elif error:
            self._record(error)
        self.close()

    def note_leaving(self) -> None:
        """The program ends its part in the job. In a `finally`, an error may be the reason."""
        if self._folder and not self.forked:
            self._notes.leave()
        else:
            self.journal.mark_finalising()

    def close(self) -> None:
        """This rank has made its last call that the watchdog should know of."""
        if self._closed:
            return
        self._closed = True
        self.journal.note_exit()
        for action in self.before_close:
            action()
        if self._folder and self._notes.gave_up and not self._error:
            self._record(self._notes.gave_up)
        self.journal.mark_finalising()
        if self.at_finish and not self._error:
            try:
                self.at_finish()
            except Exception as error:  # the other ranks wait for this one
                self._record(error)
        if self.identity.size == 1:
            Process.of(os.getpid()).unlink_mpi_segments()
        if self._error or (self._folder and self._folder.ending_mark.exists()):
            self._leave_after_report(self._error)
        self.journal.note_closed()
        if self._folder and not close_if_last(self._folder, self._started):
            self._leave_after_report(None)
        if self._monitor:
            self._monitor.stop()
        # A thread of Gloo frees a call's tensors after the call has ended. That takes the GIL, and
        # would abort the process if Python had begun to shut down.
        wait_until_idle(_GLOO_THREAD, _GLOO_DEADLINE_S)

    def note_mpi(self, mpi: str, rank: int, size: int) -> None:
        self.correct(mpi=mpi, rank=rank, size=size)
        self.note_start()

    def note_start(self) -> None:
        """The ranks have met, so every rank of this host has its journal."""
        self._started = True
        self.correct(variables=listed_variables())
        if self._is_monitored:
            # A monitor that came after a death could not tell it from the launcher's kills.
            self._files.await_monitor()
        self.correct(start_timeout_s=0.0)

    def lets_wait_time_out(self, waited_s: float) -> bool:
        """Whether the monitor has gathered the evidence about a wait of that age."""
        return bool(self._folder and self._folder.timeout_marked_within(waited_s))

    def handle_sigterm(self, handler: Any) -> None:
        """signal.signal alone would also end the recording of that signal."""
        if self._folder and not self.forked:
            exit_record.handle_sigterm(self._files, handler)

    def record_abort(self, code: int) -> None:
        _flush_output()
        self._on_direct_exit(False, error_behind_exit())
        if self._folder and not (self.forked or self._error):
            with ignoring(OSError):
                exit_record.record_abort(self._files, code)

    def _leave_after_report(self, error: BaseException | None) -> None:
        """Exiting now would have the launcher kill the evidence; MPI_Finalize would hang."""
        _flush_output()
        if journals := self._folder:
            wait_for_report(journals)
            if error and journals.path.exists():
                sys.__excepthook__(type(error), error, error.__traceback__)
                _flush_output()
        if isinstance(error, KeyboardInterrupt):
            os._exit(130)
        os._exit(2 if isinstance(error, UsageError) else 1)

    def _on_fork(self) -> None:
        self.forked = True
        self.journal.let_go()
        if self._exit_pipe is not None:
            with ignoring(OSError):
                os.close(self._exit_pipe)
            self._exit_pipe = None
        exit_record.stop_recording_signals()
        if self._monitor:
            self._monitor.release()
        if self._tracer:  # a child starts with no permission
            tracing.permit(self._tracer)


def _raised_by_spawn(error: BaseException) -> bool:
    return any(f.file.endswith("torch/multiprocessing/spawn.py") for f in stack_of(error)[:2])


def is_interactive() -> bool:
    """Whether a prompt or a notebook runs this process. To have imported one is not enough."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    at_prompt = hasattr(sys, "ps1") and not hasattr(sys.modules["__main__"], "__file__")
    return at_prompt or bool(sys.flags.inspect) or hasattr(shell, "kernel")


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with ignoring(OSError, ValueError, AttributeError):
            stream.flush()
