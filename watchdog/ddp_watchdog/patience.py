"""When a silence deserves a warning, and when it ends the job. The caller supplies the time."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from ddp_watchdog.diagnosis import Cause, Verdict
from ddp_watchdog.evidence import JobSnapshot

BUSY_FACTOR = 10
_BUSY_CORES = 0.05
_BUSY_BYTES_PER_S = 64 * 1024
_WARN_AFTER_S = 15.0
_WARN_FACTOR = 10
_SAMPLES_PER_WINDOW = 60

Work = Mapping[int, tuple[float, int]]  # rank -> CPU seconds and bytes of I/O so far


@dataclass(frozen=True)
class Activity:
    cores: float
    bytes_per_s: float

    @property
    def busy(self) -> bool:
        return self.cores > _BUSY_CORES or self.bytes_per_s > _BUSY_BYTES_PER_S


class Silence:
    """How long the job has made no progress, and what its ranks have done meanwhile."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._marks: object = None
        self._earlier: deque[float] = deque(maxlen=101)
        self._work: deque[tuple[float, Work]] = deque()

    def advance(self, job: JobSnapshot, elapsed_s: float) -> None:
        ranks = job.ranks.values()
        marks = [(r.rank, r.step, r.phase, r.finalising, dict(r.counts)) for r in ranks]
        living = [rank for rank in ranks if rank.alive]
        if marks != self._marks:
            self._earlier.append(self.seconds + elapsed_s)
            self._marks = marks
            self.restart()
        elif all(rank.stopped for rank in living) or any(rank.debugged for rank in living):
            self.restart()
        else:
            self.seconds += elapsed_s

    def restart(self) -> None:
        self.seconds = 0.0
        self._work.clear()

    @property
    def unusual(self) -> bool:
        usual = statistics.median(self._earlier) if self._earlier else 0.0
        return self.seconds >= max(_WARN_AFTER_S, _WARN_FACTOR * usual)

    def wants_work_sample(self, window_s: float) -> bool:
        if not self._work:
            return self.seconds > 0
        return self.seconds - self._work[-1][0] >= window_s / _SAMPLES_PER_WINDOW

    def add_work_sample(self, work: Work, window_s: float) -> None:
        self._work.append((self.seconds, work))
        while len(self._work) > 2 and self._work[1][0] <= self.seconds - window_s:
            self._work.popleft()

    def activity(self, rank: int) -> Activity | None:
        """The rank's average over the latest window, or None before two samples."""
        if len(self._work) < 2:
            return None
        (then, before), (now, after) = self._work[0], self._work[-1]
        if rank not in before or rank not in after:
            return None
        # A total that falls means that a child has gone, which is a sign of life too.
        cpu_s, io_bytes = (abs(b - a) for a, b in zip(before[rank], after[rank], strict=True))
        return Activity(cpu_s / (now - then), io_bytes / (now - then))


def timeout_in_force(job: JobSnapshot, hang_timeout_s: float) -> float:
    """Zero means never. Ranks that are not waiting set it, each by its phase if it is in one."""
    living = [rank for rank in job.ranks.values() if rank.alive and not rank.finalising]
    deciding = [rank for rank in living if not rank.waits] or living
    timeouts = [
        hang_timeout_s if r.phase_timeout_s is None else r.phase_timeout_s for r in deciding
    ]
    return 0.0 if not hang_timeout_s or 0 in timeouts else max(timeouts, default=hang_timeout_s)


def limit_s(verdict: Verdict, silence: Silence, timeout_s: float) -> float:
    """The length of silence at which this verdict ends the job."""
    if not timeout_s:
        return math.inf
    if verdict.cause is Cause.UNDECIDED:
        return BUSY_FACTOR * timeout_s if verdict.waiting else math.inf
    if verdict.cause is Cause.STALLED and any_busy(verdict, silence):
        return BUSY_FACTOR * timeout_s if verdict.waiting else math.inf
    return timeout_s


def any_busy(verdict: Verdict, silence: Silence) -> bool:
    """A rank that has not been measured gets the benefit of the doubt."""
    activities = (silence.activity(rank) for rank in verdict.culprits)
    return any(activity is None or activity.busy for activity in activities)
