"""Samples the stacks of ranks and their children from outside."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from dataclasses import replace
from functools import partial
from itertools import takewhile

import msgspec

from ddp_watchdog.model.evidence import Frame, Stack
from ddp_watchdog.model.frames import below_users_code
from ddp_watchdog.model.host_evidence import Sample, Wait
from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.system import native
from ddp_watchdog.system.descriptors import OpenFiles
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.unwinder import NoStack, program_stack, unwind
from ddp_watchdog.system.waits import child_wait, wait_of

_DEADLINE_S, _NATIVE_DEADLINE_S = 2.0, 5.0  # torch has a great many symbols
_MOST_CHILDREN, _MOST_CHILDREN_IF_LATE = 16, 64
_WAITS_FOR_WORKERS = re.compile(
    r"/utils/data/dataloader\.py$|/multiprocessing/(pool|queues|process)\.py$"
)
_IDLE_WORKER = re.compile(r"/multiprocessing/(queues|resource_tracker|forkserver|managers)\.py$")


class _SpiedVariable(msgspec.Struct):
    name: str
    repr: str | None = None


class _SpiedFrame(msgspec.Struct):
    """A frame as py-spy prints it."""

    name: str
    filename: str
    line: int
    locals: list[_SpiedVariable] | None = None


def sample_rank(
    process: Process, native_samples: int = 0, late: bool = False, children: bool = True
) -> Sample:
    """Each native sample pauses the rank for a moment, as does any stack of a compiled rank.

    Of a `late` rank, which is outside MPI, it also finds what it and its children wait for.
    """
    most = _MOST_CHILDREN_IF_LATE if late else _MOST_CHILDREN
    family = process.descendants()[:most] if children else []
    # The waits come first, since a pause interrupts a system call.
    files = OpenFiles()
    waiting = [process, *family] if late else []
    waits = {p.pid: probe(partial(wait_of, p, files), None) for p in waiting}
    sample = _stacks(process, family, native_samples)
    own = waits.pop(process.pid, None)
    return replace(
        sample,
        waits_on=own and (_awaited_worker(sample, family) or own),
        children_wait_on={pid: wait for pid, wait in waits.items() if wait},
    )


def _awaited_worker(sample: Sample, family: list[Process]) -> Wait | None:
    """A rank that waits on a queue of results is waiting for the worker that is not idle."""

    def is_in(pattern: re.Pattern[str], stack: Stack) -> bool:
        return any(pattern.search(frame.file) for frame in below_users_code(stack))

    if not is_in(_WAITS_FOR_WORKERS, sample.stack):
        return None
    stacks = {child: sample.children.get(child.pid, ()) for child in family}
    working = [child for child, stack in stacks.items() if stack and not is_in(_IDLE_WORKER, stack)]
    for child in working:
        if any(frame.function == "_worker_loop" for frame in stacks[child]):
            number = integer_argument(child, "_worker_loop", "worker_id")
            name = "loader worker" if number is None else f"loader worker {number}"
            return Wait("child", f"{name} (pid {child.pid})", child.pid)
    return child_wait(working) if working else None


def _stacks(process: Process, family: list[Process], native_samples: int) -> Sample:
    children: dict[int, Stack] = {child.pid: () for child in family}
    try:
        stack, symbols = _stack(process)
    except NoStack as reason:
        return Sample((), str(reason), children)
    for child in family:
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
        stack,
        children=children,
        native=tuple(native.frames_that_matter(telling)),
        inside_mpi=inside,
        transports=tuple(polled),
    )


def is_python(process: Process) -> bool:
    """A process that we may not inspect counts as Python, so that py-spy says what is wrong."""
    name = os.path.basename(process.program)
    return not name or "python" in name


def _stack(process: Process) -> tuple[Stack, list[str]]:
    """The main thread's stack. For a compiled program, also the symbols that it has called into."""
    if is_python(process):
        return python_stack(process), []
    if "/libpython" in process.read("maps"):  # a program that embeds Python
        with ignoring(NoStack):
            return python_stack(process), []
    frames = unwind(process)[process.pid]
    stack = program_stack(frames, process)
    symbols = [frame.function for frame in frames]
    return stack, symbols[: symbols.index(stack[0].function) or 1] if stack else symbols


