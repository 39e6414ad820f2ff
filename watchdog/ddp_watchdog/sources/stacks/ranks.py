"""Finds the distributed jobs on this host, and their ranks, in the process table."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ddp_watchdog.launch.launcher import LAUNCHERS, STORE_VARIABLES
from ddp_watchdog.launch.settings import HELPER_NAME, STANDBY_NAME
from ddp_watchdog.system.connections import listening_ports
from ddp_watchdog.system.processes import Process, all_pids
from ddp_watchdog.system.stacks import integer_argument

_WRAPPERS = re.compile(r"(ba|da|z|k|t?c)?sh|timeout|time|uv|tee|nsys|srun|slurmstepd")
# A fork does not copy threads, so these tell a rank from its loader workers.
_TORCH_THREADS = ("pt_gloo", "gloo_tcp", "pt_nccl")


class _Place(NamedTuple):
    """A rank's number, and what tells its job from others."""

    rank: int
    size: int
    job: str  # the same on all hosts
    here: object  # tells apart jobs on this host whose variables are equal

    @property
    def job_key(self) -> object:
        return self.size, self.job, self.here


@dataclass
class FoundJob:
    """The ranks of one job that run on this host."""

    name: str
    size: int
    ranks: dict[int, Process] = field(default_factory=dict)
    communicates: bool = False  # some rank has started MPI or torch.distributed
    numbered_by_order: bool = False  # no launcher told the ranks their numbers


def uses_mpi(process: Process) -> bool:
    """Whether it has loaded a shared MPI library, or has started one that is linked statically."""
    return bool(process.mpi_libraries()) or process.has_mpi_segment()


def has_started(process: Process) -> bool:
    """Whether the process has loaded MPI or has started torch.distributed."""
    return uses_mpi(process) or has_torch_threads(process)


def has_joined(process: Process) -> bool:
    """Whether the process has certainly met other ranks. Loading MPI alone does not show that."""
    return process.has_mpi_segment() or has_torch_threads(process)


def jobs_of(process: Process) -> list[FoundJob]:
    """Return the jobs that the process is a rank of, or descends from a rank of.

    If there are none, return the jobs that it has launched.
    """
    above = {process, *_ancestors(process)}
    below = {process, *process.descendants()}
    jobs = _find_jobs(_inspectable(map(Process.of, all_pids())), spawners=above | below)
    if own := [job for job in jobs if above.intersection(job.ranks.values())]:
        return own
    # The tasks of srun are not its children, but they know the port on which it listens.
    ports = {port for member in below if member.name == "srun" for port in listening_ports(member)}

    def is_launched(rank: Process) -> bool:
        return rank in below or rank.environment().get("SLURM_SRUN_COMM_PORT") in ports

    launched = [job for job in jobs if any(map(is_launched, job.ranks.values()))]
    # What mpirun or torchrun has started is a job even before it starts its library.
    preferred = _prefer_communicating(launched)
    return [job for job in launched if job in preferred or not job.name.startswith("SLURM_PROCID")]


def jobs_among(candidates: Iterable[Process]) -> list[FoundJob]:
    processes = _inspectable(candidates)
    return _prefer_communicating(_find_jobs(processes, spawners=set(processes)))


def _prefer_communicating(jobs: list[FoundJob]) -> list[FoundJob]:
    """Keep the jobs that have started MPI or torch.distributed, or all if none has.

    A SLURM step that only monitors the nodes also has numbered tasks, and is of no interest.
    """
    return [job for job in jobs if job.communicates] or jobs


def _inspectable(candidates: Iterable[Process]) -> list[Process]:
    processes = (process for process in candidates if process.pid != os.getpid())
    living = (process for process in processes if process.state() and process.program)
    return [process for process in living if process.name not in (HELPER_NAME, STANDBY_NAME)]


