"""Journals waits and tests, under the name of the call that made each request."""

import functools
from collections.abc import Callable, Sequence
from sys import _getframe
from types import FrameType
from typing import Any

from mpi4py import MPI

from ddp_watchdog.journal.writer import MOST_WAITS, ThreadLog
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.rank.patching import Method, Patch
from ddp_watchdog.recorders.mpi.tracker import Pending, Tracker, opaque_entry

_UNKNOWN = Pending(opaque_entry("wait"))
# This tests a request without completing it. It is the original method, taken before we patch it.
_is_complete = MPI.Request.Get_status

# Each request with its handle, which is saved because completing a request clears it.
_Active = list[tuple[MPI.Request, int, Pending]]


def intercept_requests(tracker: Tracker, patch: Patch) -> None:
    wraps: dict[str, Callable[..., Method]] = {
        "wait": _wait_one,
        "waitall": _wait_all,
        "waitany": _wait_any,
        "waitsome": _wait_any,
        "test": functools.partial(_test, many=False),
        "get_status": functools.partial(_test, many=False),
    }
    for name in ("testall", "testany", "testsome"):
        wraps[name] = functools.partial(_test, many=True)
    for name, wrap in wraps.items():
        for spelling in (name, name.capitalize()):
            patch(MPI.Request, spelling, functools.partial(wrap, tracker))
    for name in ("Free", "free", "Cancel", "cancel"):
        patch(MPI.Request, name, functools.partial(_drop, tracker, name.lower() == "free"))
    patch(MPI.Prequest, "Start", functools.partial(_start, tracker, False))
    patch(MPI.Prequest, "Startall", functools.partial(_start, tracker, True))


def _requests_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
    requests = args[0] if args else kwargs.get("requests")
    # An iterator would be used up if we read it, so only a sequence is followed.
    return requests if hasattr(requests, "__len__") else ()  # type: ignore[return-value]


def _active(tracker: Tracker, requests: Sequence[Any]) -> _Active:
    active = []
    for request in requests:
        if isinstance(request, MPI.Request) and request:
            handle = request.handle
            # A persistent request that is not started has nothing to wait for.
            default = None if isinstance(request, MPI.Prequest) else _UNKNOWN
            if pending := tracker.pending.get(handle, default):
                active.append((request, handle, pending))
    return active


def _count_completed(tracker: Tracker, active: _Active) -> list[Pending]:
    """Count the requests that the call completed, and return them."""
    finished = []
    for request, handle, pending in active:
        if not request or (isinstance(request, MPI.Prequest) and _is_complete(request)):
            tracker.pending.pop(handle, None)
            tracker.complete(pending)
            finished.append(pending)
    return finished


def _begin(thread_log: ThreadLog, active: _Active, caller: FrameType) -> None:
    for _, _, pending in active[:MOST_WAITS]:
        thread_log.begin(*pending.entry, caller)


def _wait_one(tracker: Tracker, original: Method) -> Method:
    journal = tracker.journal

    def call(self: MPI.Request, *args: Any, **kwargs: Any) -> Any:
        thread_log = journal.local.thread_log or journal.thread_log()
        pending = tracker.pending.pop(self.handle, _UNKNOWN)
        if thread_log.open or not self:
            return original(self, *args, **kwargs)
        thread_log.begin(*pending.entry, _getframe(1))
        try:
            return original(self, *args, **kwargs)
        finally:
            tracker.complete(pending)
            thread_log.end()

    return call


def _wait_all(tracker: Tracker, original: Method) -> Method:
    """Wrap Waitall, so that the journal shows only the requests that are still unfinished.

    Inside the real Waitall, nobody can tell which requests are done, and a peer that has answered
    must not be blamed. So the wrapper polls them until all are done, and only then makes the call.
    """

    def unfinished(active: _Active) -> _Active:
        return [item for item in active if not _is_complete(item[0])]

    def call(cls: type, *args: Any, **kwargs: Any) -> Any:
        thread_log = tracker.journal.thread_log()
        if thread_log.open or not (active := _active(tracker, _requests_in(args, kwargs))):
            return original(cls, *args, **kwargs)
        try:
            if not all(pending.can_be_polled for _, _, pending in active):
                thread_log.begin(*_UNKNOWN.entry, _getframe(1))
                return original(cls, *args, **kwargs)
            with ignoring(MPI.Exception, NotImplementedError):  # the real call raises it
                for start in range(0, len(active), MOST_WAITS):
                    waiting = unfinished(active[start : start + MOST_WAITS])
                    while count := len(waiting):
                        _begin(thread_log, waiting, _getframe(1))
                        while len(waiting := unfinished(waiting)) == count:
                            pass
                        thread_log.end()
            if not thread_log.open:
                _begin(thread_log, active[-1:], _getframe(1))
            return original(cls, *args, **kwargs)
        finally:
            thread_log.end()
            _count_completed(tracker, active)

    return call


def _wait_any(tracker: Tracker, original: Method) -> Method:
    def call(cls: type, *args: Any, **kwargs: Any) -> Any:
        thread_log = tracker.journal.thread_log()
        if thread_log.open or not (active := _active(tracker, _requests_in(args, kwargs))):
            return original(cls, *args, **kwargs)
        thread_log.wait_for_any()
        if len(active) > MOST_WAITS:  # too many to list, so the wait is for an unknown peer
            thread_log.begin(*_UNKNOWN.entry, _getframe(1))
        else:
            _begin(thread_log, active, _getframe(1))
        try:
            return original(cls, *args, **kwargs)
        finally:
            thread_log.end()
            _count_completed(tracker, active)

    return call


def _test(tracker: Tracker, original: Method, many: bool) -> Method:
    journal = tracker.journal

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        thread_log = journal.local.thread_log or journal.thread_log()
        if thread_log.open:
            return original(self, *args, **kwargs)
        active = _active(tracker, _requests_in(args, kwargs) if many else (self,))
        result = original(self, *args, **kwargs)
        if finished := _count_completed(tracker, active):
            thread_log.begin(*finished[-1].entry, _getframe(1))
            thread_log.end()
        elif active and result is not True:
            if len(active) > 1:  # Testall completes none until all are done
                active = [item for item in active if not _is_complete(item[0])]
            entries = [pending.entry for _, _, pending in active]
            thread_log.fail_poll(entries if len(entries) <= MOST_WAITS else [_UNKNOWN.entry])
        return result

    return call


def _drop(tracker: Tracker, frees: bool, original: Method) -> Method:
    """Wrap Free or Cancel, after which the request's completion is never counted."""

    def call(self: MPI.Request) -> None:
        tracker.pending.pop(self.handle, None)
        persistent = tracker.persistent.pop(self.handle, None) if frees else None
        if persistent and persistent.channel:
            tracker.journal.close_channel(persistent.channel)
        original(self)

    return call


def _start(tracker: Tracker, many: bool, original: Method) -> Method:
    def call(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for request in _requests_in(args, kwargs) if many else (self,):
            persistent = tracker.persistent.get(request.handle)
            tracker.pending[request.handle] = (persistent and persistent.post()) or _UNKNOWN

    return call
