"""Samples the stacks of ranks and their children from outside."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig

from ddp_watchdog.model.evidence import Frame, Stack
from ddp_watchdog.model.host_evidence import Sample
from ddp_watchdog.system import native
from ddp_watchdog.system.processes import Process

_DEADLINE_S = 2.0
_MOST_CHILDREN = 16


class _NoStack(Exception):
    """py-spy gave no stack. The message says why."""

    pass


def sample_rank(process: Process, native_samples: int = 0) -> Sample:
    try:
        stack = _python_stack(process)
    except _NoStack as reason:
        return Sample((), str(reason), {child.pid: () for child in process.descendants()})
    children = {}
    for child in process.descendants()[:_MOST_CHILDREN]:
        try:
            children[child.pid] = _python_stack(child)
        except _NoStack:
            children[child.pid] = ()
    natives: list[list[str]] = []
    while len(natives) < native_samples and (not natives or native.mpi_entry(natives[-1])):
        natives.append(_native_symbols(process))
    if not natives:
        return Sample(stack, "", children)
    entries = set(map(native.mpi_entry, natives))
    polled = native.polled_transports([symbol for symbols in natives for symbol in symbols])
    telling = max(natives, key=lambda symbols: len(native.polled_transports(symbols)))
    inside = entries.pop() if len(entries) == 1 else None
    return Sample(
        stack, "", children, tuple(native.frames_that_matter(telling)), inside, tuple(polled)
    )


def _python_stack(process: Process) -> Stack:
    # Non-blocking never suspends the rank, and works on a stopped one. It can fail while the
    # stack changes under it, hence the further tries.
    complaint = ""
    for _ in range(3):
        stack, complaint = _py_spy(process, "--nonblocking")
        if stack:
            # Bare function names, as tracebacks have them.
            return tuple(Frame(f.file, f.line, f.function.split(".")[-1]) for f in stack)
    raise _NoStack(f"py-spy failed ({complaint or 'no Python frames'})")


def _native_symbols(process: Process) -> list[str]:
    """This pauses the rank for a moment."""
    if process.state() not in ("R", "S"):
        return []
    try:
        stack, _ = _py_spy(process, "--native")
    except _NoStack:
        stack = ()
    if process.state() == "T":  # a py-spy that failed can leave it so
        process.send(signal.SIGCONT)
    symbols = []
    for frame in stack:
        if frame.file.endswith(".py") or frame.file.startswith("<"):
            break
        symbols.append(frame.function)
    return symbols


def _py_spy(process: Process, mode: str) -> tuple[Stack, str]:
    beside_python = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]
    program = shutil.which("py-spy", path=os.pathsep.join([*os.get_exec_path(), *beside_python]))
    if program is None:
        raise _NoStack("py-spy is not installed")
    command = [program, "dump", "--json", mode, "--pid", str(process.pid)]
    pipe = subprocess.PIPE
    try:
        with subprocess.Popen(command, stdout=pipe, stderr=pipe, start_new_session=True) as spy:
            try:
                output, errors = spy.communicate(timeout=_DEADLINE_S)
            except subprocess.TimeoutExpired:
                os.killpg(spy.pid, signal.SIGKILL)  # with whatever a wrapper script started
                raise _NoStack(f"py-spy gave no answer in {_DEADLINE_S:g} s") from None
    except OSError as error:
        raise _NoStack(f"py-spy did not start ({error.strerror})") from None
    return _main_thread(output, process.pid), errors.decode(errors="replace").strip().split("\n")[0]


def _main_thread(output: bytes, pid: int) -> Stack:
    try:
        threads = json.loads(output)
        named = [t for t in threads if t["os_thread_id"] == pid or t["thread_name"] == "MainThread"]
        # Without ptrace py-spy may know neither. The oldest thread, which it lists last, is main.
        frames = (named or threads)[-1]["frames"]
        return tuple(Frame(f["filename"], f["line"], f["name"]) for f in frames)
    except (ValueError, LookupError, TypeError):
        return ()
