"""How long a process waits for a core, and what keeps it from one."""

import contextlib
import os
import re
import time
from pathlib import Path

import psutil

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.trends import Contender
from ddp_watchdog.system.processes import Process

_CGROUPS = Path("/sys/fs/cgroup")
_THROTTLED = re.compile(r"^throttled_(usec|time) (\d+)", re.MULTILINE)  # of versions 2 and 1
_LEAST_USE = 0.2  # of a core


def queued_s(process: Process) -> float:
    """Return the time for which its main thread was ready to run, but had no core."""
    counts = process.read("schedstat").split()
    return int(counts[1]) / 1e9 if counts else 0.0


def allowed_cores(process: Process) -> tuple[int, ...]:
    with ignoring(OSError):
        return tuple(sorted(os.sched_getaffinity(process.pid)))
    return ()


def is_bound(process: Process) -> bool:
    """Whether it may use only some of the host's cores."""
    return 0 < len(allowed_cores(process)) < (os.cpu_count() or 0)


class Contention:
    """Measures, from its making on, who else uses a process's cores."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._started = time.monotonic()
        self._used_s = {pid: used_s for pid, (used_s, _) in _cpu_use().items()}
        self._throttled_s = _throttled_s(process)

    def busiest_other(self) -> Contender | None:
        cores = set(allowed_cores(self._process))
        seconds = time.monotonic() - self._started
        uses = [
            ((used_s - self._used_s.get(pid, used_s)) / seconds, pid)
            for pid, (used_s, core) in _cpu_use().items()
            if core in cores and pid != self._process.pid
        ]
        use, pid = max(uses, default=(0.0, 0))
        return Contender(pid, Process.of(pid).name, use) if use >= _LEAST_USE else None

    def throttled(self) -> float:
        """Return the share of the time for which its cgroup's quota of CPU held it back."""
        throttled_s = _throttled_s(self._process) - self._throttled_s
        return min(throttled_s / (time.monotonic() - self._started), 1.0)


def _cpu_use() -> dict[int, tuple[float, int]]:
    """Return each process's CPU time, and the core on which it last ran."""
    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error), process.oneshot():
            found[process.pid] = sum(process.cpu_times()[:2]), process.cpu_num()
    return found


def _throttled_s(process: Process) -> float:
    total_s = 0.0
    for controllers, place in process.cgroups():
        if not controllers or "cpu" in controllers.split(","):
            with contextlib.suppress(OSError):
                for unit, count in _THROTTLED.findall((_CGROUPS / place / "cpu.stat").read_text()):
                    total_s += int(count) / (1e6 if unit == "usec" else 1e9)
    return total_s
