"""The stacks of compiled code, from `eu-stack` or `gdb`. Either pauses the process for a moment."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ddp_watchdog.model.evidence import Frame, Stack
from ddp_watchdog.system import native
from ddp_watchdog.system.processes import Process

_DEADLINE_S = 6.0
_MOST_FRAMES = 128
# Without these, gdb would run scripts that it finds, and wait for symbols from the network.
_GDB_SETTINGS = (
    *("auto-load off", "debuginfod enabled off", "width 0", "filename-display absolute"),
    *("print frame-arguments none", "print frame-info location-and-address"),
)
_THREAD = re.compile(r"TID (\d+):|Thread \d+ .*?(?:LWP|process) (\d+)")
_EU_FRAME = re.compile(r"#\d+ +0x\w+ ?(?P<function>.*?) ?(?:- (?P<module>[/\[].*))?")
_EU_SOURCE = re.compile(r" {4}(?P<file>.+?):(?P<line>\d+)(?::\d+)?")
_GDB_FRAME = re.compile(
    r"#\d+ +(?:(?P<address>0x\w+) in )?(?P<function>.+?) \([^()]*\)"
    r"(?: at (?P<file>.+):(?P<line>\d+)| from .*)?"
)
# What every program runs on, wherever it is installed. A fault is not to be looked for there.
_RUNTIME_LIBRARIES = (
    r"c|m|mvec|dl|rt|util|pthread|resolv|anl|nss_\w+",
    r"(std)?c\+\+(abi)?|gcc_s|atomic|unwind|[gi]?omp\d*|(a|t|ub)san",
    r"gfortran|quadmath|ifcore\w*|ifport|imf|intlc|svml|flang\w*",
    r"python3|ffi",
    r"mpi\w*|open-\w+|mca_\w+|oshmem|pmi[x2]?|prrte|hwloc|numa|event(_\w+)?",
    r"uc[cmpst](_\w+)?|hcoll|sharp\w*|fabric|\w+-fi|psm2?|ibverbs|rdmacm|mlx\d|efa|cxi|xpmem",
    r"cuda\w*|nvidia|[nr]ccl|amdhip64|hsa",
)
_RUNTIME = re.compile(
    r"^\[|/mpi-ddp/[^.]*\.so|/lib-dynload/|/python[\d.]*t?$"
    rf"|/(ld-|ld64\.|mca_|lib({'|'.join(_RUNTIME_LIBRARIES)})[.-])[^/]*$"
)
_START = re.compile(r"_start|__libc_start_\w+")
_MPI_LIBRARY = re.compile(r"/libmpi(ch|_\w+)?\.so")
_SYSTEM_LIBRARY = re.compile(r"(/usr)?/lib\w*/.*\.so(\.\d+)*")


class NoStack(Exception):
    """A stack could not be read. The message says why."""


class NativeFrame(NamedTuple):
    """One frame of compiled code. Without debug symbols it has no file and no line."""

    function: str
    module: str = ""  # the path of the program or library
    file: str = ""
    line: int = 0


def unwind(
    process: Process, all_threads: bool = False, lines: bool = True
) -> dict[int, list[NativeFrame]]:
    """Each thread's frames, innermost first. The main thread's id is the pid."""
    # A thread in the kernel would not pause, and one that is traced has a debugger already.
    states = {thread: process.thread_state(thread) for thread in process.threads()}
    all_threads = all_threads and "D" not in states.values()
    if states.get(process.pid, "D") in ("D", "t") or not process.state():
        raise NoStack("it cannot be paused to read its stack")
    if program := shutil.which("eu-stack"):
        options = ["-m", f"-n{_MOST_FRAMES}"]
        if not all_threads:
            options.append("-1")
        if lines:
            options += ["-s", "-i"]
        output, complaint = _run([program, *options, "-p", str(process.pid)], process)
        stacks = parse_eu_stack(output)
    elif program := shutil.which("gdb"):
        options = ["-nx", "-batch"]
        options += [word for setting in _GDB_SETTINGS for word in ("-iex", f"set {setting}")]
        options += ["-ex", f"thread apply {'all' if all_threads else 1} bt {_MOST_FRAMES}"]
        output, complaint = _run([program, *options, "-p", str(process.pid)], process)
        stacks = parse_gdb(output, [(m.start, m.end, m.path) for m in process.mappings()])
    else:
        raise NoStack("neither eu-stack (of elfutils) nor gdb is installed")
    if not stacks.get(process.pid):
        raise NoStack(f"{os.path.basename(program)} failed ({complaint or 'no frames'})")
    return stacks


def program_stack(frames: Sequence[NativeFrame], process: Process) -> Stack:
    """From the program's innermost frame to `main`. A frame with no line names its module."""
    entries = [
        index
        for index, frame in enumerate(frames)
        if native.mpi_entry([frame.function]) or _MPI_LIBRARY.search(frame.module)
    ]
    outside = frames[entries[-1] + 1 :] if entries else frames
    # In a stripped program, the frame that starts libc has no name by which to know it.
    started = takewhile(lambda f: not _START.fullmatch(f.function), outside)
    own = [frame for frame in started if frame.module and not _RUNTIME.search(frame.module)]
    return tuple(
        Frame(_located(frame.file, frame.module, process), frame.line, frame.function)
        if frame.line and has_users_lines(frame.module)
        else Frame(frame.module, 0, frame.function)
        for frame in own or outside or frames
    )


