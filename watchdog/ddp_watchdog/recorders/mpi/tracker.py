"""What is known about a watched rank's communicators, windows, files and pending requests."""

import array
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpi4py import MPI

from ddp_watchdog.journal.writer import CHANNELS, Channel, Entry, Journal, describe
from ddp_watchdog.model.evidence import ANY, Kind
from ddp_watchdog.recorders.mpi.digests import digest
from ddp_watchdog.recorders.native.sharing import CompiledRecorder, Group

NO_CHANNEL = -1


class Watched:
    """A communicator, a window or a file. `peers` maps its ranks to those of the world."""

    __slots__ = ("between_groups", "channel", "index", "peers", "size")

    def __init__(self, channel: Channel, peers: Sequence[int], between_groups: bool) -> None:
        self.channel, self.index = channel, channel.index
        self.peers, self.size, self.between_groups = peers, len(peers), between_groups

    def distrust(self, error: BaseException) -> None:
        """Only an error from MPI itself shows that the call got that far."""
        self.channel.trust_until(self.channel.entered - (not isinstance(error, MPI.Exception)))


class Pending(NamedTuple):
    """The call that made a request, and the count that its completion raises."""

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
    """All members reach the same name with no message. The `first` member tells siblings apart."""
    return _name(op, f"{parent.channel.name} {seq} {first}")


def _name(op: str, origin: str) -> str:
    return f"{op[:20]}-{digest(origin):010x}"


class _Handles(dict[int, Watched | None]):
    """By handle, so that every alias finds it. None for a handle that nobody saw being made."""

    def __init__(self, journal: Journal, compiled: CompiledRecorder | None) -> None:
        self._journal, self._compiled = journal, compiled

    def __missing__(self, handle: int) -> Watched | None:
        # It is not kept, since compiled code may free it and get the same handle for another.
        if not (group := self._compiled and self._compiled.find(handle)):
            return None
        channel = self._journal.channel_at(group.channel, group.name)
        return Watched(channel, group.peers, group.between_groups)


class Tracker:
    """Maps mpi4py's handles to what the journal knows about them."""

    def __init__(self, journal: Journal, compiled: CompiledRecorder | None) -> None:
        self.journal, self._compiled = journal, compiled
        self.comms = _Handles(journal, compiled)
        self.pending: dict[int, Pending] = {}
        self.persistent: dict[int, Persistent] = {}
        # For each channel, a digest of its collectives so far.
        self.histories: Any = (
            compiled.histories if compiled else array.array("q", [0] * (CHANNELS + 1))
        )
        self._times_made: Counter[int] = Counter()
        self._world_size, rank = MPI.COMM_WORLD.Get_size(), MPI.COMM_WORLD.Get_rank()
        if not self.comms[MPI.COMM_WORLD.handle]:  # or compiled code has started MPI
            world, alone = (
                journal.open_channel("world"),
                journal.open_channel(f"self-{rank}", [rank]),
            )
            self._keep(MPI.COMM_WORLD.handle, Watched(world, range(self._world_size), False))
            self._keep(MPI.COMM_SELF.handle, Watched(alone, [rank], False))

    def _keep(self, handle: int, watched: Watched) -> None:
        self.forget(handle)
        self.comms[handle], self.histories[watched.index] = watched, 1
        if self._compiled:
            group = Group(
                watched.channel.name, watched.index, watched.peers, watched.between_groups
            )
            self._compiled.keep(handle, group)

    def adopt_like(self, handle: int, op: str, parent: Watched, seq: int) -> None:
        """For something new that has its parent's members."""
        channel = self.journal.open_channel(name_after(op, parent, seq), parent.channel)
        self._keep(handle, Watched(channel, parent.peers, parent.between_groups))

    def adopt(self, comm: MPI.Comm, op: str, parent: Watched | None = None, seq: int = 0) -> None:
        """Without a parent, it was made by a call that only its own members made."""
        if not comm:
            return
        local = _world_ranks(comm.Get_group())
        remote = _world_ranks(comm.Get_remote_group()) if isinstance(comm, MPI.Intercomm) else []
        members = sorted(local + remote)
        if members[0] < 0:  # some are of another job
            self.forget(comm.handle)
            return
        name = name_after(op, parent, seq, members[0]) if parent else self._name_by(op, members)
        whole = len(members) == self._world_size
        channel = self.journal.open_channel(name, None if whole else members)
        self._keep(comm.handle, Watched(channel, remote or local, bool(remote)))

    def _name_by(self, op: str, members: list[int]) -> str:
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
            pending.channel.complete(pending.entry[2])
        elif pending.receives:
            self.journal.note_received(pending.entry[4])


def _world_ranks(group: MPI.Group) -> list[int]:
    """It frees the group."""
    world = MPI.COMM_WORLD.Get_group()
    try:
        return group.Translate_ranks(None, world)
    finally:
        group.Free()
        world.Free()
