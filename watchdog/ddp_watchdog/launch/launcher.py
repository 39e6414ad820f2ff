"""Reads what a launcher tells a rank about its place, before the ranks have met."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ddp_watchdog.launch.settings import RESTARTS, RUN_ID
from ddp_watchdog.launch.slurm import counts_by_node
from ddp_watchdog.system.processes import Process

_SERVING_ONE_JOB = ("mpirun", "mpiexec", "prterun", "orterun", "prted", "orted", "hydra_pmi_proxy")
_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID")
_JOB_VARIABLES = ("PMIX_NAMESPACE", *_SLURM_STEP)
STORE_VARIABLES = ("MASTER_ADDR", "MASTER_PORT")
TORCHRUN_MARK = "TORCHELASTIC_RUN_ID"  # torchrun sets this variable for each of its ranks


@dataclass(frozen=True, kw_only=True)
class LauncherVariables:
    """The names of the variables by which one kind of launcher tells a rank its place."""

    rank: str
    size: str
    job: tuple[str, ...]  # their values are the same for all ranks of one job
    local_rank: str = ""
    local_size: str = ""
    mark: str = ""  # it tells this launcher from others that set the same variables
    starts_mpi: bool = False


# The first that fits counts, since launchers start each other and the outer one's variables remain.
# So SLURM comes last: under mpirun, its variables describe mpirun's one daemon on each node.
LAUNCHERS = {
    "torchrun": LauncherVariables(
        rank="RANK", size="WORLD_SIZE", job=STORE_VARIABLES, mark=TORCHRUN_MARK
    ),
    "openmpi": LauncherVariables(
        rank="OMPI_COMM_WORLD_RANK",
        size="OMPI_COMM_WORLD_SIZE",
        job=("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"),
        local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
        local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
        starts_mpi=True,
    ),
    "hydra": LauncherVariables(
        rank="PMI_RANK",
        size="PMI_SIZE",
        job=_SLURM_STEP,
        local_rank="MPI_LOCALRANKID",
        local_size="MPI_LOCALNRANKS",
        starts_mpi=True,
    ),
    "horovodrun": LauncherVariables(
        rank="HOROVOD_RANK", size="HOROVOD_SIZE", job=("HOROVOD_GLOO_RENDEZVOUS_PORT",)
    ),
    "a script": LauncherVariables(rank="RANK", size="WORLD_SIZE", job=STORE_VARIABLES),
    "srun": LauncherVariables(
        rank="SLURM_PROCID",
        size="SLURM_STEP_NUM_TASKS",
        job=("SLURM_CLUSTER_NAME", *_SLURM_STEP, "SLURM_RESTART_COUNT"),
        local_rank="SLURM_LOCALID",
        starts_mpi=True,
    ),
}
MPI_LAUNCHERS = {name: variables for name, variables in LAUNCHERS.items() if variables.starts_mpi}


@dataclass(frozen=True, kw_only=True)
class Launch:
    """This rank's place in the job, as its launcher's variables give it."""

    rank: int
    size: int
    job: str  # the same for a job's ranks on one host, and for no other job there
    parent: Process | None  # the launcher's process on this host
    launcher: str = ""  # a key of LAUNCHERS, or empty where the rank has none
    local_rank: int = 0
    local_size: int = 1

    @property
    def spans_hosts(self) -> bool:
        return self.local_size < self.size

    @property
    def rank_variable(self) -> str:
        return LAUNCHERS[self.launcher].rank if self.launcher else ""

    @property
    def attempt(self) -> str:
        """Return an id that is the same on all hosts of this launch, and for no other."""
        if not self.spans_hosts:
            return attempt_prefix(os.environ) + self.job
        facts = [os.environ.get(name) for name in LAUNCHERS[self.launcher].job]
        if self.launcher == "hydra":
            # Hydra names no job, but all its proxies report to one address.
            command = " ".join(self.parent.command()) if self.parent else ""
            facts = re.findall(r"--(?:control-port|upstream-port) (\S+)", command)[:1]
        return attempt_prefix(os.environ) + _digest([*facts, self.size])

    @property
    def own_daemon(self) -> Process | None:
        """Return the launcher's process on this host, unless it may serve other jobs too."""
        lasting = os.environ.get("PMIX_NAMESPACE", "").startswith("prte-")
        own = self.parent and self.parent.name.startswith(_SERVING_ONE_JOB) and not lasting
        return self.parent if own else None

    @property
    def is_beside_mpirun(self) -> bool:
        """Whether Open MPI's launcher itself runs on this host, and not only its daemon."""
        daemon = self.own_daemon
        return self.launcher == "openmpi" and bool(daemon and not daemon.name.endswith("rted"))


