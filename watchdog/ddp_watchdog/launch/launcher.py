"""What mpirun or srun tells a rank before MPI has started."""

import hashlib
import os
import re
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass

from ddp_watchdog.launch.settings import RESTARTS, RUN_ID
from ddp_watchdog.launch.slurm import counts_by_node
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.rank.watchdog import Watchdog
from ddp_watchdog.system.processes import Process

# SLURM comes last: under mpirun, its variables describe mpirun's one daemon a node.
PLACE_VARIABLES = {
    "openmpi": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "hydra": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
}
RANK_VARIABLES = tuple(variables[0] for variables in PLACE_VARIABLES.values())
_SERVING_ONE_JOB = ("mpirun", "mpiexec", "prterun", "orterun", "prted", "orted", "hydra_pmi_proxy")
_LET_RANK_ZERO_SPEAK_S = 5.0
_JOB_VARIABLES = ("PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")
_ATTEMPT_VARIABLES = {
    "openmpi": ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"),
    "hydra": (),
    "srun": ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
}


class Refusal(UsageError):
    """Every rank raises it, although they have no MPI to agree through."""


@dataclass(frozen=True)
class Launch:
    """This rank's place in the job, as its launcher's variables give it."""

    rank: int
    size: int
    job: str  # the same for a job's ranks on one host, and for no other job there
    parent: Process | None  # the launcher's process on this host
    launcher: str = ""  # a key of PLACE_VARIABLES, or "torchrun"
    local_rank: int = 0
    local_size: int = 1

    @property
    def spans_hosts(self) -> bool:
        return self.local_size < self.size

    @property
    def rank_variable(self) -> str:
        if self.launcher == "torchrun":
            return "RANK"
        return PLACE_VARIABLES[self.launcher][0] if self.launcher else ""

    @property
    def attempt(self) -> str:
        """The same on all hosts of a job, and for no other job."""
        if not self.spans_hosts:
            return attempt_prefix(os.environ) + self.job
        facts = [os.environ.get(name) for name in _ATTEMPT_VARIABLES[self.launcher]]
        if self.launcher == "hydra" and self.parent:
            # Hydra names no job, but all its proxies report to one address.
            command = " ".join(self.parent.command())
            facts += re.findall(r"--(?:control-port|upstream-port) (\S+)", command)[:1]
        return attempt_prefix(os.environ) + _digest([*facts, self.size])

    @property
    def own_daemon(self) -> Process | None:
        """The launcher's process here, unless it may serve other jobs too."""
        lasting = os.environ.get("PMIX_NAMESPACE", "").startswith("prte-")
        own = self.parent and self.parent.name.startswith(_SERVING_ONE_JOB) and not lasting
        return self.parent if own else None

    @property
    def is_beside_mpirun(self) -> bool:
        """Whether Open MPI's launcher itself runs on this host, and not only its daemon."""
        daemon = self.own_daemon
        return self.launcher == "openmpi" and bool(daemon and not daemon.name.endswith("rted"))


def detect_launch() -> Launch:
    for launcher, variables in PLACE_VARIABLES.items():
        rank, size, local_rank, local_size = (os.environ.get(name, "") for name in variables)
        # srun --mpi=pmi2 sets Hydra's first two variables as well.
        by_srun = launcher == "hydra" and not local_size and "SLURM_STEP_NUM_TASKS" in os.environ
        if rank.isdigit() and size.isdigit() and not by_srun:
            parent = _launcher_process(variables[0])
            local_size = _tasks_on_this_node() if launcher == "srun" else local_size
            # One shell under `srun --pty` may start many jobs of one rank.
            anchor = parent.pid if parent and int(size) > 1 else os.getpid()
            known = local_rank.isdigit() and local_size.isdigit()
            local = map(int, (local_rank, local_size) if known else (rank, size))
            return Launch(int(rank), int(size), _job_name(anchor), parent, launcher, *local)
    return Launch(0, 1, _job_name(os.getpid()), None)


def launch_of_store(rank: int, size: int, store: str) -> Launch:
    """For a rank of torch.distributed, which may have no launcher. No two jobs share a store."""
    facts = [store, size, os.uname().nodename]
    facts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    launcher, parent = "", Process.of(os.getpid()).parent()
    if os.environ.get("RANK") == str(rank) and "TORCHELASTIC_RUN_ID" in os.environ:
        launcher, parent = "torchrun", _launcher_process("TORCHELASTIC_RUN_ID")
        facts += [parent, os.environ.get("TORCHELASTIC_RESTART_COUNT")]
    return Launch(rank, size, _digest(facts), parent, launcher, 0, size)


def attempt_prefix(variables: Mapping[str, str]) -> str:
    """By which `ddp run` knows the evidence of the ranks that it gave those variables."""
    return _digest([variables[RUN_ID], variables.get(RESTARTS)]) if RUN_ID in variables else ""


def _tasks_on_this_node() -> str:
    counts = counts_by_node("SLURM_STEP_TASKS_PER_NODE")
    node = os.environ.get("SLURM_NODEID", "")
    return str(counts[int(node)]) if node.isdigit() and int(node) < len(counts) else ""


def launcher_mismatch(launch: Launch, library: str) -> Refusal:
    """For when MPI has started with fewer ranks than the launcher did."""
    fix = f"Start the job with the mpirun that belongs to {library}, or with `ddp run`."
    if launch.launcher == "srun":
        fix = "Give srun --mpi=pmix (Open MPI) or --mpi=pmi2 (MPICH, Intel MPI)."
    names = {"openmpi": "Open MPI's mpirun", "hydra": "Hydra's mpiexec", "srun": "srun"}
    return Refusal(
        f"{names[launch.launcher]} started {launch.size} ranks, but the MPI library, {library}, "
        f"does not understand it: each rank believes that it is alone.\n{fix}"
    )


def refuse(error: Exception) -> int:
    """Say once, with no MPI to agree through, why the job cannot start. Returns the exit code."""
    if Watchdog.running:  # this is no failure to report
        Watchdog.running.journal.mark_finalising()
    if detect_launch().rank:
        # If rank 0 has the same complaint, the launcher ends us during this wait.
        time.sleep(_LET_RANK_ZERO_SPEAK_S)
        if isinstance(error, Refusal):
            return 2
    print(f"ddp: {error}", file=sys.stderr)
    return 2


def terminal_width() -> int | None:
    """The width of the terminal on which this rank's output ends up, or None for a file or pipe.

    Open MPI gives every rank a pseudo-terminal, so it is the launcher's output that counts.
    """
    try:
        process = detect_launch().parent or Process.of(os.getpid())
        if process.name == "hydra_pmi_proxy":
            process = process.parent() or process
        path = os.readlink(f"/proc/{process.pid}/fd/1")
        if not path.startswith(("/dev/pts/", "/dev/tty")):
            return None
        descriptor = os.open(path, os.O_WRONLY | os.O_NOCTTY)
        try:
            return os.get_terminal_size(descriptor).columns or 80
        finally:
            os.close(descriptor)
    except OSError:
        return None


def _launcher_process(rank_variable: str) -> Process | None:
    """The nearest ancestor that is no part of this rank, passing over wrapper scripts."""
    names, process = (rank_variable, *_JOB_VARIABLES), Process.of(os.getpid()).parent()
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
