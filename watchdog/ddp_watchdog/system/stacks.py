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
from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.system import native
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.unwinder import NoStack, program_stack, unwind

_DEADLINE_S = 2.0
_MOST_CHILDREN = 16


def sample_rank(process: Process, native_samples: int = 0) -> Sample:
    """Each native sample pauses the rank for a moment, as does any stack of a compiled rank."""
    family = process.descendants()
    try:
        stack, symbols = _stack(process)
    except NoStack as reason:
        return Sample((), str(reason), {child.pid: () for child in family})
    children: dict[int, Stack] = {}
    for child in family[:_MOST_CHILDREN]:
        children[child.pid] = ()
        # The stack of a tool that the rank has started, such as curl, would tell nothing.
        if is_python(child) or child.program == process.program:
            with ignoring(NoStack):
                children[child.pid] = _stack(child)[0]
    natives = [symbols] if symbols else []
    while len(natives) < native_samples and (not natives or native.mpi_entry(natives[-1])):
        natives.append(_native_symbols(process, compiled=bool(symbols)))
    if not natives:
        return Sample(stack, "", children)
    entries = set(map(native.mpi_entry, natives))
    polled = native.polled_transports([symbol for symbols in natives for symbol in symbols])
    telling = max(natives, key=lambda symbols: len(native.polled_transports(symbols)))
    inside = entries.pop() if len(entries) == 1 and native_samples else None
    return Sample(
        stack, "", children, tuple(native.frames_that_matter(telling)), inside, tuple(polled)
    )


def is_python(process: Process) -> bool:
    """A process that we may not inspect counts as Python, so that py-spy says what is wrong."""
    name = os.path.basename(process.program)
    return not name or "python" in name


def _stack(process: Process) -> tuple[Stack, list[str]]:
    """The main thread's stack. For a compiled program, also the symbols that it has called into."""
    if is_python(process):
        return _python_stack(process), []
    if "/libpython" in process.read("maps"):  # a program that embeds Python
        with ignoring(NoStack):
            return _python_stack(process), []
    frames = unwind(process)[process.pid]
    stack = program_stack(frames, process)
    symbols = [frame.function for frame in frames]
    return stack, symbols[: symbols.index(stack[0].function) or 1] if stack else symbols


def _python_stack(process: Process) -> Stack:
    # Non-blocking never suspends the rank, and works on a stopped one. It can fail while the
    # stack changes under it, hence the further tries.
    complaint = ""
    for _ in range(3):
        stack, complaint = _py_spy(process, "--nonblocking")
        if stack:
            # Bare function names, as tracebacks have them.
            return tuple(Frame(f.file, f.line, f.function.split(".")[-1]) for f in stack)
    raise NoStack(f"py-spy failed ({complaint or 'no Python frames'})")


def _native_symbols(process: Process, compiled: bool) -> list[str]:
    if process.state() not in ("R", "S"):
        return []
    if compiled:
        return probe(lambda: [f.function for f in unwind(process, lines=False)[process.pid]], [])
    try:
        stack, _ = _py_spy(process, "--native")
    except NoStack:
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
        raise NoStack("py-spy is not installed")
    command = [program, "dump", "--json", mode, "--pid", str(process.pid)]
    pipe = subprocess.PIPE
    try:
        with subprocess.Popen(command, stdout=pipe, stderr=pipe, start_new_session=True) as spy:
            try:
                output, errors = spy.communicate(timeout=_DEADLINE_S)
            except subprocess.TimeoutExpired:
                os.killpg(spy.pid, signal.SIGKILL)  # with whatever a wrapper script started
                raise NoStack(f"py-spy gave no answer in {_DEADLINE_S:g} s") from None
    except OSError as error:
        raise NoStack(f"py-spy did not start ({error.strerror})") from None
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
