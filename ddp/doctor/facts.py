"""What one rank can find out about itself and its host."""

import os
import platform
import resource
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ddp_launch import cores
from ddp_launch.transport.rendezvous import this_host
from ddp_launch.transport.selection import Host
from ddp_watchdog.system import host_facts
from ddp_watchdog.system.files import nearest_existing
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.stacks import sample_rank


@dataclass(frozen=True)
class HostFacts:
    """What the doctor learns about one host."""

    host: Host
    versions: dict[str, str]
    locked_bytes: int | None  # None for no limit
    shm_free_bytes: int
    py_spy_problem: str
    run_dir_problem: str
    physical_cores: int  # that the job could use, were its ranks not bound


@dataclass(frozen=True)
class Link:
    """What the first host of a pair measured."""

    hosts: tuple[str, str]
    latency_us: float | None = None  # None if not even a few bytes came back
    megabits: float | None = None
    lost_bytes: int | None = None  # the size of the message that never came back


@dataclass(frozen=True)
class RankFacts:
    """What one rank sends to rank 0."""

    rank: int
    host: str
    cores: list[str]
    threads: int | None  # as OMP_NUM_THREADS has it
    about_host: HostFacts | None = None  # from each host's first rank
    links: list[Link] = field(default_factory=list)


def gather_facts(rank: int, first_on_host: bool, mpi: str, run_dir: Path) -> RankFacts:
    host = this_host()
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return RankFacts(
        rank=rank,
        host=host.name,
        cores=cores.usable_cores(),
        threads=int(threads) if threads.isdecimal() else None,
        about_host=_about(host, mpi, run_dir) if first_on_host else None,
    )


def _about(host: Host, mpi: str, run_dir: Path) -> HostFacts:
    versions = host_facts.versions(platform.python_version(), tuple(sys.path))
    versions = versions | {"MPI": mpi, "kernel": os.uname().release}
    for port in host.ports:
        device = port.name.partition(":")[0]
        versions |= {f"firmware of {device}": port.firmware, f"driver of {device}": port.driver}
    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return HostFacts(
        host=host,
        versions={name: version for name, version in versions.items() if version},
        locked_bytes=None if locked == resource.RLIM_INFINITY else locked,
        shm_free_bytes=shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0,
        # This is a fair test: as in a job, py-spy is no ancestor of the process that it reads.
        py_spy_problem=sample_rank(Process.of(os.getpid())).note,
        run_dir_problem=_run_dir_problem(run_dir),
        physical_cores=_cores_without_binding(),
    )


def _run_dir_problem(run_dir: Path) -> str:
    nearest = nearest_existing(run_dir)
    try:
        with tempfile.TemporaryFile(dir=nearest) as file:
            file.write(bytes(1 << 20))
            file.flush()
    except OSError as error:
        return f"{nearest}: {error.strerror}"
    return ""


def _cores_without_binding() -> int:
    """Count the cores that the job's cpuset allows, by asking for all and seeing what we get."""
    bound = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
        return int(min(len(cores.usable_cores()), max(cores.cpu_quota(), 1)))
    except OSError:
        return len(cores.usable_cores())
    finally:
        os.sched_setaffinity(0, bound)
