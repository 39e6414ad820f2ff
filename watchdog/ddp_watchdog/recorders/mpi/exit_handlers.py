"""Allows for a program's exit handlers, which may make calls after the rank has finished."""

import atexit
from typing import Any

from ddp_watchdog.model.evidence import WHILE_EXITING
from ddp_watchdog.model.frames import is_users_file
from ddp_watchdog.rank.watchdog import Watchdog


class _Collector(list[Any]):
    """Collects the handlers of `atexit`, which has no function that lists them.

    `atexit.unregister` compares its argument with each handler, and so passes each to `__eq__`.
    """

    def __eq__(self, handler: object) -> bool:
        self.append(handler)
        return False


def allow_for_exit_handlers(watchdog: Watchdog) -> None:
    """Mark the rank's counts as not final at its exit, if the program has an exit handler.

    A handler that the program registered before MPI started runs after the watchdog's own.
    """
    atexit.unregister(handlers := _Collector())  # type: ignore[arg-type]
    codes = (getattr(getattr(each, "func", each), "__code__", None) for each in handlers)
    if any(code and is_users_file(code.co_filename) for code in codes):
        watchdog.before_close.append(lambda: watchdog.journal.trust_all_until(WHILE_EXITING))
