"""Tells the diagnosis when a rank that counts as finished may yet make calls."""

import atexit
from typing import Any

from ddp_watchdog.model.evidence import WHILE_EXITING
from ddp_watchdog.model.frames import is_users_file
from ddp_watchdog.rank.watchdog import Watchdog
from ddp_watchdog.recorders.mpi.tracker import Tracker


class _Collector(list[Any]):
    """`atexit` shows its handlers only by comparing each with one that is to be unregistered."""

    def __eq__(self, handler: object) -> bool:
        self.append(handler)
        return False


def allow_for_exit_handlers(tracker: Tracker, watchdog: Watchdog) -> None:
    """A handler that the program registered before MPI started runs after the watchdog's own."""

    def leave_counts_open() -> None:
        for comm in filter(None, list(tracker.comms.values())):
            comm.channel.trust_until(WHILE_EXITING)

    atexit.unregister(handlers := _Collector())  # type: ignore[arg-type]
    codes = (getattr(getattr(each, "func", each), "__code__", None) for each in handlers)
    if any(code and is_users_file(code.co_filename) for code in codes):
        watchdog.before_close.append(leave_counts_open)
