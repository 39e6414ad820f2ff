"""What is known about a watched rank's communicators and pending requests."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from ddp_watchdog.journal.writer import Entry, Journal, describe
from ddp_watchdog.model.evidence import ANY, Kind

NO_CHANNEL = -1


class Watched:
    """One intracommunicator. `members` maps its ranks to those of the world."""

    __slots__ = ("channel", "groups_made", "history", "index", "members", "size")

    def __init__(self, journal: Journal, name: str, members: Sequence[int], whole: bool) -> None:
        self.channel = journal.open_channel(name, None if whole else members)
        self.index = self.channel.index
        self.members, self.size = members, len(members)
        self.history = 1
        self.groups_made: Counter[object] = Counter()

    def distrust(self, error: BaseException) -> None:
        """Only an error from MPI itself shows that the call got that far."""
        self.channel.trust_until(self.channel.entered - (not isinstance(error, MPI.Exception)))


class Pending(NamedTuple):
    """The call that made a request, and the count that its completion raises."""

    entry: Entry
    comm: Watched | None = None  # for a collective
    receives: bool = False


def opaque_entry(op: str, kind: Kind = Kind.SHARED) -> Entry:
    return describe(kind, op), NO_CHANNEL, 0, 0, ANY, ANY


class Tracker:
    """Maps mpi4py's handles to what the journal knows about them."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.comms: dict[int, Watched] = {}  # by handle, so that every alias finds it
        self.pending: dict[int, Pending] = {}
        self.persistent: dict[int, Any] = {}  # a function that posts the message again
        self._world_size = MPI.COMM_WORLD.Get_size()
        rank = MPI.COMM_WORLD.Get_rank()
        self.comms[MPI.COMM_WORLD.handle] = Watched(journal, "world", range(self._world_size), True)
        self.comms[MPI.COMM_SELF.handle] = Watched(journal, f"self-{rank}", [rank], False)

    def adopt(self, comm: MPI.Comm, op: str, origin: object, like: Watched | None = None) -> None:
        """Name a new communicator. Its members reach the same name with no message."""
        self.forget(comm.handle)
        if not comm or not isinstance(comm, MPI.Intracomm):
            return
        members = like.members if like else world_ranks(comm)
        digest = hashlib.blake2b(repr((origin, list(members))).encode(), digest_size=5).hexdigest()
        whole = len(members) == self._world_size
        self.comms[comm.handle] = Watched(self.journal, f"{op[:20]}-{digest}", members, whole)

    def forget(self, handle: int) -> None:
        if watched := self.comms.pop(handle, None):
            self.journal.close_channel(watched.channel)

    def complete(self, pending: Pending) -> None:
        if pending.comm:
            pending.comm.channel.complete(pending.entry[2])
        elif pending.receives:
            self.journal.note_received(pending.entry[4])


def world_ranks(comm: MPI.Comm) -> list[int]:
    group, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    try:
        return group.Translate_ranks(None, world)
    finally:
        group.Free()
        world.Free()