def has_users_lines(module: str) -> bool:
    """A system's library may have lines too, which must not be taken for the user's own."""
    return not (_RUNTIME.search(module) or _SYSTEM_LIBRARY.fullmatch(module))


def _located(file: str, module: str, process: Process) -> str:
    """A relative path starts at the folder of the build, which eu-stack does not give."""
    folders = [*Path(module).parents, Path(os.path.realpath(f"/proc/{process.pid}/cwd"))]
    paths = (os.path.normpath(folder / file) for folder in folders)
    return next(filter(os.path.isfile, paths), file)


def parse_eu_stack(output: str) -> dict[int, list[NativeFrame]]:
    stacks: dict[int, list[NativeFrame]] = {}
    frames: list[NativeFrame] = []
    for text in output.splitlines():
        if thread := _THREAD.match(text):
            frames = stacks[int(thread[1])] = []
        elif frame := _EU_FRAME.fullmatch(text):
            frames.append(NativeFrame(bare_name(frame["function"]), frame["module"] or ""))
        elif frames and (source := _EU_SOURCE.fullmatch(text)):
            frames[-1] = frames[-1]._replace(file=source["file"], line=int(source["line"]))
    return stacks


def parse_gdb(output: str, modules: Sequence[tuple[int, int, str]]) -> dict[int, list[NativeFrame]]:
    """`modules` has the start, the end and the path of each mapping."""
    stacks: dict[int, list[NativeFrame]] = {}
    frames: list[NativeFrame] = []
    module = ""
    for text in output.splitlines():
        if thread := _THREAD.match(text):
            frames, module = stacks.setdefault(int(thread[2]), []), ""
        elif frame := _GDB_FRAME.fullmatch(text):
            if frame["address"]:  # a frame with none had the one before it inlined into it
                address = int(frame["address"], 16)
                module = next((path for start, end, path in modules if start <= address < end), "")
            source = frame["file"] or "", int(frame["line"] or 0)
            frames.append(NativeFrame(bare_name(frame["function"]), module, *source))
    return stacks


def bare_name(symbol: str) -> str:
    """Without a version, and without C++'s template arguments, parameters and return type."""
    name, count = symbol.partition("@")[0].replace("(anonymous namespace)::", ""), 1
    while count:
        name, count = re.subn(r"<[^<>]*>|\([^()]*\)( const)?| ?\[[^][]*\]", "", name)
    return name.rpartition(" ")[2] or "??"


def _run(command: list[str], process: Process) -> tuple[str, str]:
    """The output, and the first complaint that concerns the process."""
    name, pipe = os.path.basename(command[0]), subprocess.PIPE
    variables = {k: v for k, v in os.environ.items() if k not in ("DEBUGINFOD_URLS", "LD_PRELOAD")}
    try:
        tool = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            env=variables | {"LC_ALL": "C"},
            start_new_session=True,
        )
    except OSError as error:
        raise NoStack(f"{name} did not start ({error.strerror})") from None
    try:
        output, errors = tool.communicate(timeout=_DEADLINE_S)
    except subprocess.TimeoutExpired:
        # To kill it while it waits for a thread to pause would leave that thread to stop for good.
        if not process.is_being_paused_by(tool.pid):
            os.killpg(tool.pid, signal.SIGKILL)
            tool.communicate()
        raise NoStack(f"{name} gave no answer in {_DEADLINE_S:g} s") from None
    complaints = errors.decode(errors="replace").splitlines()
    complaints.sort(key=lambda line: not re.search("not permitted|denied", line))
    return output.decode(errors="replace"), "".join(complaints[:1]).removeprefix(f"{command[0]}: ")
