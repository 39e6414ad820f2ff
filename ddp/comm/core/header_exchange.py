"""How the headers of an argument check reach the other ranks, and the way that uses plain MPI."""

from array import array
from collections.abc import Callable
from typing import Any, Protocol

from mpi4py import MPI

from ddp.comm.core.argument_check import HEADER_WORDS
from ddp.comm.core.waiting import timeout_check, wait_until

_VALUE_WORDS = 16
_MOST_TO_GATHER = 8  # ranks. An allgather takes one trip, but a message for each pair of ranks

# Makes an allreduce in compiled code, if it has a plan. It takes the tensor, the op, the label and
# the `line_numbers`, or None to find those itself. It returns how far it got, and Python does the
# rest. A call is only begun if a rank is late or disagrees.
Repeater = Callable[[Any, str, str, int | None], int]
NOT_BEGUN, BEGUN, DONE = range(3)


class InlineValues(Protocol):
    """Sends the values of an allreduce along with its header, which saves a second exchange."""

    def copy_in(self, address: int) -> None:
        """Copy the values at `address` to where the other ranks will get them."""

    def reduce(self, address: int) -> None:
        """Reduce the values in place. Call it after the argument check has passed."""


class HeaderExchange(Protocol):
    """Gives each rank of a group the maximum, word by word, of all their headers."""

    header: "array[int]"  # this rank's own before `post`, and the maxima after `wait`

    def post(self, inline: InlineValues | None, address: int) -> None:
        """Start to send `header`, and with `inline` the values at `address` too."""

    def wait(self) -> None:
        """Wait until every rank has posted."""


class MpiHeaderExchange:
    """The `HeaderExchange` that uses MPI's non-blocking collectives.

    A small group gathers a slot from each rank: its header, followed by room for a few values. A
    larger group allreduces the headers, and has no room for values.
    """

    def __init__(self, mpi: MPI.Intracomm) -> None:
        self._mpi = mpi
        self._gathers = mpi.Get_size() <= _MOST_TO_GATHER
        slot_words = HEADER_WORDS + _VALUE_WORDS if self._gathers else HEADER_WORDS
        gathered_words = slot_words * mpi.Get_size() if self._gathers else 0
        # MPI does not keep the buffers of a non-blocking call alive, so they are attributes.
        self.header = array("q", [0] * slot_words)  # this rank's whole slot
        self._slots = array("q", [0] * gathered_words)
        self._sent = [MPI.buffer(self.header), MPI.INT64_T]
        self._received = [MPI.buffer(self._slots), MPI.INT64_T]

        starts = range(0, gathered_words, slot_words)
        self._header_places = [slice(start, start + HEADER_WORDS) for start in starts]
        self.outgoing_values = memoryview(self.header)[HEADER_WORDS:].cast("B")
        self.incoming_values = [  # by rank
            memoryview(self._slots)[start + HEADER_WORDS : start + slot_words].cast("B")
            for start in starts
        ]

    def post(self, inline: InlineValues | None, address: int) -> None:
        if inline:
            inline.copy_in(address)
        if self._gathers:
            self._request = self._mpi.Iallgather(self._sent, self._received)
        else:
            self._request = self._mpi.Iallreduce(MPI.IN_PLACE, self._sent, MPI.MAX)

    def wait(self) -> None:
        wait_until(self._request.Test, timeout_check.current)
        maxima = self.header[:HEADER_WORDS]
        for place in self._header_places:
            if (theirs := self._slots[place]) != maxima:
                maxima = self.header[:HEADER_WORDS] = array("q", map(max, maxima, theirs))
