"""Notices ranks that make the same reductions in different orders.

Such calls agree in every argument, so only the lines that they come from tell them apart. Lines
may also differ for a good reason, as in the two branches of `if rank == 0`.
"""

from collections import Counter
from collections.abc import Mapping

from ddp_watchdog.report.phrases import describe_disagreement

_NEAR_CALLS = 16  # calls that are further apart are not taken for swapped ones
_MOST_GATHERS = 256  # gathering the ranks' lines costs a further collective each time


class CallOrder:
    """Remembers a group's recent calls that came from different lines on different ranks."""

    def __init__(self) -> None:
        self._gathers_left = _MOST_GATHERS
        self._last_seq = 0
        self._recent: list[Mapping[int, str]] = []  # each call's lines by rank, newest first

    @property
    def wants_call_sites(self) -> bool:
        return self._gathers_left > 0

    def note(self, seq: int, lines: Mapping[int, str]) -> str:
        """Note each rank's line at call `seq`.

        Returns a warning once every rank has been at the same lines in another order, else "".
        """
        if seq - self._last_seq > _NEAR_CALLS:
            self._recent.clear()
        self._gathers_left -= 1
        self._last_seq = seq
        self._recent = [lines, *self._recent[:_NEAR_CALLS]]
        if len(set(lines.values())) == 1:
            return ""
        # Go back in time until each rank has visited each line equally often.
        visits = {rank: Counter[str]() for rank in lines}
        for call in self._recent:
            for rank, line in call.items():
                visits[rank][line] += 1
            if len({frozenset(counts.items()) for counts in visits.values()}) == 1:
                self._gathers_left = 0
                return (
                    "the ranks made the same reductions in different orders, so unlike values may "
                    f"have been combined: {describe_disagreement(call, 'began at')}. Use one order "
                    "on every rank (sort what comes from a set), or reduce from one line."
                )
        return ""
