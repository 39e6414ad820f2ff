"""How many threads a rank can run without crowding its neighbours."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from ddp_watchdog.model.log import ignoring


def usable_cores() -> list[str]:
    """A name for each physical core that this process may run on."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        try:
            cores.add(siblings.read_text().strip())
        except OSError:
            cores.add(str(cpu))
    return sorted(cores)


def cpu_quota() -> float:
    """The number of cores that the container may keep busy."""
    with ignoring(OSError, ValueError):
        allowed, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(allowed) / int(period)
    return math.inf


def thread_share(mine: Sequence[str], on_host: Sequence[Sequence[str]], quota: float) -> int:
    """Return this rank's number of threads, with each core divided among the ranks that use it.

    `on_host` lists the cores of every rank on the host, this one included.
    """
    users = Counter(core for cores in on_host for core in cores)
    share = sum(Fraction(1, users[core]) for core in mine)
    return max(1, int(min(share, quota / len(on_host))))


def usable_domains(kind: str) -> int:
    """Count the NUMA nodes (for "numa") or the sockets that this process may run on."""
    domains = set()
    for cpu in os.sched_getaffinity(0):
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}")
        with ignoring(OSError):
            if kind == "numa":
                domains |= {node.name for node in folder.glob("node[0-9]*")}
            else:
                domains.add((folder / "topology/physical_package_id").read_text())
    return len(domains) or 1
