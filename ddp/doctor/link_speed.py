"""Which echoes to time on a link, and what their times say of it."""

import statistics
from collections.abc import Callable

from ddp.doctor.facts import Link

SIZES = (8, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20)
_REPEATS = 5
# Long beside the wait for a core on a busy host, which would otherwise pass for a slow link.
# The next size may take four times as long, and must still fit in a round.
_LONG_ENOUGH_S = 0.2


def measure(hosts: tuple[str, str], time_echo: Callable[[int], float | None]) -> Link:
    """Measure a link's latency with the smallest echo, and its rate with larger and larger ones.

    `time_echo` gives the seconds for that many bytes to go and return, or None if they are lost.
    """
    latency_us = megabits = None
    for size in SIZES:
        times: list[float] = []
        while len(times) < 2 or (len(times) < _REPEATS and sum(times[1:]) < _LONG_ENOUGH_S):
            if (seconds := time_echo(size)) is None:
                return Link(hosts, latency_us, megabits, lost_bytes=size)
            times.append(seconds)
        if latency_us is None:
            latency_us = round(min(times) / 2 * 1e6, 1)
            continue
        # Leave out the first echo: a link with a rate limit lets one burst through at once.
        usual_s = statistics.median(times[1:])
        megabits = round(2 * size * 8 / usual_s / 1e6, 1)
        if usual_s > _LONG_ENOUGH_S:
            break
    return Link(hosts, latency_us, megabits)
