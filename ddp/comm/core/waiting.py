"""Waits that spin briefly and then sleep, so that waiting for a late rank leaves the core free."""

import os
import threading
import time
from collections.abc import Callable

_SPIN_S = 0.002
_CHECK_AFTER_S = 0.1
_LONGEST_NAP_S = 0.01

# Where MPI allows no threads, every wait calls these, so that pending messages keep moving.
background_work: list[Callable[[], object]] = []

# Is given the seconds that a wait has lasted, and may end the wait by raising.
Check = Callable[[float], None]


class _TimeoutCheck(threading.local):
    """Holds the `Check` that may end this thread's wait for the other ranks to arrive.

    A wait for data has no such check, since MPI would go on using the tensor's memory.
    """

    current: Check | None = None


timeout_check = _TimeoutCheck()


def wait_until(is_done: Callable[[], object], check: Check | None = None) -> None:
    """Poll `is_done` until it is true. The naps between polls grow with the wait."""
    if is_done():
        return
    started = time.perf_counter()
    while not is_done():
        for work in background_work:
            work()
        waited_s = time.perf_counter() - started
        if check and waited_s > _CHECK_AFTER_S:
            check(waited_s)
        if waited_s < _SPIN_S:
            os.sched_yield()
        else:
            time.sleep(min(waited_s / 100, _LONGEST_NAP_S))
