"""Lets a rank record its own end, with no help from a monitor, and reads that record."""

import faulthandler
import functools
import itertools
import os
import re
import signal
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

from ddp_watchdog.journal.folder import RankFiles
from ddp_watchdog.model.errors import CorruptionError, DdpError, MismatchError
from ddp_watchdog.model.evidence import Failure, Frame, Stack
from ddp_watchdog.model.frames import as_stack, is_ours, stack_of
from ddp_watchdog.model.gave_up import how_it_gave_up
from ddp_watchdog.system.files import dataclass_text, write_text

# Asks a rank to dump its stack. No launcher or scheduler uses this signal.
DUMP_SIGNAL = signal.SIGRTMIN + 7
_DUMPED_FRAME = re.compile(r'^ +File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def record_signals(files: RankFiles) -> None:
    """Dump the stack on a fatal signal, on SIGTERM and on request.

    faulthandler does not need the GIL, so this also works while the rank waits inside MPI.
    """
    faulthandler.enable(_descriptor_for(files.fatal_dump))
    faulthandler.register(signal.SIGTERM, _descriptor_for(files.sigterm_dump), chain=True)
    faulthandler.register(DUMP_SIGNAL, _descriptor_for(files.requested_dump))


def handle_sigterm(files: RankFiles, handler: Any) -> None:
    """Install a handler for SIGTERM, and keep the stack dump ahead of it."""
    faulthandler.unregister(signal.SIGTERM)
    signal.signal(signal.SIGTERM, handler)
    faulthandler.register(signal.SIGTERM, _descriptor_for(files.sigterm_dump), chain=True)


@functools.cache
def _descriptor_for(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def stop_recording_signals() -> None:
    """Stop the dumps in a forked child, whose end must not be taken for its parent's."""
    # Unregistering would also throw away a handler that the program has installed since.
    handler = signal.getsignal(signal.SIGTERM)
    faulthandler.disable()
    faulthandler.unregister(DUMP_SIGNAL)
    faulthandler.unregister(signal.SIGTERM)
    if handler is not None:
        signal.signal(signal.SIGTERM, handler)


def record_abort(files: RankFiles, code: int) -> None:
    stack = tuple(itertools.dropwhile(is_ours, as_stack(traceback.walk_stack(None))))
    failure = Failure("exception", f"it called MPI_Abort({code})", stack, at=time.monotonic())
    write_text(files.exception, dataclass_text(failure))


def record_exception(
    files: RankFiles, error: BaseException, interruption: BaseException | None = None
) -> None:
    """Write the error that ends this rank to its exception file.

    `interruption` is what a signal handler raised during an earlier try. It is added to the
    message.
    """
    if _is_mpi_error(error, "ERR_TRUNCATE"):
        # Open MPI may have corrupted the heap, so that the next large allocation aborts. Write a
        # short record first.
        brief = Failure("exception", str(error), stack_of(error), at=time.monotonic())
        os.write(_descriptor_for(files.exception), dataclass_text(brief).encode())
    failure = describe_error("exception", error)
    if interruption:
        failure = replace(failure, message=f"{failure.message}; and then {interruption}".strip())
    if isinstance(error, KeyboardInterrupt):
        failure = replace(failure, kind="interrupt")
    elif _is_network_error(error):
        failure = replace(failure, kind="network")
    elif kind := how_torch_gave_up(error):
        failure = replace(failure, kind=kind)
    elif isinstance(error, MismatchError) and error.culprits:
        failure = replace(
            failure, kind=error._cause, message=str(error), blames=error.culprits, call=error.call
        )
    elif isinstance(error, DdpError):
        failure = replace(failure, kind="refusal", message=str(error))
    write_text(files.exception, dataclass_text(failure))


def describe_error(kind: str, error: BaseException) -> Failure:
    # Find the line with the type and the message. A SyntaxError's indented source comes before it.
    lines = traceback.format_exception_only(error)
    message = next(line for line in lines if not line.startswith(" ")).strip()
    if "\nOriginal Traceback" in message:  # torch wraps the error of a loader worker in this way
        message = f"{message.splitlines()[-1]} (in a loader worker)"
    elif "DataLoader worker" in message and "DataLoader worker" in str(error.__cause__):
        message = f"{type(error).__name__}: {error.__cause__}".strip()  # the cause names the signal
    whole = "".join(traceback.format_exception(error))
    return Failure(kind, message, stack_of(error), whole, time.monotonic())


def _is_network_error(error: BaseException) -> bool:
    """Whether it is corrupted data, or an MPI error that no wrong argument explains."""
    classes = ("ERR_OTHER", "ERR_INTERN", "ERR_UNKNOWN", "ERR_PROC_FAILED", "ERR_PROC_ABORTED")
    return isinstance(error, CorruptionError) or _is_mpi_error(error, *classes)


def how_torch_gave_up(error: BaseException | None) -> str:
    """Return "connection" or "timeout" if torch.distributed gave up on a peer, or else "".

    The errors that caused this one are searched too.
    """
    while error:
        from_torch = type(error).__module__.startswith("torch.distributed")
        if isinstance(error, RuntimeError) and (kind := how_it_gave_up(str(error), from_torch)):
            return kind
        error = error.__cause__
    return ""


def _is_mpi_error(error: Any, *classes: str) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(error, mpi.Exception):
        return False
    return error.error_class in [getattr(mpi, name) for name in classes]


def read_fatal_signal(files: RankFiles) -> Failure | None:
    if not (dump := read_dump(files.fatal_dump)):
        return None
    name = dump.partition("\n")[0].removeprefix("Fatal Python error: ")
    return Failure("signal", name, main_stack(dump))


def read_dump(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def dumped_at(path: Path) -> int | None:
    """Return when the dump was last written, in nanoseconds, or None if there is none."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns if status.st_size else None


def main_stack(dump: str) -> Stack:
    """Parse the main thread's frames from faulthandler's latest dump, which lists it last."""
    threads = dump.partition("Current thread's C stack trace")[0]  # which Python 3.14 adds
    last_thread = threads.rpartition("(most recent call first):")[2]
    found = _DUMPED_FRAME.findall(last_thread)
    return tuple(Frame(file, int(line), function) for file, line, function in found)
