"""Comparisons between ranks that wait for an exchange that happens anyway.

That is the next replica check, or else one last exchange as the job ends.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from ddp_watchdog.model.verdict import odd_ones_out
from ddp_watchdog.report.phrases import name_ranks

_NAP_S = 0.005


class EndCheck(NamedTuple):
    """A comparison that is made as the job ends."""

    describe: Callable[[], Any]  # returns this rank's description
    judge: Callable[[Mapping[int, Any]], None]  # is given each rank's description


class LateChecks:
    """Holds what should be the same on every rank, until the ranks can compare it."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        # These three are keyed by topic.
        self.values: dict[str, str] = {}
        self._warnings: dict[str, str] = {}
        self.at_end: dict[str, EndCheck] = {}
        self._comm: MPI.Intracomm | None = None  # None once the last exchange has been made
        self._gathered: list[Any] = []  # each rank's values and descriptions, from that exchange

    def expect_same(self, topic: str, value: str, warning: str) -> None:
        """Warn later if the ranks' values differ. RANKS in `warning` stands for the odd ranks."""
        self.values[topic] = value
        self._warnings[topic] = warning

    def compare(self, everyones: Sequence[Mapping[str, str]]) -> None:
        """Compare and then forget each topic that all ranks have, given every rank's `values`."""
        common = [topic for topic in self.values if all(topic in values for values in everyones)]
        for topic in common:
            del self.values[topic]
            warning = self._warnings.pop(topic)
            if odd := odd_ones_out({rank: values[topic] for rank, values in enumerate(everyones)}):
                self._warn(warning.replace("RANKS", name_ranks(odd)))

    def prepare_end(self, comm: MPI.Intracomm) -> None:
        """Arrange the last exchange on `comm`, which has all ranks and no other use."""
        self._comm = comm
        # MPI deletes this attribute first thing in Finalize, which the program itself may call.
        key = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._exchange())
        MPI.COMM_SELF.Set_attr(key, True)

    def finish(self) -> None:
        """Make the remaining comparisons. It is collective, as MPI_Finalize is."""
        self._exchange()
        if not self._gathered:
            return
        values, descriptions = zip(*self._gathered, strict=True)
        self.compare(values)
        for topic, check in self.at_end.items():
            check.judge({r: each[topic] for r, each in enumerate(descriptions) if topic in each})

    def _exchange(self) -> None:
        comm, self._comm = self._comm, None
        if comm is None:
            return
        descriptions = {topic: check.describe() for topic, check in list(self.at_end.items())}
        # A blocking call would keep a core busy for as long as the last rank works.
        arrival = comm.Ibarrier()
        while not arrival.Test():
            time.sleep(_NAP_S)
        self._gathered = comm.allgather((self.values, descriptions))
