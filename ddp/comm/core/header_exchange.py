"""How the ranks' answers to an argument check reach each other, over MPI."""

from array import array
from typing import Protocol

from mpi4py import MPI

from ddp.comm.core.waiting import timeout_check, wait_until

HEADER_WORDS = 7
_VALUE_WORDS = 16
_MOST_TO_GATHER = 8  # an allgather takes one trip, but a message for each pair of ranks


class InlineValues(Protocol):
    """The values of an allreduce, which set out with its argument check."""

    def offer(self, address: int) -> None:
        """Before the argument check. It leaves the values at that address as they are."""

    def reduce(self, address: int) -> None:
        """Once the ranks agree."""


class HeaderExchange(Protocol):
    """One group's way to hold its argument checks."""

    answers: "array[int]"  # this rank's, and after `wait` the maxima over the ranks

    def post(self, payload: InlineValues | None, address: int) -> None: ...

    def wait(self) -> None: ...


class MpiHeaderExchange:
    """In a small group, each rank sends the others a card: its answers, and room for values."""

    def __init__(self, mpi: MPI.Intracomm) -> None:
        self._mpi, size = mpi, mpi.Get_size()
        self._gathers = size <= _MOST_TO_GATHER
        words = HEADER_WORDS + _VALUE_WORDS * self._gathers
        # MPI does not keep the buffers of a non-blocking call alive.
        self._card = array("q", [0] * words)
        self._cards = array("q", [0] * words * size * self._gathers)
        self._messages = [[MPI.buffer(each), MPI.INT64_T] for each in (self._card, self._cards)]
        self.answers = self._card
        starts = range(0, len(self._cards), words)
        self._everyones = [slice(start, start + HEADER_WORDS) for start in starts]
        self.outgoing = memoryview(self._card)[HEADER_WORDS:].cast("B")
        self.incoming = [
            memoryview(self._cards)[s + HEADER_WORDS : s + words].cast("B") for s in starts
        ]

    def post(self, payload: InlineValues | None, address: int) -> None:
        if payload:
            payload.offer(address)
        if self._gathers:
            self._request = self._mpi.Iallgather(*self._messages)
        else:
            self._request = self._mpi.Iallreduce(MPI.IN_PLACE, self._messages[0], MPI.MAX)

    def wait(self) -> None:
        wait_until(self._request.Test, timeout_check.current)
        mine = self._card[:HEADER_WORDS]
        for place in self._everyones:
            if (theirs := self._cards[place]) != mine:
                mine = self._card[:HEADER_WORDS] = array("q", map(max, mine, theirs))
