"""Notes the errors that Python has not printed as fatal, since they may be why a job then hangs.

They are an exception that the main thread is handling, one that ended another thread, and a
`sys.exit` with an error code, after which MPI_Finalize would wait for the other ranks.
"""

import functools
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from ddp_watchdog.journal.exit_record import describe_error, how_torch_gave_up
from ddp_watchdog.journal.writer import Journal
from ddp_watchdog.model.errors import SAVED_AND_STOPPED, MismatchError
from ddp_watchdog.model.evidence import Failure
from ddp_watchdog.model.frames import as_stack, is_ours, stack_of
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.rank.patching import replace_attribute
from ddp_watchdog.system.files import dataclass_text, write_text
from ddp_watchdog.system.main_thread import frame_of, handled_by_main

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
_KINDS = ("exit", "handling", "thread", "lingering")


class ErrorNotes:
    """Keeps one note in a file: of the first of `_KINDS` for which there is one."""

    def __init__(self, path: Path, journal: Journal) -> None:
        self._journal = journal
        self._path, self._pid, self._lock = path, os.getpid(), threading.RLock()
        self._notes: dict[str, Failure | None] = dict.fromkeys(_KINDS)
        self._handled: object = None  # not the error itself, whose frames may hold much memory
        self._closed = False
        self.gave_up: BaseException | None = None  # a lost peer's error, which led to an exit
        self._previous_hook, threading.excepthook = threading.excepthook, self._on_thread_error
        self._watch_exit_code()

    def look(self) -> None:
        """Note what the main thread is handling now. Any thread may call it."""
        with self._lock:
            if not self._journal.finalising:  # or the note that `leave` made stands
                began = time.monotonic()
                self._note_handled_error("handling")
                self._journal.note_look(began)
            if getattr(threading, "_SHUTTING_DOWN", False):
                self._note_lingering_thread()

    def _note_lingering_thread(self) -> None:
        """The program has returned, and Python waits for each thread that is not a daemon."""
        self._journal.note_exit()
        main, note = threading.main_thread(), None
        for thread in threading.enumerate():
            if not (note or thread.daemon or thread is main) and (frame := frame_of(thread)):
                note = Failure("lingering", thread.name, as_stack(traceback.walk_stack(frame)))
        self._save("lingering", note)

    def leave(self) -> None:
        """Mark the rank as finalising, and note the error that it is handling at that moment."""
        with self._lock:
            with ignoring(Exception):
                self._note_handled_error("leaving")
            self._journal.mark_finalising()

    def close(self, fatal: BaseException) -> None:
        """A mismatch that was raised in a finally block must not hide what led there."""
        with self._lock:
            self._closed = True
            earlier = _behind_any_mismatch(fatal) if _is_mismatch(fatal) else None
            self._save("handling", _describe("leaving", earlier))

    def _note_handled_error(self, kind: str) -> None:
        if self._closed:
            return
        error = _behind_any_mismatch(handled_by_main())
        # An id alone is not enough, since the next error often gets the memory of the last.
        identity = error and (id(error), type(error), stack_of(error)[:1])
        note = self._notes["handling"]
        if identity != self._handled:
            self._handled, note = identity, _describe(kind, error)
        self._save("handling", note and replace(note, kind=kind))

    def _on_thread_error(self, arguments: Any) -> None:
        self._save("thread", _describe("thread", _behind_any_mismatch(arguments.exc_value)))
        self._previous_hook(arguments)

    def _watch_exit_code(self) -> None:
        """No exit handler is told the code. But to exit, Python reads it from the exception."""
        slot: Any = vars(SystemExit)["code"]

        def read(error: SystemExit) -> Any:
            if sys._getframe().f_back is None:  # it is the interpreter that asks
                with ignoring(Exception):
                    self.note_exit(error, slot.__get__(error))
            return slot.__get__(error)

        replace_attribute(SystemExit, "code", property(read, slot.__set__, slot.__delete__))
        if sys.version_info < (3, 12):  # where sys.exit makes no exception object

            @functools.wraps(sys.exit)
            def exit_with(status: object = None, /) -> None:
                raise SystemExit() if status is None else SystemExit(status)

            sys.exit = exit_with  # type: ignore[assignment]

    def note_exit(self, error: SystemExit, code: object) -> None:
        if code in (None, 0, SAVED_AND_STOPPED) or _answers_a_signal(error):
            return
        if how_torch_gave_up(error.__context__):
            self.gave_up = error.__context__
            return
        failure = describe_error("exit", error)
        stack = failure.stack[1:] if failure.stack and is_ours(failure.stack[0]) else failure.stack
        message = f"code {code}" if isinstance(code, int) else f'the message "{code}"'
        self._save("exit", replace(failure, message=message, stack=stack))

    def _save(self, kind: str, failure: Failure | None) -> None:
        if os.getpid() != self._pid or failure == self._notes[kind]:
            return
        with self._lock, ignoring(OSError):
            self._notes[kind] = failure
            if first := next(filter(None, self._notes.values()), None):
                write_text(self._path, dataclass_text(first))
            else:
                self._path.unlink()


def _describe(kind: str, error: BaseException | None) -> Failure | None:
    return describe_error(kind, error) if error else None


def _is_mismatch(error: BaseException | None) -> bool:
    return isinstance(error, MismatchError) and bool(error.culprits)


def _behind_any_mismatch(error: BaseException | None) -> BaseException | None:
    """None also for exceptions that are no errors, such as the end of an iterator."""
    while error and _is_mismatch(error):
        error = error.__context__
    if isinstance(error, SystemExit):
        return error if error.code else None
    is_error = isinstance(error, Exception) and not isinstance(error, StopIteration)
    return error if error and is_error and not _is_handled_by_an_import(error) else None


def _is_handled_by_an_import(error: BaseException) -> bool:
    """Python's import system catches errors all the time, even inside a call that imports late."""
    trace = error.__traceback__
    return bool(trace and trace.tb_frame.f_code.co_filename.startswith("<frozen importlib"))


def _answers_a_signal(error: SystemExit) -> bool:
    """A job that is cancelled may leave by sys.exit, in a handler or after Ctrl-C."""
    in_handler = any(is_signal_handler(f) for f, _ in traceback.walk_tb(error.__traceback__))
    by_code = error.args[:1] in [(128 + number,) for number in _STOP_SIGNALS]
    return in_handler or by_code or isinstance(error.__context__, KeyboardInterrupt)


def is_signal_handler(frame: FrameType) -> bool:
    """Whether it is the program's handler of a signal that asks it to stop."""
    return any(
        frame.f_code is getattr(signal.getsignal(n), "__code__", None) for n in _STOP_SIGNALS
    )
