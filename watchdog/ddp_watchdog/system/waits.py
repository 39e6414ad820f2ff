"""What a process waits for, from the system call that it is in. It is neither paused nor traced."""

import os
import platform
import re
import struct
import termios
import time
from collections.abc import Sequence

from ddp_watchdog.model.host_evidence import Wait
from ddp_watchdog.system.descriptors import (
    OpenFiles,
    file_text,
    is_terminal,
    mapped_network_files,
    name_processes,
)
from ddp_watchdog.system.processes import Process

# The numbers of the system calls of each sort, on x86-64 and on ARM64.
_NUMBERS = {
    "read": ("0 19 45 47", "63 65 207 212"),
    "descriptor": (
        "1 3 5 17 18 20 40 42 43 44 46 74 75 77 217 285 288 295 296 299 307 326",
        "46 47 57 61 64 66 67 68 69 70 71 80 82 83 202 203 206 211 242 243 269",
    ),
    "control": ("16", "29"),
    "path": ("2 4 6 21 76 80 82 83 84 87 89 137", "43 45 49"),
    "path at": ("257 258 262 263 264 267 269 316 332 437 439", "34 35 38 48 56 78 79 276 291 437"),
    "lock": ("72 73", "25 32"),
    "poll": ("7 271", "73"),
    "select": ("23 270", "72"),
    "epoll": ("232 281 441", "22 441"),
    "wait4": ("61", "260"),
    "waitid": ("247", "95"),
    "futex": ("202", "98"),
    "nanosleep": ("35", "101"),
    "clock_nanosleep": ("230", "115"),
    "pause": ("34 128 130", "133 137"),
    "restart": ("219", "128"),
}
_SORTS = {
    number: sort
    for column, machine in enumerate(("x86_64", "aarch64"))
    if platform.machine() == machine
    for sort, columns in _NUMBERS.items()
    for number in columns[column].split()
}
# The kernel's function in which a thread sleeps can be read even where tracing is forbidden.
_KINDS_BY_KERNEL_FUNCTION = {
    "sleep": re.compile(r"nanosleep"),
    "futex": re.compile(r"futex"),
    "pipe": re.compile(r"pipe_|fifo_open|wait_for_partner"),
    "child": re.compile(r"^do_wait$"),
    "lock": re.compile(r"locks_|flock|setlk|do_lock_file"),
    "socket": re.compile(r"sk_wait|sk_stream|inet_|tcp_|unix_stream|skb_wait"),
    "file": re.compile(r"nfs|rpc_wait|fuse|request_wait_answer|folio_wait|on_page|ptlrpc|osc_"),
}
_MOST_TELLING_FIRST = ("gpu", "socket", "pipe", "input", "output", "file")
_TRIES, _BETWEEN_TRIES_S = 5, 0.01
_MOST_DESCRIPTORS = 64
_OUTPUTS = (1, 2)
_ON_A_DESCRIPTOR = ("read", "control", "descriptor")
_SETTING_A_TERMINAL = (termios.TCSETS, termios.TCSETSW, termios.TCSETSF)
_TIMER_ABSTIME, _P_PID, _LAST_CLOCK = 1, 1, 15


def wait_of(process: Process, files: OpenFiles) -> Wait | None:
    """Of the main thread. None if it is running, or waits for something that has no kind."""
    if process.state() == "T":
        return _terminal_that_stopped(process)
    # A loop that sleeps and looks again is awake now and then.
    for _ in range(_TRIES):
        if process.state() in ("S", "D") and (wait := _thread_wait(process, process.pid, files)):
            return _through_threads(process, files) or wait if wait.kind == "futex" else wait
        time.sleep(_BETWEEN_TRIES_S)
    return None


def child_wait(children: list[Process]) -> Wait:
    noun = "child" if len(children) == 1 else "children"
    return Wait("child", f"{noun} with {name_processes(children)}", children[0].pid)


def polled_by(process: Process, thread: int) -> list[int]:
    """The descriptors, if that thread waits for any of several."""
    sort, arguments = _system_call(process, thread)
    return _polled(process, sort, arguments) if sort in ("poll", "select", "epoll") else []


def sleep_left_s(process: Process) -> float | None:
    """At most. None if its main thread does not sleep, or its end cannot be read."""
    sort, arguments = _system_call(process, process.pid)
    return _seconds_left(process, sort, arguments) if sort.endswith("nanosleep") else None


def _terminal_that_stopped(process: Process) -> Wait | None:
    """The kernel stops a process that prompts on its terminal from the background.

    That is where a launcher's ranks run, since each has a process group of its own.
    """
    sort, arguments = _system_call(process, process.pid)
    prompts = sort == "read" or (sort == "control" and arguments[1] in _SETTING_A_TERMINAL)
    target = process.descriptors().get(arguments[0], "") if prompts else ""
    group, _, terminal, foreground = process.read("stat").rpartition(")")[2].split()[2:6]
    if is_terminal(target) and terminal != "0" and group != foreground:
        return Wait("input", f"its terminal ({target}), which it may not use from the background")
    return None


def _through_threads(process: Process, files: OpenFiles) -> Wait | None:
    """A thread that is blocked on a file may be the one that the main thread waits for."""
    for thread in process.threads():
        sort, _ = _system_call(process, thread)
        # Libraries keep threads that poll for ever, which prove nothing.
        if sort in (*_ON_A_DESCRIPTOR, "path", "path at", "lock"):
            wait = _thread_wait(process, thread, files)
            if wait and wait.kind in ("file", "lock"):
                detail = f"a lock, queue or event, while its thread {thread} waits for {wait}"
                return Wait("futex", detail, wait.pid)
    return None


