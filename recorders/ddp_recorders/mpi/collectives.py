"""Journals collectives, and the calls that make communicators."""

import functools
import zlib
from collections.abc import Callable
from sys import _getframe
from typing import Any

from mpi4py import MPI

from ddp_recorders.mpi import arguments
from ddp_recorders.mpi.opaque import opaque
from ddp_recorders.mpi.tracker import Pending, Tracker, Watched, world_ranks
from ddp_watchdog.journal.writer import Entry, describe
from ddp_watchdog.model.evidence import ANY, UNKNOWN_ARGUMENTS, Kind
from ddp_watchdog.rank.patching import Method, patch

_CLASSES = (MPI.Comm, MPI.Intracomm, MPI.Topocomm, MPI.Cartcomm)
_COPIES = ("Dup", "Dup_with_info", "Clone", "Idup", "Idup_with_info")
_MAKERS = (
    "Split",
    "Split_type",
    "Create",
    "Create_cart",
    "Create_graph",
    "Create_dist_graph",
    "Create_dist_graph_adjacent",
    "Sub",
)
_MOST_DESCRIPTIONS = 1024

_Afterwards = Callable[[Any, Watched, Entry], None]


def intercept_collectives(tracker: Tracker) -> None:
    def remember_request(request: MPI.Request, comm: Watched, entry: Entry) -> None:
        tracker.pending[request.handle] = Pending(entry, comm)

    def adopt(op: str, copy: bool, made: Any, parent: Watched, entry: Entry) -> None:
        if isinstance(made, tuple):
            made, request = made
            remember_request(request, parent, entry)
        tracker.adopt(made, op, (parent.channel.name, entry[2]), parent if copy else None)

    def add(name: str, key_of: Callable[..., Any], afterwards: _Afterwards | None = None) -> None:
        for cls in _CLASSES:
            patch(cls, name, functools.partial(_collective, tracker, name, key_of, afterwards))

    for name, key_of in arguments.BUFFER_COLLECTIVES.items():
        add(name, key_of)
        add(f"I{name.lower()}", key_of, remember_request)
        add(f"{name}_init", key_of)
    for name, key_of in arguments.OBJECT_COLLECTIVES.items():
        add(name, key_of)
    for name in (*_COPIES, *_MAKERS):
        add(name, arguments.nothing, functools.partial(adopt, _op(name), name in _COPIES))
    patch(MPI.Intracomm, "Create_group", functools.partial(_create_group, tracker))
    for name in ("Free", "free", "Disconnect"):
        patch(MPI.Comm, name, functools.partial(_free, tracker))


def _op(name: str) -> str:
    # Clone is mpi4py's other name for the same MPI call.
    return "dup" if name == "Clone" else name.lower()[:23]


def _collective(
    tracker: Tracker,
    name: str,
    key_of: Callable[..., Any],
    afterwards: _Afterwards | None,
    original: Method,
) -> Method:
    journal, comms, op = tracker.journal, tracker.comms, _op(name)
    unknown_comm = opaque(journal, op, Kind.SHARED, original)
    pickled, blocking = name.islower() and name != "barrier", not name.startswith("I")
    unknown = describe(Kind.COLLECTIVE, op, arguments=UNKNOWN_ARGUMENTS), 0
    descriptions: dict[Any, tuple[bytes, int]] = {}

    def describe_new(key: arguments.Key) -> tuple[bytes, int]:
        if len(descriptions) >= _MOST_DESCRIPTIONS:
            descriptions.clear()
        text = arguments.spell_out(key, pickled)
        digest = zlib.crc32(f"{op} {text}".encode()) + 1
        found = descriptions[key] = describe(Kind.COLLECTIVE, op, key[0] or 0, text), digest
        return found

    def call(self: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        if (comm := comms.get(self.handle)) is None:
            return unknown_comm(self, *args, **kwargs)
        try:
            key = key_of(comm.size, *args, **kwargs)
            description, digest = descriptions.get(key) or describe_new(key)
        except Exception:  # whatever is wrong with the arguments, it is for mpi4py to say
            description, digest = unknown
        seq = comm.channel.enter()
        history = comm.history = digest and comm.history and hash((comm.history, digest))
        lane = journal.local.lane or journal.lane()
        if outermost := not lane.open:
            lane.begin(description, comm.index, seq, history, ANY, ANY, _getframe(1))
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            comm.distrust(error)
            raise
        finally:
            if blocking:
                comm.channel.complete(seq)
            if outermost:
                lane.end(True)
        if afterwards and outermost:
            afterwards(result, comm, (description, comm.index, seq, history, ANY, ANY))
        return result

    return call


def _create_group(tracker: Tracker, original: Method) -> Method:
    """It is collective over the new group only, so it takes no number on its parent."""
    journalled = opaque(tracker.journal, "create_group", Kind.SHARED, original)

    def call(self: MPI.Intracomm, group: MPI.Group, tag: int = 0) -> Any:
        made = journalled(self, group, tag)
        if made and (parent := tracker.comms.get(self.handle)):
            kind = tag, tuple(world_ranks(made))
            parent.groups_made[kind] += 1
            tracker.adopt(made, "group", (parent.channel.name, tag, parent.groups_made[kind]))
        return made

    return call


def _free(tracker: Tracker, original: Method) -> Method:
    def call(self: MPI.Comm) -> None:
        handle = self.handle
        original(self)
        if not self and handle not in (MPI.COMM_WORLD.handle, MPI.COMM_SELF.handle):
            tracker.forget(handle)

    return call
