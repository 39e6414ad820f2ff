"""Waits that spin briefly and then sleep, so that waiting for a late rank leaves the core free."""

import os
import threading
import time
from collections.abc import Callable

_SPIN_S = 0.002
_CHECK_AFTER_S = 0.1
_LONGEST_NAP_S = 0.01

# Work that every wait must push on, because MPI allows no thread to do it.
background_work: list[Callable[[], object]] = []


Check = Callable[[float], None]  # is told how long a wait has lasted, and may end it by raising


class _TimeoutCheck(threading.local):
    """The check for this thread's argument checks. A wait for data cannot be left, since MPI would go
    on using its buffers.
    """

    check: Check | None = None


timeout_check = _TimeoutCheck()


def wait_until(is_done: Callable[[], object], check: Check | None = None) -> None:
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