def _system_call(process: Process, thread: int) -> tuple[str, list[int]]:
    number, *words = process.read(f"task/{thread}/syscall").split() or [""]
    sort, arguments = _SORTS.get(number, ""), [int(word, 16) for word in words]
    if sort == "restart":  # a timed wait that was paused goes on under this number
        function = process.read(f"task/{thread}/wchan")
        sleep = "clock_nanosleep" if arguments[0] <= _LAST_CLOCK else "nanosleep"
        sort = "poll" if "poll" in function else "futex" if "futex" in function else sleep
    return sort, arguments


def _thread_wait(process: Process, thread: int, files: OpenFiles) -> Wait | None:
    sort, arguments = _system_call(process, thread)
    function = process.read(f"task/{thread}/wchan")
    kind = next((k for k, known in _KINDS_BY_KERNEL_FUNCTION.items() if known.search(function)), "")
    if sort in _ON_A_DESCRIPTOR:
        return files.wait_on(process, arguments[0], sort == "read", is_pipe=kind == "pipe")
    if sort == "lock":
        return files.lock_on(process, arguments[0])
    if sort in ("path", "path at"):
        path = _path(process, *(arguments[:2] if sort == "path at" else (-1, arguments[0])))
        if kind == "pipe":
            return Wait("pipe", f"{path}; nobody has opened the other end")
        return Wait("file", file_text(process, path))
    if sort in ("poll", "select", "epoll"):
        return _any_of(process, _polled(process, sort, arguments), files)
    if sort in ("wait4", "waitid") or kind == "child":
        named = arguments[:1] if sort == "wait4" else arguments[1:2] * (arguments[:1] == [_P_PID])
        children = [child for child in process.descendants() if child.parent() == process]
        children = [child for child in children if child.pid in named] or children
        return child_wait(children) if children else None
    if sort == "futex" or kind == "futex":
        shared = any(
            m.start <= address < m.end and m.permissions.endswith("s")
            for m in process.mappings()
            for address in arguments[:1]
        )
        where = "that it shares with other processes" if shared else "of its own threads"
        return Wait("futex", f"a lock, queue or event {where}" if sort else "a lock or event")
    if sort == "pause":
        return Wait("sleep", "until a signal comes")
    if sort.endswith("nanosleep") or kind == "sleep":
        return Wait("sleep", _length_text(_seconds_left(process, sort, arguments)))
    if kind == "file" and len(mapped := mapped_network_files(process)) == 1 and arguments:
        return Wait("file", file_text(process, mapped[0]))  # a page fault is no system call
    return Wait(kind, f"that the kernel waits for in {function}") if kind else None


def _path(process: Process, folder: int, address: int) -> str:
    name = os.fsdecode(process.memory(address, 4096).partition(b"\0")[0])
    start = process.descriptors().get(folder) or os.readlink(f"/proc/{process.pid}/cwd")
    return os.path.normpath(os.path.join(start, name))


def _polled(process: Process, sort: str, arguments: Sequence[int]) -> list[int]:
    if sort == "epoll":
        return [*map(int, re.findall(r"tfd:\s*(\d+)", process.read(f"fdinfo/{arguments[0]}")))]
    if sort == "poll":
        entries = process.memory(arguments[0], 8 * min(arguments[1], _MOST_DESCRIPTORS))
        return [descriptor for (descriptor,) in struct.iter_unpack("=i4x", entries)]
    count = arguments[0] & 0xFFFF
    sets = [process.memory(address, (count + 7) // 8) for address in arguments[1:3] if address]
    masks = [int.from_bytes(bits, "little") for bits in sets]
    return [number for number in range(count) if any(mask >> number & 1 for mask in masks)]


def _any_of(process: Process, descriptors: Sequence[int], files: OpenFiles) -> Wait | None:
    if not descriptors:
        return Wait("sleep", "for a time")
    targets = process.descriptors()
    # A regular file is always ready, so a path that is polled is a device or a named pipe.
    waits = (
        files.wait_on(process, number, number not in _OUTPUTS, not target.startswith("/dev/"))
        for number in descriptors[:_MOST_DESCRIPTORS]
        if not (target := targets.get(number, "")).startswith("anon_inode:")
    )

    def order(wait: Wait) -> tuple[bool, int]:
        # An event loop also listens to a socket of its own, by which other threads wake it.
        return f"itself (pid {process.pid})" in wait.detail, _MOST_TELLING_FIRST.index(wait.kind)

    return min(filter(None, waits), key=order, default=None)


def _seconds_left(process: Process, sort: str, arguments: Sequence[int]) -> float | None:
    address = sort and arguments[2 if sort == "clock_nanosleep" else 0]
    if not address or len(request := process.memory(address, 16)) < 16:
        return None
    whole, nanoseconds = struct.unpack("=qq", request)
    seconds: float = whole + nanoseconds / 1e9
    if sort == "clock_nanosleep" and arguments[1] & _TIMER_ABSTIME:
        seconds -= time.clock_gettime(arguments[0])
    return seconds


def _length_text(seconds: float | None) -> str:
    if seconds is None:
        return "for a time"
    return f"for up to {seconds:,.0f} s more" if seconds >= 1 else "for under a second at a time"
