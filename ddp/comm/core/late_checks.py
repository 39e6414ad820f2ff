"""Comparisons that need no collective of their own, and the last exchange of a job."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mpi4py import MPI

from ddp_watchdog.model.verdict import odd_ones_out
from ddp_watchdog.report.phrases import name_ranks

_NAP_S = 0.005


class LateChecks:
    """A rank notes what should be the same everywhere, and it is compared when the ranks meet."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.values: dict[str, str] = {}
        self._warnings: dict[str, str] = {}
        # By topic: what describes this rank at the end, and what judges every rank's description.
        self.at_end: dict[str, tuple[Callable[[], Any], Callable[[Mapping[int, Any]], None]]] = {}
        self._last: MPI.Intracomm | None = None
        self._everyones: list[Any] = []

    def expect_same(self, topic: str, value: str, warning: str) -> None:
        """`warning` has RANKS where the odd ranks are to be named."""
        self.values[topic], self._warnings[topic] = value, warning

    def compare(self, everyones: Sequence[Mapping[str, str]]) -> None:
        """Given every rank's `values`."""
        for topic in [t for t in self.values if all(t in values for values in everyones)]:
            del self.values[topic]
            warning = self._warnings.pop(topic)
            if odd := odd_ones_out(dict(enumerate(values[topic] for values in everyones))):
                self._warn(warning.replace("RANKS", name_ranks(odd)))

    def prepare_end(self, comm: MPI.Intracomm) -> None:
        """`comm` has all ranks, and nothing else uses it."""
        self._last = comm
        # MPI deletes this attribute first thing in Finalize, which the program itself may call.
        key = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._exchange())
        MPI.COMM_SELF.Set_attr(key, True)

    def finish(self) -> None:
        """Collective, as MPI_Finalize is."""
        self._exchange()
        if self._everyones:
            self.compare([values for values, _ in self._everyones])
            for topic, (_, judge) in self.at_end.items():
                ends = enumerate(end for _, end in self._everyones)
                judge({rank: end[topic] for rank, end in ends if topic in end})

    def _exchange(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            mine = {topic: describe() for topic, (describe, _) in list(self.at_end.items())}
            arrival = last.Ibarrier()
            while not arrival.Test():
                time.sleep(_NAP_S)
            self._everyones = last.allgather((self.values, mine))
