"""Lets a program's own timeout raise in the ranks that wait, in place of ending the job."""

from collections.abc import Callable

from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import JobSnapshot, RankSnapshot
from ddp_watchdog.sources.collector import HostCollector

# A proved hang ends the job at once, unless the program's own timeout is at most this long.
_WORTH_WAITING_S = 10.0
_TO_RAISE_S = 5.0  # for ranks to raise; one inside a transfer cannot, and is then ended


class TimeoutGrace:
    """Delays the end of a job, so that its waiting ranks can raise their own timeout.

    It keeps the conclusion, which become the report if the program does not catch the error.
    """

    def __init__(self, collector: HostCollector, let_ranks_raise: Callable[[], object]) -> None:
        self._collector = collector
        self._let_ranks_raise = let_ranks_raise
        self._held: Conclusion | None = None
        self._until_s = self._silent_s = 0.0

    def is_running(self) -> bool:
        """Whether the ranks still have time to raise, and nothing has happened since."""
        collector = self._collector
        if collector.silence.seconds < self._silent_s or _is_failing(collector.job):
            self._until_s = 0.0
        return collector.clock_s < self._until_s

    def review(self, found: Conclusion) -> Conclusion | None:
        """Return the conclusion that ends the job, or None if the ranks get time to raise first."""
        if (held := self._held) and self._is_about(held, found):
            return held
        if (left_s := _time_to_timeout_s(found)) is None:
            return found
        self._held = found
        self._silent_s = self._collector.silence.seconds
        self._let_ranks_raise()
        self._until_s = self._collector.clock_s + left_s + _TO_RAISE_S
        return None

    @staticmethod
    def _is_about(held: Conclusion, found: Conclusion) -> bool:
        """Whether the held conclusion applies: the timeout ended a rank, or none could raise."""
        ranks = found.job.ranks
        then = held.job.ranks
        same = [n for n in ranks if n in then and _last_call(ranks[n]) == _last_call(then[n])]
        if _is_failing(found.job):
            return any(ranks[number].timed_out for number in same)
        return all(n in same and ranks[n].waits for n, rank in then.items() if rank.waits)


def _last_call(rank: RankSnapshot) -> object:
    return [(call.comm, call.seq, call.started) for call in rank.recent[-1:]]


def _is_failing(job: JobSnapshot) -> bool:
    failed = any(r.failure or (r.noted and r.noted.is_exit) for r in job.ranks.values())
    return failed or job.has_a_death


def _time_to_timeout_s(found: Conclusion) -> float | None:
    """Return the time left until the program's own timeout.

    Returns None if no timeout is near, or if the job could not go on after one.
    """
    job = found.job
    verdict = found.verdict
    if not verdict.culprits or verdict.versions or job.unseen or _is_failing(job):
        return None
    waiters = (rank for rank in job.ranks.values() if not rank.stopped)
    counts = (rank.counts.get(call.comm) for rank in waiters for call in rank.waits)
    timeout_s = min((each.timeout_s for each in counts if each and each.timeout_s), default=0.0)
    silent_s = found.evidence.silent_s
    if not 0 < timeout_s <= max(silent_s, _WORTH_WAITING_S):
        return None
    return max(timeout_s - silent_s, 0.0)
