"""Notices ranks that make the same reductions in different orders.

Such calls agree in every argument, so only the lines that they come from tell them apart. Lines
may also differ for a good reason, as in the two branches of `if rank == 0`.
"""

from collections import Counter
from collections.abc import Mapping

from ddp_watchdog.report.phrases import describe_disagreement

_NEAR_CALLS = 16
_MOST_QUESTIONS = 256  # each costs a further collective


class CallOrder:
    """The lines of one group's recent calls that came from different lines on different ranks."""

    def __init__(self) -> None:
        self._left, self._last_seq = _MOST_QUESTIONS, 0
        self._recent: list[Mapping[int, str]] = []

    @property
    def wants_call_sites(self) -> bool:
        return self._left > 0

    def note(self, seq: int, lines: Mapping[int, str]) -> str:
        """Returns a warning once every rank has been at the same lines, in another order."""
        if seq - self._last_seq > _NEAR_CALLS:
            self._recent.clear()
        self._left, self._last_seq = self._left - 1, seq
        self._recent = [lines, *self._recent[:_NEAR_CALLS]]
        visits = {rank: Counter[str]() for rank in lines}
        for call in self._recent if len(set(lines.values())) > 1 else ():
            for rank, line in call.items():
                visits[rank][line] += 1
            if len({frozenset(counts.items()) for counts in visits.values()}) == 1:
                self._left = 0
                return (
                    "the ranks made the same reductions in different orders, so unlike values may "
                    f"have been combined: {describe_disagreement(call, 'began at')}. Use one order "
                    "on every rank (sort what comes from a set), or reduce from one line."
                )
        return ""
