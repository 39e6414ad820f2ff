"""Whether a process was killed for lack of memory, by evidence that no other job can have left."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.processes import Process

_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class KillCounter:
    """The out-of-memory kills in a process's cgroup, which a scheduler makes for each job."""

    path: str = ""
    before: int = 0

    @classmethod
    def of_this_process(cls) -> "KillCounter":
        with ignoring(OSError, ValueError):
            for line in Path("/proc/self/cgroup").read_text().splitlines():
                _, controllers, group = line.split(":", 2)
                name = (
                    f"memory{group}/memory.oom_control"
                    if controllers
                    else f".{group}/memory.events"
                )
                if controllers in ("memory", "") and (count := _kills(_CGROUPS / name)) is not None:
                    return cls(str(_CGROUPS / name), count)
        return cls()

    def has_risen(self) -> bool:
        return bool(self.path) and (_kills(Path(self.path)) or 0) > self.before


def _kills(path: Path) -> int | None:
    with ignoring(OSError, ValueError):
        words = path.read_text().split()
        return int(words[words.index("oom_kill") + 1])
    return None


def kernel_killed(process: Process) -> bool | None:
    """By the kernel's log, which names the victim. None where we may not read that."""
    try:
        log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    victim = re.compile(rb"\d+,\d+,(\d+),.*Killed process %d " % process.pid)
    started_us = process.start_ticks * 1e6 / os.sysconf("SC_CLK_TCK")
    with open(log, "rb", buffering=0) as records, ignoring(OSError):
        while record := records.read(8192):
            if (match := victim.match(record)) and int(match[1]) > started_us:
                return True
    return False