def detect_launch() -> Launch:
    """Find this process's place under mpirun or srun. Without either, it is rank 0 of 1."""
    for launcher, names in MPI_LAUNCHERS.items():
        rank = os.environ.get(names.rank, "")
        size = os.environ.get(names.size, "")
        local_rank = os.environ.get(names.local_rank, "")
        local_size = (
            _tasks_on_this_node() if launcher == "srun" else os.getenv(names.local_size, "")
        )
        # srun --mpi=pmi2 sets Hydra's rank and size as well.
        by_srun = launcher == "hydra" and not local_size and "SLURM_STEP_NUM_TASKS" in os.environ
        if by_srun or not (rank.isdigit() and size.isdigit()):
            continue
        if not (local_rank.isdigit() and local_size.isdigit()):
            local_rank, local_size = rank, size
        parent = _launcher_process(names.rank)
        # One shell under `srun --pty` may start many jobs of one rank.
        anchor = parent.pid if parent and int(size) > 1 else os.getpid()
        return Launch(
            rank=int(rank),
            size=int(size),
            job=_job_name(anchor),
            parent=parent,
            launcher=launcher,
            local_rank=int(local_rank),
            local_size=int(local_size),
        )
    return Launch(rank=0, size=1, job=_job_name(os.getpid()), parent=None)


def launch_of_store(rank: int, size: int, store: str) -> Launch:
    """Describe a rank of torch.distributed, which may have no launcher.

    Its job is named after the store at which the ranks meet, since no two jobs share one.
    """
    facts = [store, size, os.uname().nodename]
    facts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    by_torchrun = os.environ.get("RANK") == str(rank) and TORCHRUN_MARK in os.environ
    parent = _launcher_process(TORCHRUN_MARK) if by_torchrun else Process.of(os.getpid()).parent()
    if by_torchrun:
        facts += [parent, os.environ.get("TORCHELASTIC_RESTART_COUNT")]
    return Launch(
        rank=rank,
        size=size,
        job=_digest(facts),
        parent=parent,
        launcher="torchrun" if by_torchrun else "",
        local_size=size,
    )


def attempt_prefix(variables: Mapping[str, str]) -> str:
    """Return how an attempt's id begins if `ddp run` gave its ranks those variables."""
    return _digest([variables[RUN_ID], variables.get(RESTARTS)]) if RUN_ID in variables else ""


def _tasks_on_this_node() -> str:
    counts = counts_by_node("SLURM_STEP_TASKS_PER_NODE")
    node = os.environ.get("SLURM_NODEID", "")
    return str(counts[int(node)]) if node.isdigit() and int(node) < len(counts) else ""


def _launcher_process(rank_variable: str) -> Process | None:
    """Find the nearest ancestor that is no part of this rank, passing over wrapper scripts."""
    names = (rank_variable, *_JOB_VARIABLES)
    process = Process.of(os.getpid()).parent()
    while process and all(process.environment().get(n) == os.environ.get(n) for n in names):
        process = process.parent()
    return process


def _job_name(anchor_pid: int) -> str:
    # Ranks in different pid namespaces cannot see each other's processes, so must not share one.
    facts = [Process.of(anchor_pid), os.uname().nodename, os.readlink("/proc/self/ns/pid")]
    facts += [os.environ.get(name) for name in _JOB_VARIABLES]
    return _digest(facts)


def _digest(facts: object) -> str:
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()
