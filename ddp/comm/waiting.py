"""Waits that spin briefly and then sleep, so that waiting for a late rank leaves the core free."""

import os
import time
from collections.abc import Callable

_SPIN_S = 0.002
_LONGEST_NAP_S = 0.01

# Work that every wait must push on, because MPI allows no thread to do it.
background_work: list[Callable[[], object]] = []


def wait_until(is_done: Callable[[], object]) -> None:
    if is_done():
        return
    started = time.perf_counter()
    while not is_done():
        for work in background_work:
            work()
        waited_s = time.perf_counter() - started
        if waited_s < _SPIN_S:
            os.sched_yield()
        else:
            time.sleep(min(waited_s / 100, _LONGEST_NAP_S))
