"""Starts the watchdog for whichever entry point comes first."""

import contextlib
import os
import socket
import sys
from pathlib import Path

from ddp_launch.launcher import detect_launch
from ddp_launch.settings import Settings
from ddp_launch.slurm import note_run_dir
from ddp_launch.transport import Arrangement, apply, arrange, unarranged
from ddp_watchdog.host_facts import listed_variables
from ddp_watchdog.processes import Process
from ddp_watchdog.report import shelve_report
from ddp_watchdog.route import Choice
from ddp_watchdog.spool import Identity
from ddp_watchdog.watchdog import Watchdog, is_interactive

_TOO_LATE = (
    "MPI was started before ddp, so --transport, --iface and --no-shm (or their variables) could "
    "not apply, and MPI chose its own transport. Call ddp.init() before importing mpi4py.MPI."
)


def connect(settings: Settings, library: str, mpi_has_started: bool) -> Watchdog:
    """Settle the transport, if it is not too late for that, and start the watchdog."""
    if Watchdog.running and Watchdog.running.identity.route.networked:
        arrangement = unarranged(settings)  # ddp.watch has seen to it
    elif mpi_has_started:
        arrangement = unarranged(settings)
        route = arrangement.wiring.route
        if (route.networked or settings.choice != Choice("auto")) and detect_launch().rank == 0:
            print(f"ddp: warning: {_TOO_LATE}", file=sys.stderr, flush=True)
    else:
        arrangement = arrange(settings)
        route = apply(arrangement.wiring, library)
        watchdog = start_watchdog(settings, arrangement)
        watchdog.correct(route=route)
        return watchdog
    return start_watchdog(settings, arrangement)


def start_watchdog(settings: Settings, arrangement: Arrangement) -> Watchdog:
    # Someone who is thinking at a prompt has not hung.
    at_prompt = is_interactive() or "ipykernel" in sys.modules
    timeout_s = 0.0 if at_prompt else settings.hang_timeout_s
    if Watchdog.running:  # the library, used by a program under ddp.watch
        Watchdog.running.correct(hang_timeout_s=timeout_s)
        return Watchdog.running
    launch, me = detect_launch(), Process.of(os.getpid())
    if launch.rank == 0:
        note_run_dir(arrangement.run_dir)
    identity = Identity(
        launch.rank,
        launch.size,
        socket.gethostname(),
        me.pid,
        me.start_ticks,
        str(arrangement.run_dir),
        timeout_s,
        settings.share_evidence,
        variables=listed_variables(),
        attempt=launch.attempt,
        job_folder=str(arrangement.job_folder),
        route=arrangement.wiring.route,
        launcher=launch.own_daemon,
        launcher_kills_at_once=launch.launcher == "hydra",
    )
    return Watchdog(launch.job, identity)


def begin_attempt(run_dir: Path) -> None:
    """For rank 0. A folder that the user named is made now, so that `ddp status` can use it."""
    with contextlib.suppress(OSError):
        if os.environ.get("DDP_RUN_DIR"):
            run_dir.mkdir(parents=True, exist_ok=True)
        shelve_report(run_dir)
