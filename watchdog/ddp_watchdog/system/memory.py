"""How much memory is free, and whether a process was killed for lack of it."""

import contextlib
import os
import re
import resource
from dataclasses import dataclass
from pathlib import Path

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.processes import Process

_CGROUPS = Path("/sys/fs/cgroup")
_HOSTS_COUNTERS = Path("/proc/vmstat")
_HOSTS_PIDS = "pid:[4026531836]"  # the kernel's fixed name for its first namespace
_KILL = re.compile(rb"\d+,\d+,(\d+),.*Killed process (\d+) ")
_LIMIT_FILES = {  # for cgroups of version 2, and of version 1
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@dataclass(frozen=True)
class KillCounter:
    """The out-of-memory kills in a process's cgroup, which a scheduler makes for each job."""

    path: str = ""
    before: int = 0
    before_on_host: int | None = None  # which is still known when the cgroup has been removed

    @classmethod
    def of_this_process(cls) -> "KillCounter":
        on_host = _kills(_HOSTS_COUNTERS)
        with ignoring(OSError, ValueError):
            for line in Path("/proc/self/cgroup").read_text().splitlines():
                _, controllers, group = line.split(":", 2)
                name = (
                    f"memory{group}/memory.oom_control"
                    if controllers
                    else f".{group}/memory.events"
                )
                if controllers in ("memory", "") and (count := _kills(_CGROUPS / name)) is not None:
                    return cls(str(_CGROUPS / name), count, on_host)
        return cls(before_on_host=on_host)

    def has_risen(self) -> bool:
        return bool(self.path) and (_kills(Path(self.path)) or 0) > self.before

    def may_have_killed(self, process: Process) -> bool:
        """Whether the host has had a kill since the process began that is not known as another's.

        This is weaker than `has_risen`, since other jobs' kills count too.
        """
        rises = [int(self.has_risen())]
        if self.before_on_host is not None:
            rises.append((_kills(_HOSTS_COUNTERS) or 0) - self.before_on_host)
        victims = _victims_since(process) or []
        return max(rises) > sum(victim != process.pid for victim in victims)


def _kills(path: Path) -> int | None:
    with ignoring(OSError, ValueError):
        words = path.read_text().split()
        return int(words[words.index("oom_kill") + 1])
    return None


def host_memory_bytes() -> tuple[int, int]:
    """Return the host's total memory, and how much of it is available."""
    kibibytes = dict(re.findall(r"^(\w+): +(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE))
    return int(kibibytes["MemTotal"]) * 1024, int(kibibytes["MemAvailable"]) * 1024


def free_bytes() -> int:
    """What the host has available, or less if a scheduler or container limits this process."""
    _, free = host_memory_bytes()
    for controllers, place in Process.of(os.getpid()).cgroups():
        if files := _LIMIT_FILES.get(controllers):
            with contextlib.suppress(OSError, ValueError):  # it has no limit
                free = min(free, _room_in(_CGROUPS / place, *files))
    return free


def _room_in(cgroup: Path, limit: str, use: str, caches: str) -> int:
    """Cached files count as use, but make way."""
    words = (cgroup / "memory.stat").read_text().split()
    cached = sum(int(words[words.index(f"{caches}{k}_file") + 1]) for k in ("active", "inactive"))
    return int((cgroup / limit).read_text()) - int((cgroup / use).read_text()) + cached


def sizes(process: Process) -> tuple[int, int]:
    """Return a process's address space, and its resident memory apart from mapped files."""
    virtual, resident, of_files, *_ = map(int, process.read("statm").split() or "000")
    page = resource.getpagesize()
    return virtual * page, (resident - of_files) * page


def free_address_space(process: Process) -> int | None:
    """Return None if it has no limit."""
    with ignoring(OSError):
        limit, _ = resource.prlimit(process.pid, resource.RLIMIT_AS)
        return None if limit == resource.RLIM_INFINITY else limit - sizes(process)[0]
    return None


def kernel_killed(process: Process) -> bool | None:
    """By the kernel's log, which names the victim. None where we may not read that."""
    victims = _victims_since(process)
    return None if victims is None else process.pid in victims


def _victims_since(process: Process) -> list[int] | None:
    if Process.of(os.getpid()).namespace("pid") != _HOSTS_PIDS:
        return None  # the log has the host's pids, which mean nothing in a container
    try:
        log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    started_us, victims = process.start_ticks * 1e6 / os.sysconf("SC_CLK_TCK"), []
    with open(log, "rb", buffering=0) as records, ignoring(OSError):
        while record := records.read(8192):
            if (match := _KILL.match(record)) and int(match[1]) > started_us:
                victims.append(int(match[2]))
    return victims
