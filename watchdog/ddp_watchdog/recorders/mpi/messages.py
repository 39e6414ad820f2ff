"""Journals point-to-point calls, and counts the messages exchanged with each peer."""

import functools
from collections.abc import Callable
from sys import _getframe
from typing import Any, NamedTuple

from mpi4py import MPI

from ddp_watchdog.journal.writer import ENTRY_PEER, Entry, describe
from ddp_watchdog.model.evidence import ANY, Kind
from ddp_watchdog.rank.patching import Method, Patch
from ddp_watchdog.recorders.mpi.opaque import opaque
from ddp_watchdog.recorders.mpi.tracker import Pending, Persistent, Tracker, Watched, opaque_entry

_ANY_SOURCE = MPI.ANY_SOURCE
_ANY_TAG = MPI.ANY_TAG


class _Side(NamedTuple):
    """The direction of a message, and where a method takes its peer and its tag."""

    kind: Kind
    peer_position: int  # among the positional arguments; the tag comes next
    peer_name: str
    tag_name: str


_TO = _Side(Kind.SEND, 1, "dest", "tag")
_FROM = _Side(Kind.RECEIVE, 1, "source", "tag")
_PROBED = _Side(Kind.RECEIVE, 0, "source", "tag")
_SENT_HALF = _Side(Kind.SEND, 1, "dest", "sendtag")
_EXCHANGES = {
    "sendrecv": (_SENT_HALF, _Side(Kind.RECEIVE, 4, "source", "recvtag")),
    "sendrecv_replace": (_SENT_HALF, _Side(Kind.RECEIVE, 3, "source", "recvtag")),
}

# Counts a message and returns its entry. It returns None if there is nobody to wait for: the peer
# is PROC_NULL, or is not a rank at all.
_Post = Callable[[Watched, tuple[Any, ...], dict[str, Any]], Entry | None]


def intercept_messages(tracker: Tracker, patch: Patch) -> None:
    def add(name: str, wrap: Callable[..., Method], *details: Any) -> None:
        for spelling in (name, name.capitalize()):
            patch(MPI.Comm, spelling, functools.partial(wrap, tracker, name, *details))

    sides = {"send": _TO, "ssend": _TO, "bsend": _TO, "rsend": _TO, "recv": _FROM}
    for name, side in sides.items():
        add(name, _blocking, side, True)
        add(f"i{name}", _immediate, side)
        add(f"{name}_init", _persistent, side)
    for name, consumes in (("probe", False), ("mprobe", True)):
        add(name, _blocking, _PROBED, consumes)
        add(f"i{name}", _probe_once, consumes)
    for name, both in _EXCHANGES.items():
        add(name, _exchange, both, True)
        add(f"i{name}", _exchange, both, False)


