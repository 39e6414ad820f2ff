"""Measures the time that Python's garbage collector takes."""

import functools
import gc
import itertools
import time
from collections import deque

# Each holds one pair: how many times it has happened, and the sum of the clock's readings then.
_starts: deque[tuple[int, int]] = deque([(0, 0)], maxlen=1)
_stops: deque[tuple[int, int]] = deque([(0, 0)], maxlen=1)
_total_s = 0.0


def _adding_the_time_to(latest: deque[tuple[int, int]]) -> property:
    sums = enumerate(itertools.accumulate(iter(time.monotonic_ns, None)), start=1)
    return property(functools.partial(next, map(latest.append, sums)))


class _Phases:
    """The collector passes "start" or "stop" to its callback, which reads that attribute.

    No line of Python runs for that. Python would run a pending signal's handler in such a line, and
    the collector would then drop the handler's exception, such as that of a Ctrl-C.
    """

    start = _adding_the_time_to(_starts)
    stop = _adding_the_time_to(_stops)


@functools.cache
def start_measuring() -> None:
    gc.callbacks.append(functools.partial(getattr, _Phases()))


def total_s() -> float:
    """Return the time of all the collections that have ended."""
    global _total_s
    started, start_sum = _starts[0]
    stopped, stop_sum = _stops[0]
    if started == stopped:
        _total_s = (stop_sum - start_sum) / 1e9
    return _total_s
