"""Records a call of MPI_Abort, which would otherwise end the rank without a trace."""

import functools
from typing import Any

from mpi4py import MPI

from ddp_watchdog.rank.patching import Method, patch
from ddp_watchdog.rank.watchdog import Watchdog


@functools.cache
def record_aborts(watchdog: Watchdog) -> None:
    def recording(original: Method) -> Method:
        def call(self: MPI.Comm, errorcode: int = 0) -> Any:
            watchdog.record_abort(errorcode)
            return original(self, errorcode)

        return call

    patch(MPI.Comm, "Abort", recording)