def python_stack(process: Process) -> Stack:
    """This never pauses the process, and works on a stopped one. Raises NoStack."""
    # It can fail while the stack changes under it, hence the further tries.
    complaint = ""
    for _ in range(3):
        frames, complaint = _py_spy(process, "--nonblocking")
        if frames:
            # Bare function names, as tracebacks have them.
            return tuple(Frame(f.filename, f.line, f.name.split(".")[-1]) for f in frames)
    raise NoStack(f"py-spy failed ({complaint or 'no Python frames'})")


def integer_argument(process: Process, function: str, name: str) -> int | None:
    """Of a function on the main thread's stack. No other variable is kept."""
    with ignoring(NoStack):
        for frame in _py_spy(process, "--nonblocking", "--locals")[0]:
            for variable in (frame.name == function and frame.locals) or ():
                if variable.name == name and (variable.repr or "").isdecimal():
                    return int(variable.repr or "")
    return None


def _native_symbols(process: Process, compiled: bool) -> list[str]:
    if process.state() not in ("R", "S"):
        return []
    if compiled:
        return probe(lambda: [f.function for f in unwind(process, lines=False)[process.pid]], [])
    symbols = probe(lambda: symbols_below_python(process), list[str]())
    if process.state() == "T":  # a py-spy that failed can leave it so
        process.send(signal.SIGCONT)
    return symbols


def symbols_below_python(process: Process) -> list[str]:
    """The compiled functions that its innermost Python frame has called. Raises NoStack."""
    frames, complaint = _py_spy(process, "--native", deadline_s=_NATIVE_DEADLINE_S)
    if not frames:
        raise NoStack(f"py-spy failed ({complaint or 'no frames'})")
    inner = takewhile(lambda f: not (f.filename.endswith(".py") or f.filename[:1] == "<"), frames)
    return [frame.name for frame in inner]


def _py_spy(
    process: Process, *options: str, deadline_s: float = _DEADLINE_S
) -> tuple[list[_SpiedFrame], str]:
    """The main thread's frames, and py-spy's first complaint."""
    output, complaint = run_py_spy(process, "dump", "--json", *options, deadline_s=deadline_s)
    return _main_thread(output, process.pid), complaint


def run_py_spy(process: Process, *options: str, deadline_s: float) -> tuple[bytes, str]:
    """Return py-spy's output about that process, and its first complaint. Raises NoStack."""
    beside_python = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]
    program = shutil.which("py-spy", path=os.pathsep.join([*os.get_exec_path(), *beside_python]))
    if program is None:
        raise NoStack("py-spy is not installed")
    command = [program, *options, "--pid", str(process.pid)]
    pipe = subprocess.PIPE
    try:
        with subprocess.Popen(command, stdout=pipe, stderr=pipe, start_new_session=True) as spy:
            try:
                output, errors = spy.communicate(timeout=deadline_s)
            except subprocess.TimeoutExpired:
                os.killpg(spy.pid, signal.SIGKILL)  # with whatever a wrapper script started
                raise NoStack(f"py-spy gave no answer in {deadline_s:g} s") from None
    except OSError as error:
        raise NoStack(f"py-spy did not start ({error.strerror})") from None
    return output, errors.decode(errors="replace").strip().split("\n")[0]


def _main_thread(output: bytes, pid: int) -> list[_SpiedFrame]:
    try:
        threads = json.loads(output)
        named = [t for t in threads if t["os_thread_id"] == pid or t["thread_name"] == "MainThread"]
        # Without ptrace py-spy may know neither. The oldest thread, which it lists last, is main.
        return msgspec.convert((named or threads)[-1]["frames"], list[_SpiedFrame])
    except (ValueError, LookupError, TypeError, msgspec.ValidationError):
        return []
