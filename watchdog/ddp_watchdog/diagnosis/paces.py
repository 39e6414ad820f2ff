"""Finds a slow rank among several hosts. The caller supplies the time.

Hosts look at their ranks at different moments, on unrelated clocks. So ranks are compared by how
long each worked, outside collectives, between the same two calls. A slow link adds to every
rank's waiting, and to no rank's work.
"""

import itertools
import math
import statistics
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ddp_watchdog.diagnosis.stragglers import FEWEST_CALLS, NOTABLE_SHARE, WINDOWS, slow_sentence
from ddp_watchdog.model.evidence import JobSnapshot, Kind, RankSnapshot

_MARKS = 48
# A wait is counted only once it ends, so a mark may take the time since the last look for work.
_LONGEST_GAP_S = 0.65
_WINDOW_S = 3.0  # long enough that this error cannot make three windows look slow


class Mark(NamedTuple):
    """How far a rank had come at one look. Only differences between its marks have a meaning."""

    calls: int  # completed on communicators of all ranks, so comparable between ranks
    clock_s: float
    worked_s: float


@dataclass(frozen=True)
class Pace:
    """The latest marks of the rank that works longest on its host."""

    rank: int
    host: str
    ranks_on_host: int
    marks: tuple[Mark, ...]


class PaceLog:
    """Keeps the marks of one host's ranks."""

    def __init__(self, lag_s: float) -> None:
        """Space the marks so that they reach back far enough for a reader that is `lag_s` late."""
        self._spacing_s = max(0.4, 2 * lag_s / _MARKS)
        self._marks: dict[int, deque[Mark]] = defaultdict(lambda: deque(maxlen=_MARKS))
        self._job = JobSnapshot(0, {})
        self._looked_s = -math.inf

    def observe(self, job: JobSnapshot, now_s: float) -> None:
        for number, rank in job.ranks.items():
            before = self._job.ranks.get(number)
            marks = self._marks[number]
            if not before or rank.forgot_communicators or _has_uncounted_waits(rank, before):
                marks.clear()
                continue
            fresh = rank.waited_s > before.waited_s and now_s - self._looked_s <= _LONGEST_GAP_S
            everyones = (name for name in rank.counts if len(job.members(name)) == job.size)
            calls = sum(rank.counts[name].completed for name in everyones)
            last = marks[-1] if marks else Mark(0, -math.inf, 0.0)
            if fresh and calls > last.calls and now_s - last.clock_s >= self._spacing_s:
                marks.append(Mark(calls, round(now_s, 2), round(now_s - rank.waited_s, 2)))
        self._job = job
        self._looked_s = now_s

    def slowest(self) -> Pace | None:
        """Return the marks of the rank that works longest.

        Sending only one keeps the record small.
        """
        ranks = self._job.ranks
        if not ranks or any(len(self._marks[number]) < 2 for number in ranks):
            return None

        def share_worked(number: int) -> float:
            first = self._marks[number][0]
            last = self._marks[number][-1]
            return (last.worked_s - first.worked_s) / (last.clock_s - first.clock_s)

        number = max(ranks, key=share_worked)
        return Pace(number, ranks[number].host, len(ranks), tuple(self._marks[number]))


def _has_uncounted_waits(rank: RankSnapshot, before: RankSnapshot) -> bool:
    """Whether the rank waited for a message or polled. That time would be taken for work."""
    other_waits = (not call.collective and call.kind is not Kind.LOCAL for call in rank.waits)
    return rank.traffic != before.traffic or bool(rank.polled) or any(other_waits)


def find_slow_rank(paces: Sequence[Pace], size: int) -> tuple[int, str] | None:
    """Return the slow rank and a warning, if there is one.

    It needs a record from every host, since any of them might have a slower rank.
    """
    if len(paces) < 2 or sum(pace.ranks_on_host for pace in paces) != size:
        return None
    first = max(pace.marks[0].calls for pace in paces)
    last = min(pace.marks[-1].calls for pace in paces)
    if first >= last:
        return None
    suspect = max(paces, key=lambda pace: _worked_about_s(pace, first, last))
    others = [pace for pace in paces if pace is not suspect]
    marks = [mark for mark in suspect.marks if first < mark.calls < last]
    if len(marks) <= WINDOWS:
        return None
    bounds = [marks[(len(marks) - 1) * place // WINDOWS] for place in range(WINDOWS + 1)]
    for start, end in itertools.pairwise(bounds):
        length_s = end.clock_s - start.clock_s
        most_s = max(_worked_at_most_s(pace, start.calls, end.calls) for pace in others)
        notable = end.worked_s - start.worked_s - most_s > NOTABLE_SHARE * length_s
        if not notable or length_s < _WINDOW_S or end.calls - start.calls < FEWEST_CALLS:
            return None
    start = marks[0]
    end = marks[-1]
    usual_s = statistics.median(_worked_about_s(pace, start.calls, end.calls) for pace in others)
    cost_s = end.worked_s - start.worked_s - usual_s
    length_s = end.clock_s - start.clock_s
    sentence = slow_sentence(suspect.rank, suspect.host, "is", cost_s, length_s)
    return suspect.rank, f"{sentence} lately."


def _worked_at_most_s(pace: Pace, first: int, last: int) -> float:
    """Return an upper bound on the work between two calls, from the marks on either side."""
    before = bisect_left(pace.marks, first, key=lambda mark: mark.calls) - 1
    after = bisect_right(pace.marks, last, key=lambda mark: mark.calls)
    return pace.marks[after].worked_s - pace.marks[before].worked_s


def _worked_about_s(pace: Pace, first: int, last: int) -> float:
    """Estimate the work between two calls, assuming an even rate of calls between marks."""

    def until(calls: int) -> float:
        place = bisect_left(pace.marks, calls, lo=1, key=lambda mark: mark.calls)
        before = pace.marks[place - 1]
        after = pace.marks[place]
        part = (calls - before.calls) / (after.calls - before.calls)
        return before.worked_s + part * (after.worked_s - before.worked_s)

    return until(last) - until(first)
