"""Measures a silence, and finds the timeout that applies to it. The caller supplies the time."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from ddp_watchdog.model.evidence import BUSY_FACTOR, JobSnapshot, RankSnapshot
from ddp_watchdog.model.host_evidence import Activity

# A thread that only polls, spinning or sleeping, stays under one or the other.
_WORKING_POLLER_CORES = 0.2
_WORK_BETWEEN_POLLS_S = 1e-4
_CROWDED_CORES, _LONG_WORK_S = 0.05, 1e-3  # the same limits, on a crowded host
WARN_AFTER_S = 15.0
_SHORTEST_TEARDOWN_S = 10.0  # a healthy exit has waits of its own, such as 5 s for a loader worker
_SHORTEST_OUTSIDE_S = 30.0
_WARN_FACTOR = 10
_SAMPLES_PER_WINDOW = 60


class Work(NamedTuple):
    """A rank's totals so far and its state now, children included."""

    cpu_s: float  # without the threads that are inside MPI or polling it
    io_bytes: int
    polling_cpu_s: float = 0.0
    polls: int = 0
    wants_core: bool = False  # outside MPI
    poller_wants_core: bool = False
    output_bytes: int = 0  # written by the program itself, to its output or to any file

    @property
    def totals(self) -> tuple[float, ...]:
        return self.cpu_s, self.io_bytes, self.polling_cpu_s, self.polls


class SilenceTimer:
    """How long the job has made no progress, and what its ranks have done meanwhile."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._marks: object = None
        self._earlier: deque[float] = deque(maxlen=101)
        self._work: deque[tuple[float, Mapping[int, Work]]] = deque()
        self._polls: dict[int, tuple[int, float]] = {}  # rank -> its count, and when that changed

    def advance(self, job: JobSnapshot, elapsed_s: float) -> None:
        ranks = job.ranks.values()
        marks = [
            (r.rank, None if r.step_is_counted else r.step, r.phase, r.progress, _stage(r))
            for r in ranks
        ]
        living = [rank for rank in ranks if rank.alive]
        if marks != self._marks:
            self._earlier.append(self.seconds + elapsed_s)
            self._marks = marks
            self.restart()
        elif all(rank.stopped for rank in living) or any(rank.debugged for rank in living):
            self.restart()
        else:
            self.seconds += elapsed_s
        for rank in living:
            count, when = self._polls.get(rank.rank, (rank.polls, -math.inf))
            self._polls[rank.rank] = rank.polls, when if count == rank.polls else self.seconds

    def restart(self) -> None:
        self.seconds = 0.0
        self._work.clear()
        self._polls.clear()

    def polled_ago_s(self, job: JobSnapshot) -> dict[int, float]:
        """Return, for each rank that does nothing but poll, the time since it last did."""
        return {
            number: self.seconds - when
            for number, (_, when) in self._polls.items()
            if number in job.ranks and job.ranks[number].polled and math.isfinite(when)
            if (activity := self.activity(number)) and activity.only_polls
        }

    @property
    def unusual_after_s(self) -> float:
        usual = statistics.median(self._earlier) if self._earlier else 0.0
        return max(WARN_AFTER_S, _WARN_FACTOR * usual)

    def wants_work_sample(self, window_s: float) -> bool:
        if not self._work:
            return self.seconds > 0
        gap_s = self.seconds - self._work[-1][0]
        return gap_s > 0 if len(self._work) == 1 else gap_s >= window_s / _SAMPLES_PER_WINDOW

    def add_work_sample(self, work: Mapping[int, Work], window_s: float) -> None:
        self._work.append((self.seconds, work))
        while len(self._work) > 2 and self._work[1][0] <= self.seconds - window_s:
            self._work.popleft()

    def activity(self, rank: int) -> Activity | None:
        """The rank's average over the latest window, or None before two samples."""
        if len(self._work) < 2:
            return None
        (then, before) = self._work[0]
        (now, after) = self._work[-1]
        if rank not in before or rank not in after:
            return None
        # A total that falls means that a child has gone, which is a sign of life too.
        totals = zip(before[rank].totals, after[rank].totals, strict=True)
        cores, bytes_per_s, polling_cores, polls_per_s = (
            abs(b - a) / (now - then) for a, b in totals
        )
        # On a crowded host, or at a low priority, a rank that works may get next to no CPU time.
        samples = [work[rank] for _, work in self._work if rank in work]
        wants_core = 2 * sum(each.wants_core for each in samples) > len(samples)
        poller_wants_core = 2 * sum(each.poller_wants_core for each in samples) > len(samples)
        fewest_cores = 0.0 if poller_wants_core else _CROWDED_CORES
        works = polling_cores > max(_WORKING_POLLER_CORES, polls_per_s * _WORK_BETWEEN_POLLS_S)
        works |= polling_cores > max(fewest_cores, polls_per_s * _LONG_WORK_S)
        only_polls = polls_per_s > 0 and not works
        if not only_polls:
            cores = cores + polling_cores
            wants_core = wants_core or poller_wants_core
        writes = after[rank].output_bytes > before[rank].output_bytes
        return Activity(cores, bytes_per_s, only_polls, wants_core, writes)


def _stage(rank: RankSnapshot) -> object:
    """Identify how far the rank is in its exit. Each new stage counts as progress."""
    return rank.finalising, rank.teardown, rank.finalising and rank.alive


def is_outside_the_job(job: JobSnapshot) -> bool:
    """Whether the ranks have yet to meet, or have all finished, so that none waits for another."""
    ranks = job.ranks.values()
    finished = not job.unseen and all(rank.finalising and not rank.waits for rank in ranks)
    return finished or not any(rank.counts for rank in ranks)


def timeout_in_force(job: JobSnapshot, hang_timeout_s: float) -> float:
    """Return the timeout that applies now. Zero means never.

    A late rank that is in a phase sets it by that phase. Otherwise it is the shortest timeout of
    the communicators that ranks wait on.
    """
    living = [rank for rank in job.ranks.values() if rank.alive and not rank.finalising]
    if is_outside_the_job(job):
        # The program's own code may rightly wait long there, as for a download or an upload.
        if all(rank.teardown for rank in job.ranks.values() if rank.alive):
            return hang_timeout_s and max(hang_timeout_s, _SHORTEST_TEARDOWN_S)
        return hang_timeout_s and max(BUSY_FACTOR * hang_timeout_s, _SHORTEST_OUTSIDE_S)
    late = [rank for rank in living if not any(call.main for call in rank.waits)]
    waited_on = (rank.counts.get(call.comm) for rank in living for call in rank.waits)
    own = [(counts and counts.timeout_s) or hang_timeout_s for counts in waited_on]
    hang_timeout_s = hang_timeout_s and min(own, default=hang_timeout_s)
    timeouts = [
        hang_timeout_s if rank.phase_timeout_s is None else rank.phase_timeout_s
        for rank in [*(late or living), *job.mute.values()]
    ]
    if not late and len(job.ranks) + len(job.mute) < job.size:
        timeouts.append(hang_timeout_s)  # the late rank may be one that we cannot see
    return 0.0 if not hang_timeout_s or 0 in timeouts else max(timeouts, default=hang_timeout_s)
