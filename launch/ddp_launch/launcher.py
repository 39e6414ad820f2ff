"""What mpirun or srun tells a rank before MPI has started."""

import contextlib
import hashlib
import os
import sys
import time
from dataclasses import dataclass

import psutil

from ddp_watchdog.processes import Process

# SLURM comes last: under mpirun, its variables describe mpirun's one daemon a node.
_RANK_AND_SIZE = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LET_RANK_ZERO_SPEAK_S = 5.0
_JOB_VARIABLES = ("PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    job: str  # the same for a job's ranks on one host, and for no other job there
    parent: psutil.Process | None  # the launcher's process on this host


def detect_launch() -> Launch:
    for rank_variable, size_variable in _RANK_AND_SIZE:
        rank, size = os.environ.get(rank_variable, ""), os.environ.get(size_variable, "")
        if rank.isdigit() and size.isdigit():
            parent = _launcher_process(rank_variable)
            # One shell under `srun --pty` may start many jobs of one rank.
            anchor = parent.pid if parent and int(size) > 1 else os.getpid()
            return Launch(int(rank), int(size), _job_name(anchor), parent)
    return Launch(0, 1, _job_name(os.getpid()), None)


def refuse(error: Exception) -> int:
    """Say once, with no MPI to agree through, why the job cannot start. Returns the exit code."""
    if detect_launch().rank:
        # If rank 0 has the same complaint, the launcher ends us during this wait.
        time.sleep(_LET_RANK_ZERO_SPEAK_S)
    print(f"ddp: {error}", file=sys.stderr)
    return 2


def terminal_width() -> int | None:
    """The width of the terminal on which this rank's output ends up, or None for a file or pipe.

    Open MPI gives every rank a pseudo-terminal, so it is the launcher's output that counts.
    """
    try:
        process = detect_launch().parent or psutil.Process()
        if process.name() == "hydra_pmi_proxy":
            process = process.parent() or process
        path = os.readlink(f"/proc/{process.pid}/fd/1")
        if not path.startswith(("/dev/pts/", "/dev/tty")):
            return None
        descriptor = os.open(path, os.O_WRONLY | os.O_NOCTTY)
        try:
            return os.get_terminal_size(descriptor).columns or 80
        finally:
            os.close(descriptor)
    except (OSError, psutil.Error):
        return None


def _launcher_process(rank_variable: str) -> psutil.Process | None:
    """The nearest ancestor that is no part of this rank, passing over wrapper scripts."""
    mine = [os.environ.get(name) for name in (rank_variable, *_JOB_VARIABLES)]
    for ancestor in psutil.Process().parents():
        theirs: dict[str, str] = {}
        with contextlib.suppress(psutil.Error):
            theirs = ancestor.environ()
        if [theirs.get(name) for name in (rank_variable, *_JOB_VARIABLES)] != mine:
            return ancestor
    return None


def _job_name(anchor_pid: int) -> str:
    # Ranks in different pid namespaces cannot see each other's processes, so must not share one.
    facts = [Process.of(anchor_pid), os.uname().nodename, os.readlink("/proc/self/ns/pid")]
    facts += [os.environ.get(name) for name in _JOB_VARIABLES]
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()