def _poster(tracker: Tracker, op: str, side: _Side, counted: bool = True) -> _Post:
    """Make the function that reads a call's peer and tag, and counts its message."""
    kind, position, peer_name, tag_name = side
    description = describe(kind, op)
    post_message = tracker.journal.post_message
    sending = kind is Kind.SEND
    default_tag = 0 if sending else _ANY_TAG

    def post(comm: Watched, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry | None:
        given = len(args)
        try:
            peer = args[position] if given > position else kwargs.get(peer_name, _ANY_SOURCE)
            tag = args[position + 1] if given > position + 1 else kwargs.get(tag_name, default_tag)
            if 0 <= peer < comm.size:
                peer = comm.peers[peer]
            elif peer == _ANY_SOURCE and not sending:
                peer = ANY
            else:
                return None
            tag = tag.__index__() if 0 <= tag < 2**31 else ANY
            seq = post_message(sending, peer, counted)
        except (TypeError, ValueError, AttributeError, IndexError):  # mpi4py reports bad arguments
            return None
        return description, comm.index, seq, 0, peer, tag

    return post


def _blocking(tracker: Tracker, op: str, side: _Side, counted: bool, original: Method) -> Method:
    journal = tracker.journal
    comms = tracker.comms
    post = _poster(tracker, op, side, counted)
    unknown_comm = opaque(journal, op, Kind.SHARED, original)
    receives = counted and side.kind is Kind.RECEIVE

    def call(self: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        if (comm := comms[self.handle]) is None:
            return unknown_comm(self, *args, **kwargs)
        thread_log = journal.local.thread_log or journal.thread_log()
        if (entry := post(comm, args, kwargs)) is None or thread_log.open:
            return original(self, *args, **kwargs)
        description, channel, seq, _, peer, tag = entry
        thread_log.begin(description, channel, seq, 0, peer, tag, _getframe(1))
        try:
            result = original(self, *args, **kwargs)
        finally:
            thread_log.end()
        if receives:
            journal.note_received(peer)
        return result

    return call


def _pending(entry: Entry, side: _Side) -> Pending:
    return Pending(entry, None, side.kind is Kind.RECEIVE)


def _immediate(tracker: Tracker, op: str, side: _Side, original: Method) -> Method:
    """Wrap a non-blocking send or receive. Both are counted at once.

    A receive gets its record when it is waited for. A send gets one now, since it may complete
    before any wait, and a report may need its tag.
    """
    comms = tracker.comms
    post = _poster(tracker, op, side)
    sends = side.kind is Kind.SEND

    def call(self: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        request = original(self, *args, **kwargs)
        if (comm := comms[self.handle]) and (entry := post(comm, args, kwargs)):
            tracker.pending[request.handle] = _pending(entry, side)
            if sends and not (thread_log := tracker.journal.thread_log()).open:
                thread_log.begin(*entry, _getframe(1))
                thread_log.end()
        return request

    return call


def _persistent(tracker: Tracker, op: str, side: _Side, original: Method) -> Method:
    post = _poster(tracker, op.removesuffix("_init"), side)

    def call(self: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        request = original(self, *args, **kwargs)
        if comm := tracker.comms[self.handle]:
            # Drop the buffer from the saved arguments, so that we do not keep it alive.
            args = (None, *args[1:])
            kwargs = kwargs | {"buf": None}

            def start() -> Pending | None:
                entry = post(comm, args, kwargs)
                return entry and _pending(entry, side)

            tracker.persistent[request.handle] = Persistent(start)
        return request

    return call


def _probe_once(tracker: Tracker, op: str, consumes: bool, original: Method) -> Method:
    """Wrap Iprobe or Improbe. A probe that finds nothing is journalled as a failed poll."""
    journal = tracker.journal
    unknown = opaque_entry(op)
    look = _poster(tracker, op, _PROBED, counted=False)
    take = _poster(tracker, op, _PROBED)

    def call(self: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        thread_log = journal.local.thread_log or journal.thread_log()
        comm = tracker.comms[self.handle]
        found = result is not None and result is not False
        entry = (take if found and consumes else look)(comm, args, kwargs) if comm else unknown
        if entry and not thread_log.open:
            if not found:
                thread_log.fail_poll((entry,))
            elif consumes:  # merely seeing a message again is no progress
                thread_log.begin(*entry, _getframe(1))
                thread_log.end()
                if comm:
                    journal.note_received(entry[ENTRY_PEER])
        return result

    return call


def _exchange(
    tracker: Tracker, op: str, both: tuple[_Side, _Side], blocking: bool, original: Method
) -> Method:
    """Wrap a Sendrecv, which is journalled as a send and a receive that are open together."""
    journal = tracker.journal
    send, receive = (_poster(tracker, "sendrecv", side) for side in both)
    unknown_comm = opaque(journal, op, Kind.SHARED, original)

    def call(self: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        if (comm := tracker.comms[self.handle]) is None:
            return unknown_comm(self, *args, **kwargs)
        thread_log = journal.thread_log()
        sent = send(comm, args, kwargs)
        wanted = receive(comm, args, kwargs)
        if thread_log.open or not blocking or not (sent or wanted):
            return original(self, *args, **kwargs)
        for entry in filter(None, (sent, wanted)):
            thread_log.begin(*entry, _getframe(1))
        try:
            result = original(self, *args, **kwargs)
        finally:
            thread_log.end()
        if wanted:
            journal.note_received(wanted[ENTRY_PEER])
        return result

    return call
