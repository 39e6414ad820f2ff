"""What the kernel says about a rank's process, and how to end it."""

import contextlib
import ctypes
import os
import re
import signal
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ddp_watchdog.model.log import ignoring

_SYS_PIDFD_OPEN = 434
_PF_EXITING = 0x4
_PR_SET_NAME = 15
_MPI_SEGMENT = re.compile(r" (/\S*/(?:(?:sm|vader)_segment\.|mpich_sh)[^/\s]+)")
_MPI_LIBRARY = re.compile(r" (/\S*/libmpi(?:ch|_\w+)?[.-][^/\s]*)")


class Mapped(NamedTuple):
    """One range of a process's memory."""

    start: int
    end: int
    permissions: str  # as in rw-s, where s is shared
    path: str


@dataclass(frozen=True)
class Process:
    """One process, never confused with a later one that gets its pid."""

    pid: int
    start_ticks: int

    @classmethod
    def of(cls, pid: int) -> "Process":
        fields = _stat_fields(pid)
        return cls(pid, int(fields[19]) if fields else 0)

    def state(self) -> str | None:
        """The kernel's letter for its state, or None from the moment that it begins to exit.

        The kernel calls a killed process running until its memory is freed. That can take
        long enough to make ranks that were killed together seem to die one after another.
        """
        fields = _stat_fields(self.pid)
        if not fields or int(fields[19]) != self.start_ticks or int(fields[6]) & _PF_EXITING:
            return None
        return fields[0]

    def status_if_unreaped(self) -> int | None:
        """Its wait status, between its exit and the moment that its parent collects it."""
        fields = _stat_fields(self.pid)
        exiting = fields and int(fields[19]) == self.start_ticks and int(fields[6]) & _PF_EXITING
        return int(fields[49]) if exiting else None

    @property
    def name(self) -> str:
        return self.read("comm").strip()

    @property
    def program(self) -> str:
        """The path of its executable. Empty where we may not read it."""
        with ignoring(OSError):
            return os.readlink(f"/proc/{self.pid}/exe")
        return ""

    def read(self, name: str) -> str:
        """One of its files in /proc. Empty where we may not read it."""
        with ignoring(OSError):
            return Path(f"/proc/{self.pid}/{name}").read_text(errors="replace")
        return ""

    def status(self, field: str, thread: int | None = None) -> str:
        text = self.read(f"task/{thread or self.pid}/status")
        return "".join(re.findall(rf"^{field}:\s*(\S+)", text, re.MULTILINE))

    def threads(self) -> list[int]:
        with ignoring(OSError):
            return sorted(map(int, os.listdir(f"/proc/{self.pid}/task")))
        return []

    def thread_names(self) -> dict[int, str]:
        return {thread: self.read(f"task/{thread}/comm").strip() for thread in self.threads()}

    def namespace(self, kind: str) -> str:
        with ignoring(OSError):
            return os.readlink(f"/proc/{self.pid}/ns/{kind}")
        return ""

    def thread_state(self, thread: int) -> str:
        return "".join(_stat_fields(f"{self.pid}/task/{thread}")[:1])

    def mappings(self) -> list[Mapped]:
        rows = (line.split(maxsplit=5) for line in self.read("maps").splitlines())
        return [
            Mapped(int(start, 16), int(end, 16), row[1], "".join(row[5:]))
            for row in rows
            for start, end in [row[0].split("-")]
        ]

    def memory(self, address: int, size: int) -> bytes:
        """Empty where we may not trace it. This does not pause it."""
        with ignoring(OSError, OverflowError), open(f"/proc/{self.pid}/mem", "rb", 0) as memory:
            return os.pread(memory.fileno(), size, address)
        return b""

    def descriptors(self) -> dict[int, str]:
        """Each open file's path, or a name such as `pipe:[815]`."""
        found = {}
        with contextlib.suppress(OSError):  # most processes are other users'
            for name in os.listdir(f"/proc/{self.pid}/fd"):
                with contextlib.suppress(OSError):
                    found[int(name)] = os.readlink(f"/proc/{self.pid}/fd/{name}")
        return found

    def catches(self, number: int) -> bool:
        """Whether it has a handler for that signal."""
        return bool(int(self.status("SigCgt") or "0", 16) >> number - 1 & 1)

    def is_being_paused_by(self, tracer: int) -> bool:
        return any(
            self.status("TracerPid", thread) == str(tracer) and self.thread_state(thread) != "t"
            for thread in self.threads()
        )

    def open_pidfd(self) -> int:
        """Raises OSError where the kernel has none. Conda's Python lacks `os.pidfd_open`."""
        descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(_SYS_PIDFD_OPEN, self.pid, 0)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), "no pidfd")
        return descriptor

    def parent(self) -> "Process | None":
        fields = _stat_fields(self.pid)
        return Process.of(int(fields[1])) if fields and fields[1] != "0" else None

    def environment(self) -> dict[str, str]:
        """Return the variables that its program started with, or none if we may not read them."""
        entries = (entry.partition("=") for entry in self._strings("environ"))
        return {name: value for name, equals, value in entries if equals}

    def command(self) -> list[str]:
        return self._strings("cmdline")

    def _strings(self, name: str) -> list[str]:
        """Read a file in /proc that holds strings, each ended by a zero byte."""
        with contextlib.suppress(OSError):  # most processes are other users'
            content = Path(f"/proc/{self.pid}/{name}").read_bytes()
            return os.fsdecode(content).removesuffix("\0").split("\0") if content else []
        return []

    def cgroups(self) -> Iterator[tuple[str, Path]]:
        """Yield its cgroups and those above: the controllers, and the path in /sys/fs/cgroup."""
        for line in self.read("cgroup").splitlines():
            _, controllers, group = line.split(":", 2)
            own = Path(group.lstrip("/"))
            for place in (own, *own.parents):
                yield controllers, controllers / place

    def has_mpi_segment(self) -> bool:
        """Whether it has mapped the shared memory that MPI makes as it starts."""
        return bool(_MPI_SEGMENT.search(self.read("maps")))

    def mpi_libraries(self) -> set[str]:
        """Return the paths of the shared MPI libraries that it has loaded."""
        return set(_MPI_LIBRARY.findall(self.read("maps")))

    def children(self) -> list["Process"]:
        """List those that its main thread has started. It is far quicker than `descendants`."""
        return [Process.of(int(pid)) for pid in self.read(f"task/{self.pid}/children").split()]

    def descendants(self) -> list["Process"]:
        """List its children, their children and so on, each after its parent."""
        children: dict[int, list[Process]] = {}
        for pid in all_pids() if self.state() else ():
            if fields := _stat_fields(pid):
                children.setdefault(int(fields[1]), []).append(Process(pid, int(fields[19])))
        found = children.pop(self.pid, [])
        for process in found:
            found += children.pop(process.pid, [])
        return found

    def orphans(self) -> list["Process"]:
        """What a dead rank left in its process group. They hold the launcher's pipes open."""
        found = []
        # Its pid names no other group for as long as no other process has that pid.
        if Process.of(self.pid).start_ticks in (0, self.start_ticks):
            for pid in all_pids():
                with ignoring(OSError):
                    if pid != self.pid and os.getpgid(pid) == self.pid:
                        found.append(Process.of(pid))
        return found

    def send(self, number: int) -> None:
        with ignoring(OSError):
            if self.state():
                os.kill(self.pid, number)

    def unlink_mpi_segments(self) -> None:
        """Open MPI and MPICH leave their files in /dev/shm for an orderly end to remove."""
        with ignoring(OSError):
            for path in set(_MPI_SEGMENT.findall(self.read("maps"))):
                if path.startswith("/dev/shm/"):
                    Path(path).unlink(missing_ok=True)

    def thread_cpu_s(self, threads: Iterable[int]) -> float:
        ticks = 0
        for thread in set(threads):
            if fields := _stat_fields(f"{self.pid}/task/{thread}"):
                ticks += int(fields[11]) + int(fields[12])
        return ticks / os.sysconf("SC_CLK_TCK")

    def wants_core(self) -> bool:
        """Whether its main thread runs now, or is in the queue for a core."""
        return self.state() == "R"

    def worker_processes(self, ranks: Iterable["Process"]) -> set["Process"]:
        """The descendants that work for it. Lightning's rank 0 is also the parent of the ranks."""
        members = set(self.descendants())
        for other in members.intersection(ranks):
            members -= {other, *other.descendants()}
        return members

    def bytes_written(self, workers: Iterable["Process"]) -> int:
        """By the program's own threads, and by its workers while its main thread waits for one.

        The threads of libraries have names of their own. They, and the processes that log in the
        background, also write while the program is stuck.
        """
        names = self.thread_names()
        own = (thread for thread, name in names.items() if name == names.get(self.pid))
        counters = [self.read(f"task/{thread}/io") for thread in own]
        if self.read("wchan") == "do_wait":
            counters += [worker.read("io") for worker in workers]
        return sum(map(int, re.findall(r"^wchar: (\d+)", "".join(counters), re.MULTILINE)))

    def work_done(self, workers: Iterable["Process"]) -> tuple[float, int]:
        """CPU seconds and bytes of I/O so far, with those of its workers, alive or reaped."""
        cpu_s, io_bytes = 0.0, 0
        for member in [self, *workers]:
            ticks = _stat_fields(member.pid)[11:15]  # user and system time, its own and reaped
            cpu_s += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
            io_bytes += member._io_bytes()
        if self.pid == os.getpid():  # the monitor is a thread of this rank, and does not count
            cpu_s -= time.thread_time()
            with ignoring(OSError):
                counters = Path("/proc/thread-self/io").read_text().split()
                io_bytes -= int(counters[1]) + int(counters[3])
        return cpu_s, io_bytes

    def _io_bytes(self) -> int:
        """Mapped files show only in the counts of blocks, and network files only in the others."""
        text = self.read("io")
        characters = re.findall(r"^[rw]char: (\d+)", text, re.MULTILINE)
        blocks = re.findall(r"^(?:read|write)_bytes: (\d+)", text, re.MULTILINE)
        return max(sum(map(int, characters)), sum(map(int, blocks)))


def all_pids() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())


def name_this_process(name: str) -> None:
    """As `top` shows it, and `Process.name`. Any thread but the main one names only itself."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def wait_until_idle(thread_name: str, deadline_s: float) -> None:
    """Wait until no thread of this process with that name is running or ready to run."""
    process = Process.of(os.getpid())
    threads = [thread for thread, name in process.thread_names().items() if name == thread_name]
    deadline = time.monotonic() + deadline_s
    while "R" in map(process.thread_state, threads) and time.monotonic() < deadline:
        time.sleep(0.001)


def terminate(processes: Iterable[Process], deadline_s: float) -> None:
    """Ask them to end, then kill those that remain."""
    remaining = list(processes)
    for process in remaining:
        process.send(signal.SIGTERM)
        process.send(signal.SIGCONT)
    deadline = time.monotonic() + deadline_s
    while any(process.state() for process in remaining) and time.monotonic() < deadline:
        time.sleep(0.02)
    for process in remaining:
        process.send(signal.SIGKILL)


def _stat_fields(pid: int | str) -> list[str]:
    try:
        text = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    except OSError:  # it has gone, or /proc hides it from us
        return []
    return text.rpartition(")")[2].split()
