"""Journals collectives, and the calls that make communicators, windows and files."""

import functools
import re
from collections.abc import Callable
from sys import _getframe
from typing import Any

from mpi4py import MPI

from ddp_watchdog.journal.writer import ENTRY_SEQ, Entry, describe
from ddp_watchdog.model.evidence import ANY, MAY_PASS_ALONE, UNKNOWN_ARGUMENTS, WHILE_EXITING, Kind
from ddp_watchdog.rank.patching import Method, Patch
from ddp_watchdog.recorders.callers import users_frame
from ddp_watchdog.recorders.mpi import arguments
from ddp_watchdog.recorders.mpi.digests import extend_history
from ddp_watchdog.recorders.mpi.opaque import opaque
from ddp_watchdog.recorders.mpi.tracker import Pending, Persistent, Tracker, Watched, name_after

_CLASSES = (MPI.Comm, MPI.Intracomm, MPI.Intercomm, MPI.Topocomm, MPI.Cartcomm)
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
    "Merge",
)
# The methods that create a window or a file, each with the position of its argument `comm`.
_OPENERS = (
    (MPI.Win, "Create", 3),
    (MPI.Win, "Allocate", 3),
    (MPI.Win, "Allocate_shared", 3),
    (MPI.Win, "Create_dynamic", 1),
    (MPI.File, "Open", 0),
)
_ON_FILES = r"Sync|Set_(view|size)|Preallocate|I?([Rr]ead|[Ww]rite).*_(all|ordered)(_begin)?"
_MOST_DESCRIPTIONS = 1024

# Runs after a collective, with its result, its communicator and its entry.
_Afterwards = Callable[[Any, Watched, Entry], None]


def intercept_collectives(tracker: Tracker, patch: Patch) -> None:
    def add(name: str, key_of: Callable[..., Any], afterwards: _Afterwards | None = None) -> None:
        for cls in _CLASSES:
            patch(cls, name, functools.partial(_collective, tracker, name, key_of, afterwards))

    for name, key_of in arguments.BUFFER_COLLECTIVES.items():
        add(name, key_of)
        add(f"I{name.lower()}", key_of, functools.partial(_remember_request, tracker, True))
        add(f"{name}_init", key_of, functools.partial(_remember_persistent, tracker))
    for name, key_of in arguments.OBJECT_COLLECTIVES.items():
        add(name, key_of)
    for name in _COPIES:
        add(name, arguments.nothing, functools.partial(_adopt_copy, tracker, _op(name)))
    for name in _MAKERS:
        add(name, arguments.nothing, functools.partial(_adopt, tracker, _op(name)))
    for kind in ("group", "intercomm"):
        patch(MPI.Intracomm, f"Create_{kind}", functools.partial(_by_members, tracker, kind))
    for name in ("Free", "free", "Disconnect"):
        patch(MPI.Comm, name, functools.partial(_free, tracker))
    _intercept_windows_and_files(tracker, patch)


def _intercept_windows_and_files(tracker: Tracker, patch: Patch) -> None:
    def matched(name: str, afterwards: _Afterwards | None = None) -> Callable[..., Method]:
        return functools.partial(_collective, tracker, name, arguments.nothing, afterwards)

    for cls, name, place in _OPENERS:
        patch(cls, name, functools.partial(_open, tracker, cls.__name__, name, place))
    patch(MPI.Win, "Fence", matched("Win_fence"))
    remember = functools.partial(_remember_request, tracker, False)
    for name in [name for name in vars(MPI.File) if re.fullmatch(_ON_FILES, name)]:
        patch(MPI.File, name, matched(f"File_{name}", remember if name[0] == "I" else None))
    for closed, name in ((MPI.Win, "Free"), (MPI.File, "Close")):
        patch(closed, name, functools.partial(matched(f"{closed.__name__}_{name}"), depth=2))
        patch(closed, name, functools.partial(_free, tracker))


def _op(name: str) -> str:
    # Clone is mpi4py's other name for the same MPI call.
    return "dup" if name == "Clone" else name.lower()[:23]


