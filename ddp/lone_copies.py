"""Warns of a script that a launcher started several times, and that never joined the job."""

import os
import sys

_IMPORTED_IN = os.getpid()
_OUR_COMMANDS = ("ddp.cli", "ddp.watch")


def warn_if_never_joined() -> None:
    """At exit, which is the first moment at which that is certain."""
    # A script that raised may have meant to join later.
    if _has_joined() or _is_a_child() or hasattr(sys, "last_value"):
        return
    from ddp_watchdog.launch.launcher import detect_launch

    launch = detect_launch()
    if launch.size > 1 and launch.rank == 0 and sys.modules.keys().isdisjoint(_OUR_COMMANDS):
        print(
            f"ddp: warning: the launcher started {launch.size} ranks, but this program never "
            "called ddp.init() or init_process_group, so each ran as a lone copy.\n"
            "If it joins only where RANK is set, start it with `ddp run`, which sets that.",
            file=sys.stderr,
        )


def _has_joined() -> bool:
    """Through us, through torch.distributed, or through mpi4py alone."""
    modules = sys.modules
    # torch keeps this name after the process group is destroyed.
    backend = getattr(modules.get("torch.distributed.distributed_c10d"), "_backend", None)
    if backend not in (None, "undefined"):
        return True
    session = modules.get("ddp.session")
    return bool(session.may_have_joined()) if session else "mpi4py.MPI" in modules


def _is_a_child() -> bool:
    """A rank's child inherits the launcher's variables."""
    from ddp_watchdog.launch.settings import RANK_PID

    processes = sys.modules.get("multiprocessing.process")
    mine = str(os.getpid())
    of_a_rank = os.environ.get(RANK_PID, mine) != mine
    return (
        os.getpid() != _IMPORTED_IN or of_a_rank or bool(processes and processes.parent_process())
    )
