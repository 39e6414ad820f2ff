"""Finds memory that grows steadily, and tells when it will reach its limit."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

from ddp_watchdog.diagnosis.running.history import PARTS, History
from ddp_watchdog.model.evidence import RankSnapshot
from ddp_watchdog.model.trends import Growth, Limit, Reading

_SCALES_S = tuple(1.5**power for power in range(24))  # from a second to three hours
_USE: dict[Limit, Callable[[Reading], int]] = {
    Limit.HOST: lambda reading: reading.resident_bytes,
    Limit.ADDRESS_SPACE: lambda reading: reading.virtual_bytes,
    Limit.GPU: lambda reading: reading.account.gpu_bytes,
}
_UNEVENNESS = 2.5  # by this factor, the rate of a part may differ from the usual one
# A cache that fills looks like a leak. So growth is a finding only once it has used a quarter of
# the room that it had, which is when the time left is three times as long as it has lasted.
_SOON = 3.0
_MINOR = 0.1  # of the fastest rank's rate


def find_growths(
    ranks: Mapping[int, RankSnapshot],
    histories: Mapping[int, History],
    free_bytes: Callable[[int, Limit], int | None],
    now_s: float,
) -> Iterator[Growth]:
    """Yield the steady growths of a host's ranks. `free_bytes` is None where there is no limit."""
    rates: dict[Limit, dict[int, tuple[float, float]]] = {limit: {} for limit in Limit}
    for number in ranks:
        for scale_s in _SCALES_S:
            if len(marks := histories[number].bounds(scale_s, now_s)) <= PARTS:
                break
            for limit, use in _USE.items():
                if rate := _steady_rate([(mark.seen_at, use(mark.reading)) for mark in marks]):
                    # The longest window tells how long it has lasted, and the shortest how fast.
                    recent, _ = rates[limit].get(number, (rate, 0.0))
                    rates[limit][number] = min(rate, recent), marks[-1].seen_at - marks[0].seen_at
    for limit, growing in rates.items():
        together = sum(rate for rate, _ in growing.values())
        for number, (rate, observed_s) in growing.items():
            if (free := free_bytes(number, limit)) is not None:
                yield Growth(
                    rank=number,
                    host=ranks[number].host,
                    limit=limit,
                    bytes_per_s=rate,
                    free_bytes=free,
                    left_s=free / (together if limit is Limit.HOST else rate),
                    observed_s=observed_s,
                    step=ranks[number].step,
                )


def _steady_rate(uses: Sequence[tuple[float, int]]) -> float:
    """Return the bytes a second if they are about the same in each part, and otherwise 0."""
    rates = [(b - a) / (end - start) for (start, a), (end, b) in itertools.pairwise(uses)]
    usual = statistics.median(rates)
    is_even = all(usual / _UNEVENNESS <= rate <= usual * _UNEVENNESS for rate in rates)
    return usual if usual > 0 and is_even else 0.0


def urgent_growths(growths: Sequence[Growth], named: set[int]) -> list[Growth]:
    """Return the growths behind a limit that will soon be reached, the most urgent first."""
    new = (growth for growth in growths if growth.rank not in named)
    ordered = sorted(new, key=lambda growth: (growth.left_s, -growth.bytes_per_s))
    first = next((g for g in ordered if g.left_s <= _SOON * g.observed_s), None)
    if not first:
        return []
    alike = (g for g in ordered if g.limit is first.limit and g is not first)
    notable = (g for g in alike if g.bytes_per_s >= _MINOR * first.bytes_per_s)
    return [first, *(growth for growth in notable if growth.left_s <= _SOON * first.left_s)]
