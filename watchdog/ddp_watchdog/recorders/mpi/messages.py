"""Journals point-to-point calls, and counts the messages exchanged with each peer."""

import functools
from collections.abc import Callable
from sys import _getframe
from typing import Any

from mpi4py import MPI

from ddp_watchdog.journal.writer import Entry, describe
from ddp_watchdog.model.evidence import ANY, Kind
from ddp_watchdog.rank.patching import Method, patch
from ddp_watchdog.recorders.mpi.opaque import opaque
from ddp_watchdog.recorders.mpi.tracker import Pending, Persistent, Tracker, Watched, opaque_entry

_ANY_SOURCE, _ANY_TAG = MPI.ANY_SOURCE, MPI.ANY_TAG

# A message's direction, then where its peer and its tag stand among the arguments, and their names.
_Side = tuple[Kind, int, str, str]
_TO: _Side = (Kind.SEND, 1, "dest", "tag")
_FROM: _Side = (Kind.RECEIVE, 1, "source", "tag")
_PROBED: _Side = (Kind.RECEIVE, 0, "source", "tag")
_EXCHANGES: dict[str, tuple[_Side, _Side]] = {
    "sendrecv": ((Kind.SEND, 1, "dest", "sendtag"), (Kind.RECEIVE, 4, "source", "recvtag")),
    "sendrecv_replace": ((Kind.SEND, 1, "dest", "sendtag"), (Kind.RECEIVE, 3, "source", "recvtag")),
}

# Returns None if there is nobody to wait for: the peer is PROC_NULL, or is not a rank at all.
_Post = Callable[[Watched, tuple[Any, ...], dict[str, Any]], Entry | None]


def intercept_messages(tracker: Tracker) -> None:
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
    kind, position, peer_name, tag_name = side
    description, post_message = describe(kind, op), tracker.journal.post_message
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
        except (TypeError, ValueError, AttributeError, IndexError):  # for mpi4py to complain about
            return None
        return description, comm.index, seq, 0, peer, tag

    return post


def _blocking(tracker: Tracker, op: str, side: _Side, counted: bool, original: Method) -> Method:
    journal, comms, post = tracker.journal, tracker.comms, _poster(tracker, op, side, counted)
    unknown_comm = opaque(journal, op, Kind.SHARED, original)
    receives = counted and side[0] is Kind.RECEIVE

    def call(self: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        if (comm := comms[self.handle]) is None:
            return unknown_comm(self, *args, **kwargs)
        lane = journal.local.lane or journal.lane()
        if (entry := post(comm, args, kwargs)) is None or lane.open:
            return original(self, *args, **kwargs)
        description, channel, seq, _, peer, tag = entry
        lane.begin(description, channel, seq, 0, peer, tag, _getframe(1))
        try:
            result = original(self, *args, **kwargs)
        finally:
            lane.end()
        if receives:
            journal.note_received(peer)
        return result

    return call


def _pending(entry: Entry, side: _Side) -> Pending:
    return Pending(entry, None, side[0] is Kind.RECEIVE)


def _immediate(tracker: Tracker, op: str, side: _Side, original: Method) -> Method:
    """The counts show that it was posted. A receive enters the ring when it is waited for.

    A send does at once, since it may be done before any wait, and a report may need its tag.
    """
    comms, post, sends = tracker.comms, _poster(tracker, op, side), side[0] is Kind.SEND

    def call(self: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        request = original(self, *args, **kwargs)
        if (comm := comms[self.handle]) and (entry := post(comm, args, kwargs)):
            tracker.pending[request.handle] = _pending(entry, side)
            if sends and not (lane := tracker.journal.lane()).open:
                lane.begin(*entry, _getframe(1))
                lane.end()
        return request

    return call


def _persistent(tracker: Tracker, op: str, side: _Side, original: Method) -> Method:
    post = _poster(tracker, op.removesuffix("_init"), side)

    def call(self: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        request = original(self, *args, **kwargs)
        if comm := tracker.comms[self.handle]:
            # Without the buffer, which we must not keep alive.
            args, kwargs = (None, *args[1:]), kwargs | {"buf": None}

            def start() -> Pending | None:
                entry = post(comm, args, kwargs)
                return entry and _pending(entry, side)

            tracker.persistent[request.handle] = Persistent(start)
        return request

    return call


def _probe_once(tracker: Tracker, op: str, consumes: bool, original: Method) -> Method:
    journal, unknown = tracker.journal, opaque_entry(op)
    look, take = _poster(tracker, op, _PROBED, counted=False), _poster(tracker, op, _PROBED)

    def call(self: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        lane, comm = journal.local.lane or journal.lane(), tracker.comms[self.handle]
        found = result is not None and result is not False
        entry = (take if found and consumes else look)(comm, args, kwargs) if comm else unknown
        if entry and not lane.open:
            if not found:
                lane.fail_poll((entry,))
            elif consumes:  # merely seeing a message again is no progress
                lane.begin(*entry, _getframe(1))
                lane.end()
                if comm:
                    journal.note_received(entry[4])
        return result

    return call


def _exchange(
    tracker: Tracker, op: str, both: tuple[_Side, _Side], blocking: bool, original: Method
) -> Method:
    journal = tracker.journal
    send, receive = (_poster(tracker, "sendrecv", side) for side in both)
    unknown_comm = opaque(journal, op, Kind.SHARED, original)

    def call(self: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        if (comm := tracker.comms[self.handle]) is None:
            return unknown_comm(self, *args, **kwargs)
        lane = journal.lane()
        sent, wanted = send(comm, args, kwargs), receive(comm, args, kwargs)
        if lane.open or not blocking or not (sent or wanted):
            return original(self, *args, **kwargs)
        for entry in filter(None, (sent, wanted)):
            lane.begin(*entry, _getframe(1))
        try:
            result = original(self, *args, **kwargs)
        finally:
            lane.end()
        if wanted:
            journal.note_received(wanted[4])
        return result

    return call
