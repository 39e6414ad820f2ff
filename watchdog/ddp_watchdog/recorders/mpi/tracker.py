"""What is known about a watched rank's communicators, windows, files and pending requests."""

import array
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from ddp_watchdog.journal.writer import (
    CHANNELS,
    ENTRY_PEER,
    ENTRY_SEQ,
    Channel,
    Entry,
    Journal,
    describe,
)
from ddp_watchdog.model.evidence import ANY, Kind
from ddp_watchdog.recorders.mpi.digests import digest
from ddp_watchdog.recorders.native.sharing import CompiledRecorder, Group

NO_CHANNEL = -1


class Watched:
    """A communicator, a window or a file. `peers` maps its ranks to those of the world."""

    __slots__ = ("between_groups", "channel", "index", "peers", "size")

    def __init__(self, channel: Channel, peers: Sequence[int], between_groups: bool) -> None:
        self.channel = channel
        self.index = channel.index
        self.peers = peers
        self.size = len(peers)
        self.between_groups = between_groups

    def distrust(self, error: BaseException) -> None:
        """Stop trusting the count of collectives, after the latest one has raised.

        That call's own number stays trusted only if the error is MPI's, which shows that it got
        there.
        """
        seq = self.channel.entered
        self.channel.trust_until(seq if isinstance(error, MPI.Exception) else seq - 1)


class Pending(NamedTuple):
    """The call that made a request, and what to count when the request completes."""

    entry: Entry
    channel: Channel | None = None  # for a collective
    receives: bool = False
    can_be_polled: bool = True  # a file's request may advance only inside a real wait or test


class Persistent(NamedTuple):
    """A request that can be started again and again."""

    post: Callable[[], Pending | None]
    channel: Channel | None = None  # for a collective


def opaque_entry(op: str, kind: Kind = Kind.SHARED) -> Entry:
    return describe(kind, op), NO_CHANNEL, 0, 0, ANY, ANY


def name_after(op: str, parent: Watched, seq: int, first: int = -1) -> str:
    """Name something that was made by collective number `seq` on `parent`.

    All members compute the same name without exchanging a message. `first` is the lowest member,
    which tells apart the communicators that one Split makes.
    """
    return _name(op, f"{parent.channel.name} {seq} {first}")


def _name(op: str, origin: str) -> str:
    return f"{op[:20]}-{digest(origin):010x}"


class _Handles(dict[int, Watched | None]):
    """Maps a handle to its `Watched`, or to None if no recorder saw it being made.

    The key is the handle because several mpi4py objects may stand for one communicator.
    """

    def __init__(self, journal: Journal, compiled: CompiledRecorder | None) -> None:
        self._journal = journal
        self._compiled = compiled

    def __missing__(self, handle: int) -> Watched | None:
        # The result is not cached: compiled code may free the handle, and MPI may then reuse it.
        if not (group := self._compiled and self._compiled.find(handle)):
            return None
        channel = self._journal.channel_at(group.channel, group.name)
        return Watched(channel, group.peers, group.between_groups)


class Tracker:
    """Maps mpi4py's handles to what the journal knows about them."""

    def __init__(self, journal: Journal, compiled: CompiledRecorder | None) -> None:
        self.journal = journal
        self._compiled = compiled
        self.comms = _Handles(journal, compiled)
        self.pending: dict[int, Pending] = {}
        self.persistent: dict[int, Persistent] = {}
        # For each channel, a digest of its collectives so far.
        self.histories: Any = (
            compiled.histories if compiled else array.array("q", [0] * (CHANNELS + 1))
        )
        self._times_made: Counter[int] = Counter()
        self._world_size = MPI.COMM_WORLD.Get_size()
        rank = MPI.COMM_WORLD.Get_rank()
        if not self.comms[MPI.COMM_WORLD.handle]:  # it is known if compiled code started MPI
            world = journal.open_channel("world")
            alone = journal.open_channel(f"self-{rank}", [rank])
            self._keep(MPI.COMM_WORLD.handle, Watched(world, range(self._world_size), False))
            self._keep(MPI.COMM_SELF.handle, Watched(alone, [rank], False))

    def _keep(self, handle: int, watched: Watched) -> None:
        self.forget(handle)
        self.comms[handle] = watched
        self.histories[watched.index] = 1
        if self._compiled:
            group = Group(
                watched.channel.name, watched.index, watched.peers, watched.between_groups
            )
            self._compiled.keep(handle, group)

    def adopt_like(self, handle: int, op: str, parent: Watched, seq: int) -> None:
        """Start to track a new communicator, window or file that has its parent's members."""
        channel = self.journal.open_channel(name_after(op, parent, seq), parent.channel)
        self._keep(handle, Watched(channel, parent.peers, parent.between_groups))

    def adopt(self, comm: MPI.Comm, op: str, parent: Watched | None = None, seq: int = 0) -> None:
        """Start to track a new communicator.

        It has no `parent` if only its members made the call.
        """
        if not comm:
            return
        local = _world_ranks(comm.Get_group())
        remote = _world_ranks(comm.Get_remote_group()) if isinstance(comm, MPI.Intercomm) else []
        members = sorted(local + remote)
        if members[0] < 0:  # some members belong to another job
            self.forget(comm.handle)
            return
        name = name_after(op, parent, seq, members[0]) if parent else self._name_by(op, members)
        whole = len(members) == self._world_size
        channel = self.journal.open_channel(name, None if whole else members)
        self._keep(comm.handle, Watched(channel, remote or local, bool(remote)))

    def _name_by(self, op: str, members: list[int]) -> str:
        """Name a communicator by its members, and by how many have been made of them so far."""
        key = digest("".join(f"{member} " for member in members))
        self._times_made[key] += 1
        count = self._compiled.count_made(key) if self._compiled else self._times_made[key]
        return _name(op, f"{key} {count}")

    def forget(self, handle: int) -> None:
        if watched := self.comms.pop(handle, None):
            self.journal.close_channel(watched.channel)
        if self._compiled:
            self._compiled.forget(handle)

    def complete(self, pending: Pending) -> None:
        if pending.channel:
            pending.channel.complete(pending.entry[ENTRY_SEQ])
        elif pending.receives:
            self.journal.note_received(pending.entry[ENTRY_PEER])


def _world_ranks(group: MPI.Group) -> list[int]:
    """Return the world ranks of the group's members, and free the group."""
    world = MPI.COMM_WORLD.Get_group()
    try:
        return group.Translate_ranks(None, world)
    finally:
        group.Free()
        world.Free()