def _collective(
    tracker: Tracker,
    name: str,
    key_of: Callable[..., Any],
    afterwards: _Afterwards | None,
    original: Method,
    depth: int = 1,
) -> Method:
    """Wrap a collective method of mpi4py, so that each call is counted and journalled.

    `key_of` describes the call's arguments. `depth` is the number of our frames between the program
    and `original`.
    """
    journal = tracker.journal
    comms = tracker.comms
    histories = tracker.histories
    op = _op(name)
    unknown_comm = opaque(journal, op, Kind.SHARED, original)
    pickled = name in arguments.PICKLED_COLLECTIVES
    blocking = not name.startswith(("I", "File_I"))
    failure_may_desync = name != "File_Open"
    seeks_line = name in arguments.WORTH_A_SEARCH
    may_pass_alone = MAY_PASS_ALONE.fullmatch(op)
    unknown = describe(Kind.COLLECTIVE, op, arguments=UNKNOWN_ARGUMENTS), 0
    descriptions: dict[Any, tuple[bytes, int]] = {}

    def describe_new(key: arguments.Key) -> tuple[bytes, int]:
        if len(descriptions) >= _MOST_DESCRIPTIONS:
            descriptions.clear()
        text, digest = arguments.spell_out(op, key, pickled)
        found = descriptions[key] = describe(Kind.COLLECTIVE, op, key[0] or 0, text), digest
        return found

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (comm := comms[self.handle]) is None:
            return unknown_comm(self, *args, **kwargs)
        try:
            # The two sides of an intercommunicator give different roots and counts.
            key = arguments.NOTHING if comm.between_groups else key_of(comm.size, *args, **kwargs)
            description, digest = descriptions.get(key) or describe_new(key)
        except Exception:  # mpi4py itself reports bad arguments
            description, digest = unknown
        if may_pass_alone and journal.finalising:
            comm.channel.trust_until(WHILE_EXITING)
        seq = comm.channel.enter()
        index = comm.index
        history = histories[index] = extend_history(histories[index], digest)
        thread_log = journal.local.thread_log or journal.thread_log()
        if outermost := not thread_log.open:
            caller = _getframe(depth)
            caller = (seeks_line and users_frame(caller, op)) or caller
            thread_log.begin(description, index, seq, history, ANY, ANY, caller)
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            # A failed call may leave the ranks' counts out of step. The exception is opening a
            # missing file, which fails on all ranks alike.
            if failure_may_desync or not isinstance(error, MPI.Exception):
                comm.distrust(error)
            raise
        finally:
            if blocking:
                comm.channel.complete(seq)
            if outermost:
                thread_log.end()
        if afterwards and outermost:
            afterwards(result, comm, (description, index, seq, history, ANY, ANY))
        return result

    return call


def _remember_request(
    tracker: Tracker, can_be_polled: bool, request: MPI.Request, comm: Watched, entry: Entry
) -> None:
    tracker.pending[request.handle] = Pending(entry, comm.channel, can_be_polled=can_be_polled)


def _remember_persistent(
    tracker: Tracker, request: MPI.Request, comm: Watched, entry: Entry
) -> None:
    """Give a persistent collective its own channel, since ranks may start them in any order."""
    description, _, seq, *_ = entry
    channel = tracker.journal.open_channel(name_after("request", comm, seq), comm.channel)

    def post() -> Pending:
        return Pending((description, channel.index, channel.enter(), 0, ANY, ANY), channel)

    tracker.persistent[request.handle] = Persistent(post, channel)


def _adopt_copy(tracker: Tracker, op: str, made: Any, parent: Watched, entry: Entry) -> None:
    if isinstance(made, tuple):
        made, request = made
        _remember_request(tracker, True, request, parent, entry)
    tracker.adopt_like(made.handle, op, parent, entry[ENTRY_SEQ])


def _adopt(tracker: Tracker, op: str, made: MPI.Comm, parent: Watched, entry: Entry) -> None:
    tracker.adopt(made, op, parent, entry[ENTRY_SEQ])


def _open(tracker: Tracker, kind: str, name: str, place: int, original: Method) -> Method:
    """Wrap a class method that creates a window or a file, as a collective on its `comm`."""
    adopt = functools.partial(_adopt_copy, tracker, kind.lower())

    def relay(comm: MPI.Comm, /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    journalled = _collective(tracker, f"{kind}_{name}", arguments.nothing, adopt, relay, depth=2)

    def call(cls: type, *args: Any, **kwargs: Any) -> Any:
        comm = args[place] if len(args) > place else kwargs.get("comm", MPI.COMM_SELF)
        if not isinstance(comm, MPI.Comm):
            return original(cls, *args, **kwargs)
        return journalled(comm, cls, *args, **kwargs)

    return call


def _by_members(tracker: Tracker, kind: str, original: Method) -> Method:
    """Wrap a call that only the new communicator's members make. Its parent does not count it."""
    journalled = opaque(tracker.journal, f"create_{kind}", Kind.SHARED, original)

    def call(*args: Any, **kwargs: Any) -> Any:
        tracker.adopt(made := journalled(*args, **kwargs), kind)
        return made

    return call


def _free(tracker: Tracker, original: Method) -> Method:
    def call(self: Any) -> None:
        handle = self.handle
        original(self)
        if not self and handle not in (MPI.COMM_WORLD.handle, MPI.COMM_SELF.handle):
            tracker.forget(handle)

    return call
