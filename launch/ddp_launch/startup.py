"""Starts the watchdog for whichever entry point comes first."""

import contextlib
import os
import socket
import sys
from pathlib import Path

from ddp_launch.launcher import detect_launch
from ddp_launch.settings import Settings, resolve_settings
from ddp_launch.slurm import note_run_dir
from ddp_launch.transport.arrangement import Arrangement, apply, arrange, unarranged
from ddp_watchdog.journal.folder import Identity
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.route import Choice, Route
from ddp_watchdog.monitor.post_mortem import close_earlier_attempt
from ddp_watchdog.rank.watchdog import Watchdog, is_interactive
from ddp_watchdog.system.host_facts import listed_variables
from ddp_watchdog.system.processes import Process

_TOO_LATE = (
    "MPI was started before ddp, so --transport, --iface and --no-shm (or their variables) could "
    "not apply, and MPI chose its own transport. Call ddp.init() before importing mpi4py.MPI."
)


_settled: Route | UsageError | None = None


def settle_transport_early(library: str) -> None:
    """For when MPI is about to start without a session. `connect` raises any refusal."""
    global _settled
    try:
        _settled = apply(arrange(resolve_settings()).wiring, library)
    except UsageError as error:
        _settled = error


def connect(settings: Settings, library: str, mpi_has_started: bool) -> Watchdog:
    """Settle the transport, if it is not too late for that, and start the watchdog."""
    if isinstance(_settled, UsageError):
        raise _settled
    if Watchdog.running and Watchdog.running.identity.route.networked:
        return start_watchdog(settings, unarranged(settings))  # ddp.watch has seen to it
    arrangement = unarranged(settings) if mpi_has_started else arrange(settings)
    route = _settled or apply(arrangement.wiring, library)
    wanted = route.networked or settings.choice != Choice("auto")
    if mpi_has_started and not _settled and wanted and detect_launch().rank == 0:
        print(f"ddp: warning: {_TOO_LATE}", file=sys.stderr, flush=True)
    watchdog = start_watchdog(settings, arrangement)
    watchdog.correct(route=route)
    return watchdog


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
        close_earlier_attempt(run_dir)
