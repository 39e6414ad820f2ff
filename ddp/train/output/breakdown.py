"""Splits the time of a step into its parts."""

import time
from typing import TYPE_CHECKING, NamedTuple

from ddp.comm.core.timeline import timeline
from ddp_watchdog.report.phrases import duration_text

if TYPE_CHECKING:
    from ddp.comm.core.group import Group

_EXPOSED = "exposed communication"
_LATE = "waiting for the slowest rank"
_PARTS = ("data", "forward", "backward", _EXPOSED, _LATE, "optimizer", "logs and checkpoints")


class _Clocks(NamedTuple):
    now: float
    waited_s: float  # in collectives
    late_s: float  # the part of that spent waiting for the slowest rank


class Breakdown:
    """Adds up the time of each part of a step."""

    def __init__(self, world: "Group") -> None:
        self._world = world
        self._seconds = dict.fromkeys(_PARTS, 0.0)
        self.restart()

    def restart(self) -> None:
        """Leave out the time since the last lap."""
        self._clocks = _Clocks(time.monotonic(), self._world.journal.waited_s, timeline.late_s)

    def lap(self, part: str) -> None:
        """Add the time since the last lap to `part`, apart from any spent in collectives."""
        before = self._clocks
        self.restart()
        after = self._clocks
        waited_s = after.waited_s - before.waited_s
        late_s = after.late_s - before.late_s
        self._seconds[part] += after.now - before.now - waited_s
        self._seconds[_EXPOSED] += waited_s - late_s
        self._seconds[_LATE] += late_s
        timeline.record(part, before.now, after.now, step=self._world.journal.step)

    def summary(self, steps: int, compress: str | None) -> str:
        """Collective. Return a table of each part's mean time, with advice if one stands out."""
        everyones = self._world.exchange([self._seconds[part] for part in _PARTS], "step times")
        columns = [[max(s, 0) / steps for s in column] for column in zip(*everyones, strict=True)]
        means = [sum(column) / len(column) for column in columns]
        lines = [f"A step took {duration_text(sum(means))}, on average over ranks and steps:"]
        for part, mean_s, column in zip(_PARTS, means, columns, strict=True):
            line = f"  {part:30}{duration_text(mean_s):>9}{mean_s / sum(means):6.0%}"
            if part == _LATE and mean_s > sum(means) / 10 and min(column) < mean_s / 2:
                line += f"  (rank {column.index(min(column))} waited least)"
            lines.append(line)
        if means[_PARTS.index(_EXPOSED)] > sum(means) / 3:
            world = self._world
            cure = _remedy(len(world.hosts), compress, world.job.may_share_memory)
            lines.append(f"Communication is over a third of a step. {cure}")
        return "\n".join(lines)


def _remedy(hosts: int, compress: str | None, may_share_memory: bool) -> str:
    if hosts > 1 and compress != "powersgd":
        milder = "" if compress else ", and --compress bf16 half"
        return f"--compress powersgd would send a small share of the bytes{milder} (inexact)."
    if hosts == 1 and not may_share_memory:
        return "Without --no-shm, the ranks would sum in shared memory."
    return "A larger --batch-size, or --accumulate, would sync less often."