def _find_jobs(processes: list[Process], spawners: set[Process]) -> list[FoundJob]:
    """Group the processes that are ranks into jobs.

    Only the children of `spawners` are read with py-spy, so that other jobs are left alone.
    """
    places = {process: _place(process) for process in processes}
    above = {process: set(_ancestors(process)) for process in processes}
    of_torch = {process for process in processes if has_torch_threads(process)}
    spawned = _spawned([p for p in processes if p.parent() in spawners and not above[p] & of_torch])
    of_torch |= spawned.keys()
    of_mpi = {p for p in processes if places[p] and p not in of_torch and uses_mpi(p)}
    of_mpi -= {parent for process in of_torch for parent in above[process]}
    # A child inherits its rank's libraries and variables.
    of_mpi = {process for process in of_mpi if not above[process] & (of_torch | of_mpi)}
    sure = of_torch | of_mpi  # these have started their library, so they are certainly ranks
    by_order = _numbered_by_order({process: places[process] for process in of_torch}, spawned)
    places.update(by_order)
    jobs: dict[object, FoundJob] = {}
    for process in (*sorted(sure, key=_start_order), *_yet_to_start(places, above, sure)):
        if place := places[process]:
            job = jobs.setdefault(place.job_key, FoundJob(place.job, place.size))
            job.ranks.setdefault(place.rank, process)
            job.communicates |= process in sure
            job.numbered_by_order |= process in by_order
    return [job for job in jobs.values() if job.size > 1]


def _numbered_by_order(
    places: Mapping[Process, _Place | None], spawned: Mapping[Process, int]
) -> dict[Process, _Place]:
    """Number the ranks that the program started itself, and that no variable tells apart.

    A rank gets the index that `mp.spawn` gave it, or else its place in the order of starting.
    """
    parents = {process.parent() for process in places}
    families: dict[object, list[Process]] = defaultdict(list)
    for process in sorted(places, key=_start_order):
        # Lightning's first rank is the parent of the others.
        head = process if process in parents else process.parent()
        families[places[process], head].append(process)
    numbered = {}
    for members in (family for family in families.values() if len(family) > 1):
        # Under a launcher, assume that every task has started the same number of ranks.
        task = places[members[0]] or _Place(0, 1, "", members[0])
        indices = {process: spawned.get(process, index) for index, process in enumerate(members)}
        each = max(indices.values()) + 1
        for process, index in indices.items():
            numbered[process] = task._replace(rank=task.rank * each + index, size=task.size * each)
    return numbered


def _yet_to_start(
    places: Mapping[Process, _Place | None],
    above: Mapping[Process, set[Process]],
    sure: set[Process],
) -> list[Process]:
    """Find the ranks that have not started their library, by their variables alone."""
    related = sure.union(*(above[process] for process in sure))
    unrelated = (p for p in places if places[p] and p not in related and not above[p] & sure)
    found = {process for process in unrelated if not _WRAPPERS.fullmatch(process.name)}
    launchers = {a for p in found for a in above[p] & found if places[a] != places[p]}
    return sorted(found - launchers, key=_start_order)


def _ancestors(process: Process) -> list[Process]:
    found = []
    while parent := process.parent():
        found.append(process := parent)
    return found


def _start_order(process: Process) -> tuple[int, int]:
    return process.start_ticks, process.pid


def _place(process: Process) -> _Place | None:
    """Read a process's rank and job from its launcher's variables, if it has them."""
    variables = process.environment()
    for launcher, names in LAUNCHERS.items():
        rank = variables.get(names.rank, "")
        size = variables.get(names.size, "")
        if rank.isdecimal() and size.isdecimal() and (not names.mark or names.mark in variables):
            values = [variables.get(name, "") for name in names.job]
            here: object = None
            if names.job == STORE_VARIABLES and all(values):
                # Each host may spell the address otherwise, and it is unique only in its network.
                address, *values = values
                here = address, process.namespace("net")
            elif not any(values) or launcher == "hydra":
                here = _launcher(process, names.rank, rank)
            return _Place(int(rank), int(size), " ".join([names.rank, *values]), here)
    return None


def _launcher(process: Process, variable: str, value: str) -> Process | None:
    """Find the nearest ancestor that does not share this rank variable, and so has set it."""
    return next((a for a in _ancestors(process) if a.environment().get(variable) != value), None)


def has_torch_threads(process: Process) -> bool:
    return any(name.startswith(_TORCH_THREADS) for name in process.thread_names().values())


def _spawned(processes: list[Process]) -> dict[Process, int]:
    """Find the children of `torch.multiprocessing.spawn`, and the index that each was given."""
    by_spawn = (p for p in processes if "--multiprocessing-fork" in p.command())
    with_torch = (p for p in by_spawn if "/libtorch" in p.read("maps"))
    indices = {process: integer_argument(process, "_wrap", "i") for process in with_torch}
    return {process: index for process, index in indices.items() if index is not None}
