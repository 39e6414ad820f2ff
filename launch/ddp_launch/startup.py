"""Takes a rank from its launch to a running MPI. Every entry point goes through it."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from ddp_launch.torchrun import refuse_torchrun
from ddp_launch.transport.arrangement import Arrangement, apply, arrange, unarranged
from ddp_launch.transport.vendors import Wiring
from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.launch.settings import Settings
from ddp_watchdog.model.route import Choice
from ddp_watchdog.rank.registration import hang_timeout_for, register_rank
from ddp_watchdog.rank.watchdog import Watchdog
from ddp_watchdog.system.host_facts import listed_variables

_TOO_LATE = (
    "MPI was started before ddp, so --transport, --iface and --no-shm (or their variables) could "
    "not apply, and MPI chose its own transport. Call ddp.init() before importing mpi4py.MPI."
)


class Startup:
    """Runs the start-up in order: the hosts agree on a transport, the watchdog starts, then MPI."""

    current: ClassVar["Startup | None"] = None

    def __init__(self, settings: Settings, arrangement: Arrangement) -> None:
        Startup.current = self
        self.arrangement = arrangement
        self._wiring: Wiring | None = arrangement.wiring  # until MPI has been told of it
        launch = detect_launch()
        identity = replace(
            register_rank(launch, settings, begins_attempt=False),
            run_dir=str(arrangement.run_dir),
            job_folder=str(arrangement.job_folder),
            route=arrangement.wiring.route,
        )
        self.watchdog = Watchdog.for_mpi(launch.job, identity)

    @classmethod
    def begin(cls, settings: Settings, mpi_has_started: bool = False) -> "Startup":
        """Begin the start-up, or take up the one that an import or a recorder has begun."""
        refuse_torchrun()
        launch = detect_launch()
        if not cls.current and Watchdog.running and Watchdog.running.intercepts_mpi:
            cls(settings, unarranged(settings))
        if self := cls.current:
            self.watchdog.correct(hang_timeout_s=hang_timeout_for(settings))
            if settings.run_dir_named and not self.watchdog.intercepts_mpi:
                plain = unarranged(settings)  # the folder may have been named since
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
        wiring = self._wiring
        self._wiring = None
        if wiring:
            self.watchdog.correct(route=apply(wiring, library), variables=listed_variables())

    @contextlib.contextmanager
    def starting_mpi(self, library: str) -> Iterator[Watchdog]:
        """Apply the transport, and journal the code that runs MPI_Init."""
        self.apply_transport(library)
        with self.watchdog.starting_mpi():
            yield self.watchdog
