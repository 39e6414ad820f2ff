"""A rank's way from the launcher to a running MPI, which every entry point takes."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from ddp_launch.torchrun import refuse_torchrun
from ddp_launch.transport.arrangement import Arrangement, apply, arrange, unarranged
from ddp_launch.transport.vendors import Wiring
from ddp_watchdog.journal.folder import Identity
from ddp_watchdog.launch.launcher import Launch, detect_launch
from ddp_watchdog.launch.settings import RUN_ID, WATCH, Settings
from ddp_watchdog.launch.slurm import note_run_dir
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.route import Choice
from ddp_watchdog.monitor.post_mortem import close_earlier_attempt
from ddp_watchdog.rank.watchdog import Watchdog, is_interactive
from ddp_watchdog.system.host_facts import listed_variables
from ddp_watchdog.system.memory import KillCounter
from ddp_watchdog.system.processes import Process

_TOO_LATE = (
    "MPI was started before ddp, so --transport, --iface and --no-shm (or their variables) could "
    "not apply, and MPI chose its own transport. Call ddp.init() before importing mpi4py.MPI."
)


class Startup:
    """The hosts agree on a transport, the watchdog starts, and only then does MPI."""

    current: ClassVar["Startup | None"] = None

    def __init__(
        self, settings: Settings, arrangement: Arrangement, launch: Launch | None = None
    ) -> None:
        Startup.current, self.arrangement = self, arrangement
        self._wiring: Wiring | None = arrangement.wiring  # until MPI has been told of it
        self.intercepts = False  # the program's own calls of mpi4py are journalled
        launch = launch or detect_launch()
        if launch.rank == 0:
            note_run_dir(arrangement.run_dir)
        identity = identify(Process.of(os.getpid()), launch, settings, arrangement)
        running = Watchdog.running
        if running and running.job == launch.job and not running.forked:  # for torch.distributed
            running.correct(**vars(identity))
            self.watchdog = running
        else:
            self.watchdog = Watchdog(launch.job, identity)
        self.channel = self.watchdog.journal.open_channel("startup")

    @classmethod
    def begin(cls, settings: Settings, mpi_has_started: bool = False) -> "Startup":
        """Or take up the one that an import, or `ddp.watch`, has begun."""
        refuse_torchrun()
        launch = detect_launch()
        if self := cls.current:
            self.watchdog.correct(hang_timeout_s=_timeout_s(settings))
            if settings.run_dir_named and not self.intercepts:  # it may have been named since
                plain = unarranged(settings)
                self.watchdog.correct(run_dir=str(plain.run_dir), job_folder=str(plain.job_folder))
            if self.watchdog.identity.route.networked:
                return self
            self._wiring = None if mpi_has_started else arrange(settings).wiring
        else:
            self = cls(settings, unarranged(settings) if mpi_has_started else arrange(settings))
        wanted = launch.spans_hosts or (settings.choice != Choice("auto") and launch.size > 1)
        if mpi_has_started and wanted and launch.rank == 0:
            print(f"ddp: warning: {_TOO_LATE}", file=sys.stderr, flush=True)
        return self

    def apply_transport(self, library: str) -> None:
        """Set the variables of the MPI library that has this version text."""
        wiring, self._wiring = self._wiring, None
        if wiring:
            self.watchdog.correct(route=apply(wiring, library), variables=listed_variables())

    @contextlib.contextmanager
    def starting_mpi(self, library: str) -> Iterator[None]:
        """Around whatever runs MPI_Init, which waits for every rank."""
        self.apply_transport(library)
        with self.watchdog.journal.collective(self.channel, "init"):
            yield


def identify(
    process: Process, launch: Launch, settings: Settings, arrangement: Arrangement
) -> Identity:
    return Identity(
        launch.rank,
        launch.size,
        socket.gethostname(),
        process.pid,
        process.start_ticks,
        str(arrangement.run_dir),
        _timeout_s(settings),
        settings.share_evidence,
        variables=listed_variables(),
        attempt=launch.attempt,
        job_folder=str(arrangement.job_folder),
        route=arrangement.wiring.route,
        launcher=launch.own_daemon,
        launcher_kills_at_once=launch.launcher == "hydra",
        launcher_is_mpirun=launch.is_beside_mpirun,
        memory_kills=KillCounter.of_this_process(),
        parent=launch.parent if WATCH in os.environ else None,
        rank_variable=launch.rank_variable,
        start_timeout_s=settings.start_timeout_s,
        supervised=WATCH in os.environ or RUN_ID in os.environ,
    )


def _timeout_s(settings: Settings) -> float:
    # Someone who is thinking at a prompt has not hung.
    return 0.0 if is_interactive() else settings.hang_timeout_s


def begin_attempt(run_dir: Path) -> None:
    """For rank 0. A folder that the user named is made now, so that `ddp status` can use it."""
    with ignoring(OSError):
        if os.environ.get("DDP_RUN_DIR"):
            run_dir.mkdir(parents=True, exist_ok=True)
        close_earlier_attempt(run_dir)
