"""Installs the wrappers for every kind of mpi4py call, once MPI has started."""

import functools
from typing import Any

from mpi4py import MPI

from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.rank.patching import Method, patch
from ddp_watchdog.rank.watchdog import Watchdog
from ddp_watchdog.recorders.mpi.aborts import record_aborts
from ddp_watchdog.recorders.mpi.collectives import intercept_collectives
from ddp_watchdog.recorders.mpi.exit_handlers import allow_for_exit_handlers
from ddp_watchdog.recorders.mpi.handing_over import HandOver
from ddp_watchdog.recorders.mpi.locks import intercept_locks
from ddp_watchdog.recorders.mpi.messages import intercept_messages
from ddp_watchdog.recorders.mpi.opaque import intercept_opaque_calls
from ddp_watchdog.recorders.mpi.requests import intercept_requests
from ddp_watchdog.recorders.mpi.tracker import Tracker
from ddp_watchdog.recorders.native.sharing import CompiledRecorder
from ddp_watchdog.recorders.partly_watched import has_unwatched_neighbours
from ddp_watchdog.system.host_facts import mpi_name


def intercept(watchdog: Watchdog) -> None:
    watchdog.note_mpi(mpi_name(*MPI.get_vendor()), MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)
    if has_unwatched_neighbours(JournalFolder(watchdog.scratch)):
        watchdog.correct(hang_timeout_s=0.0)
    journal = watchdog.journal
    compiled = CompiledRecorder.join(journal, watchdog.scratch)
    tracker = Tracker(journal, compiled)
    hand_over = compiled and HandOver(journal, compiled.library)
    install = hand_over.patch if hand_over and hand_over.is_possible() else patch
    intercept_collectives(tracker, install)
    intercept_messages(tracker, install)
    intercept_requests(tracker, install)
    intercept_locks(tracker, install)
    intercept_opaque_calls(journal, install)
    record_aborts(watchdog)
    allow_for_exit_handlers(watchdog)
    for name in ("Spawn", "Spawn_multiple", "Accept", "Connect", "Join"):
        for cls in (MPI.Comm, MPI.Intracomm):
            patch(cls, name, functools.partial(_connect_to_other_job, watchdog))


def _connect_to_other_job(watchdog: Watchdog, original: Method) -> Method:
    def call(*args: Any, **kwargs: Any) -> Any:
        # The job may now wait for processes that we cannot see, so turn the hang timeout off.
        watchdog.correct(hang_timeout_s=0.0)
        return original(*args, **kwargs)

    return call
