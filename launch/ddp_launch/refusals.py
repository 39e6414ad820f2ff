"""Tells the user once, from several ranks that cannot talk yet, why their job does not start."""

import sys
import time

from ddp_watchdog.launch.launcher import Launch, detect_launch
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.rank.watchdog import Watchdog

_WAIT_FOR_RANK_ZERO_S = 5.0


class Refusal(UsageError):
    """A usage error that every rank raises by itself, before MPI has started."""


def launcher_mismatch(launch: Launch, library: str) -> Refusal:
    """Make the error for an MPI that has started with fewer ranks than the launcher did."""
    fix = f"Start the job with the mpirun that belongs to {library}, or with `ddp run`."
    if launch.launcher == "srun":
        fix = "Give srun --mpi=pmix (Open MPI) or --mpi=pmi2 (MPICH, Intel MPI)."
    names = {"openmpi": "Open MPI's mpirun", "hydra": "Hydra's mpiexec", "srun": "srun"}
    return Refusal(
        f"{names[launch.launcher]} started {launch.size} ranks, but the MPI library, {library}, "
        f"does not understand it: each rank believes that it is alone.\n{fix}"
    )


def refuse(error: Exception) -> int:
    """Print why the job cannot start, from only one rank if possible. Return the exit code."""
    if Watchdog.running:  # this is no failure to report
        Watchdog.running.journal.mark_finalising()
    if detect_launch().rank:
        # If rank 0 has the same complaint, the launcher ends us during this wait.
        time.sleep(_WAIT_FOR_RANK_ZERO_S)
        if isinstance(error, Refusal):
            return 2
    print(f"ddp: {error}", file=sys.stderr)
    return 2
