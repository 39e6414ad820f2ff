"""Finds the slow rank of a job on one host. The caller supplies the time."""

import statistics
from collections import Counter, defaultdict

from ddp_watchdog.model.evidence import JobSnapshot

_WINDOW_S = 2.0
FEWEST_CALLS = 3  # in a window, so that one long pause is not taken for slowness
NOTABLE_SHARE = 0.15
WINDOWS = 3  # in a row


class Stragglers:
    """Finds the slow rank, which is the one that waits least in collectives."""

    def __init__(self) -> None:
        self._start: tuple[float, dict[int, float], int] | None = None
        self._first_s: float | None = None
        self._latest_s = 0.0
        self._streak: Counter[int] = Counter()
        self._cost_s: dict[int, float] = defaultdict(float)
        self._named: dict[int, str] = {}

    def observe(self, job: JobSnapshot, now_s: float) -> str | None:
        """Return a warning the first time that a rank proves persistently slow."""
        ranks = job.ranks.values()
        waited = {rank.rank: rank.waited_s for rank in ranks}
        calls = min((sum(c.completed for c in r.counts.values()) for r in ranks), default=0)
        if len(waited) < 2 or self._start is None or self._start[1].keys() != waited.keys():
            self._start = now_s, waited, calls
            return None
        then_s, before, earlier_calls = self._start
        if now_s - then_s < _WINDOW_S or calls - earlier_calls < FEWEST_CALLS:
            return None
        self._start = (now_s, waited, calls)
        self._latest_s = now_s
        self._first_s = then_s if self._first_s is None else self._first_s

        (least, slowest), *others = sorted((waited[r] - before[r], r) for r in waited)
        notable = others[0][0] - least > NOTABLE_SHARE * (now_s - then_s)
        self._streak = Counter({slowest: self._streak[slowest] + 1} if notable else {})
        if notable:
            self._cost_s[slowest] += statistics.median(wait for wait, _ in others) - least
        if self._streak[slowest] < WINDOWS or slowest in self._named:
            return None
        self._named[slowest] = job.ranks[slowest].host
        return self._sentence(slowest, "is", "so far")

    def summary(self) -> list[str]:
        return [self._sentence(rank, "was", "in all") for rank in sorted(self._named)]

    def _sentence(self, rank: int, verb: str, when: str) -> str:
        cost_s = self._cost_s[rank]
        length_s = self._latest_s - (self._first_s or 0)
        return f"{slow_sentence(rank, self._named[rank], verb, cost_s, length_s)} {when}."


def slow_sentence(rank: int, host: str, verb: str, cost_s: float, length_s: float) -> str:
    cost = f"it cost the others {cost_s:.1f} s of {length_s:.0f} s"
    return f"rank {rank} on host {host} {verb} slow: {cost}"
