"""Journals the locks of windows with their targets, so that a lock's holder can be found."""

import functools
from sys import _getframe
from typing import Any

from mpi4py import MPI

from ddp_watchdog.journal.writer import describe
from ddp_watchdog.model.evidence import ANY, Kind
from ddp_watchdog.rank.patching import Method, Patch
from ddp_watchdog.recorders.mpi.opaque import opaque
from ddp_watchdog.recorders.mpi.tracker import Tracker


def _lock(rank: int, lock_type: int = MPI.LOCK_EXCLUSIVE, *_: Any, **__: Any) -> tuple[int, str]:
    return rank, "exclusive" if lock_type == MPI.LOCK_EXCLUSIVE else "shared"


# Each function takes the call's arguments. It returns the target rank, or None for all ranks, and
# the type of lock.
_CALLS: dict[str, Any] = {
    "Lock": _lock,
    "Unlock": lambda rank: (rank, ""),
    "Lock_all": lambda *_, **__: (None, "shared"),
    "Unlock_all": lambda: (None, ""),
}


def intercept_locks(tracker: Tracker, patch: Patch) -> None:
    for name in _CALLS:
        patch(MPI.Win, name, functools.partial(_journalled, tracker, name))


def _journalled(tracker: Tracker, name: str, original: Method) -> Method:
    journal = tracker.journal
    op = f"win_{name.lower()}"
    read = _CALLS[name]
    unknown = opaque(journal, op, Kind.SHARED, original)
    descriptions = {t: describe(Kind.SHARED, op, 0, t) for t in ("", "exclusive", "shared")}

    def call(self: MPI.Win, /, *args: Any, **kwargs: Any) -> Any:
        window = tracker.comms[self.handle]
        thread_log = journal.thread_log()
        peer = None
        try:
            target, lock_type = read(*args, **kwargs)
            if window and (target is None or 0 <= target < window.size):
                peer = ANY if target is None else window.peers[target]
        except (TypeError, ValueError):  # mpi4py itself reports bad arguments
            pass
        if not window or peer is None or thread_log.open:
            return unknown(self, *args, **kwargs)
        thread_log.begin(descriptions[lock_type], window.index, 0, 0, peer, ANY, _getframe(1))
        try:
            return original(self, *args, **kwargs)
        finally:
            thread_log.end()

    return call
