"""Keeps a rank's totals over the run, in memory that does not grow with it.

A mark is set only when one of the rank's waits has ended. So the stretch between two marks holds
whole rounds of work and waiting, and a single pause lies in a single stretch, however long it is.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from ddp_watchdog.model.evidence import ANY, RankSnapshot, Traffic
from ddp_watchdog.model.trends import Part, Reading, Window

PARTS = 5  # in a full window
SCALES_S = (1, 3, 9, 27, 81)  # so that a pause which comes only every minute is found too
_NEARLY = 0.9  # looks come a little irregularly
_MARKS_PER_DOUBLING = 12  # of age
_MOST_ON_THE_TIMELINE = 120
_MOST_PEERS = 16
_STEPS_HAVE_ENDED_S, _STEPS_HAVE_ENDED = 60.0, 10  # after both: seconds, and lengths of a step


class Mark(NamedTuple):
    """A rank's totals at one look."""

    seen_at: float
    reading: Reading
    step: int
    calls: int  # on its busiest communicator, or with its busiest peer
    traffic: Mapping[int, Traffic]


class History:
    """The marks of one rank. The older they are, the fewer are kept."""

    def __init__(self) -> None:
        self._marks: list[Mark] = []
        self._timeline: list[Mark] = []
        self._timeline_spacing_s = 1.0
        self._step = 0
        self._stepped_at_s = self._step_s = 0.0

    def add(self, rank: RankSnapshot, reading: Reading, now_s: float) -> None:
        """Set a mark, if a wait has ended since the last one."""
        step = rank.step or 0
        is_within_a_step = self._follow_steps(step, now_s)
        last = self._marks[-1] if self._marks else None
        if last and reading.account.on_gpu != last.reading.account.on_gpu:  # it has another clock
            self._marks, self._timeline = [], []
        elif last and reading.account.at <= last.reading.account.at:
            return
        elif last and step < last.step:  # it has begun to train another model
            self._marks = []
        elif last and is_within_a_step and step == last.step:
            return
        if reading.account.at:
            traffic = rank.traffic if len(rank.traffic) <= _MOST_PEERS else {}
            collectives = (counts.completed for counts in rank.counts.values())
            calls = max((*collectives, *map(max, rank.traffic.values())), default=0)
            self._keep(Mark(now_s, reading, step, calls, traffic))

    def _follow_steps(self, step: int, now_s: float) -> bool:
        """Return whether it makes steps. Their phases differ, so then only whole ones count."""
        if step != self._step:
            self._step_s = now_s - self._stepped_at_s if self._step else 0.0
            self._step, self._stepped_at_s = step, now_s
        longest_s = max(_STEPS_HAVE_ENDED_S, _STEPS_HAVE_ENDED * self._step_s)
        return bool(step) and now_s - self._stepped_at_s < longest_s

    def _keep(self, mark: Mark) -> None:
        kept = self._marks[:1]
        for old, following in itertools.pairwise([*self._marks[1:], mark]):
            age_s = mark.seen_at - following.seen_at
            if following.seen_at - kept[-1].seen_at > age_s / _MARKS_PER_DOUBLING:
                kept.append(old)
        self._marks = [*kept, mark]
        line = self._timeline
        if not line or mark.seen_at - line[-1].seen_at >= _NEARLY * self._timeline_spacing_s:
            line.append(mark)
        if len(line) > _MOST_ON_THE_TIMELINE:
            del line[1::2]
            self._timeline_spacing_s *= 2

    def bounds(self, scale_s: float, now_s: float) -> list[Mark]:
        """Return the marks around the latest parts of at least that length, oldest first.

        There are none if the rank has set no mark for much longer than it used to take.
        """
        chosen = self._marks[-1:]
        for mark in reversed(self._marks):
            if chosen[-1].seen_at - mark.seen_at >= _NEARLY * scale_s:
                chosen.append(mark)
                if len(chosen) > PARTS:
                    break
        gaps_s = [later.seen_at - earlier.seen_at for later, earlier in itertools.pairwise(chosen)]
        is_fresh = gaps_s and now_s - chosen[0].seen_at <= 2 * max(gaps_s)
        return chosen[::-1] if is_fresh else []

    def windows(self, now_s: float) -> dict[int, Window]:
        """Return a window for each scale, unless the rank has polled in it."""
        windows = {}
        for scale_s in SCALES_S:
            marks = self.bounds(scale_s, now_s)
            if len({mark.reading.account.failed_polls for mark in marks}) == 1:
                windows[scale_s] = _window(marks)
        return windows

    def timeline(self) -> tuple[Part, ...]:
        """Return the parts of the whole run."""
        marks = self._timeline[:-1] + self._marks[-1:]
        return tuple(itertools.starmap(_part, itertools.pairwise(marks)))


def _window(marks: list[Mark]) -> Window:
    first = marks[0]
    last = marks[-1]
    seconds = last.seen_at - first.seen_at
    counts = {
        peer: Traffic(
            *(a - b for a, b in zip(now, first.traffic.get(peer, Traffic()), strict=True))
        )
        for peer, now in last.traffic.items()
    }
    return Window(
        parts=tuple(itertools.starmap(_part, itertools.pairwise(marks))),
        rounds_per_part=(last.step - first.step or last.calls - first.calls) / (len(marks) - 1),
        sent={peer: count.sent / seconds for peer, count in counts.items() if count.sent},
        received={peer: c.received / seconds for peer, c in counts.items() if c.received},
        receives_from_any=bool(counts.get(ANY, Traffic()).receives_posted),
    )


def _part(start: Mark, end: Mark) -> Part:
    before = start.reading.account
    after = end.reading.account
    seconds = end.seen_at - start.seen_at

    def share(spent_s: float, of_s: float = seconds) -> float:
        return round(min(spent_s / of_s, 1.0), 3)

    return Part(
        seconds=round(seconds, 3),
        waited=share(after.waited_s - before.waited_s, after.at - before.at),
        input=share(after.input_s - before.input_s),
        gc=share(after.gc_s - before.gc_s),
        queued=share(end.reading.queued_s - start.reading.queued_s),
        gpu_idle=share(after.gpu_idle_s - before.gpu_idle_s),
        steps=max(end.step - start.step, 0),
    )
