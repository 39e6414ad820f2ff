"""What is known about a rank at one moment. Plain values, with no behaviour that needs a host."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

ANY = -1  # as a peer or a tag
UNKNOWN_ARGUMENTS = "?"
UNJOURNALLED = "an unjournalled call"  # as an op: only the native stack shows it
START_UP_CHECK = "transport check"  # the label and phase of the calls that prove a transport
BATCHED = "in a batch"  # the label of messages that NCCL sends together, and that end together
NO_LIMIT = 2**62
BUSY_FACTOR = 10  # times the timeout, where a rank may yet be doing what it should
GAVE_UP = ("connection", "timeout")  # the kinds of failure in which Gloo or NCCL ends a wait
# Open MPI exits with the class of a fatal error. These are for a count, a type, a rank and so on.
BAD_ARGUMENTS = (*range(2, 14), 15)
# Set in a history once a call has sent raw bytes. Only its lower half can be compared then.
TYPES_UNKNOWN, APART_FROM_TYPES = 2**62, 2**32 - 1
# A rank can finish one of these before another has entered it. If it has finished any other
# collective, every member has taken part, though perhaps in a call that was not recorded.
MAY_PASS_ALONE = re.compile(r"i?(bcast|reduce|gatherv?|scatterv?|scan|exscan)")
# What a recorder trusts a communicator until, once an exit handler has made such a call on it or
# may do so. Ranks come to their handlers at different times, so no count is known to be final.
WHILE_EXITING = NO_LIMIT - 1


def comparable_op(op: str) -> str:
    """Working programs mix a collective file call with its form that takes an offset."""
    return op.replace("_at_all", "_all")


def takes_raw_bytes(operator: str) -> bool:
    """Whether bytes may stand for any type in a call with that operator, or with none."""
    return operator in ("", "band", "bor", "bxor", "own op", "minloc", "maxloc")


@dataclass(frozen=True)
class Frame:
    """One line of a stack."""

    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]  # innermost first


class Kind(IntEnum):
    """What a call needs from other ranks in order to finish."""

    CHECKED = 0  # a collective of the library, whose argument check finds mismatches itself
    COLLECTIVE = 1  # a collective of a watched program
    SEND = 2
    RECEIVE = 3
    SHARED = 4  # needs other ranks, but which is unknown: a window's lock, an unseen call
    LOCAL = 5  # needs no other rank to do anything: a file write, a matched receive


class Teardown(IntEnum):
    """What a rank that is on its way out does, in place of the program's own work."""

    NONE = 0
    LIBRARY = 1  # it is in destroy_process_group or MPI_Finalize
    EXIT = 2  # the program has returned, and Python waits for threads and runs exit handlers
    CLOSED = 3  # the watchdog's own exit handler has run too


class Call(NamedTuple):
    """`seq` counts from 1: collectives on their communicator, messages with their peer."""

    op: str
    seq: int
    label: str = ""
    step: int | None = None
    comm: str = "world"
    bytes: int = 0
    kind: Kind = Kind.CHECKED
    peer: int = ANY  # as a rank of the world
    tag: int = ANY
    arguments: str = ""  # those on which MPI requires the ranks to agree
    history: int = 0  # a digest of the communicator's collectives up to this one; 0 if unknown
    site: Frame | None = None
    started: float = 0.0  # on the host's monotonic clock
    ended: float = 0.0
    main: bool = True  # it holds up the rank's main thread
    either: bool = False  # any one of the thread's waits would release it

    @property
    def collective(self) -> bool:
        return self.kind <= Kind.COLLECTIVE


class Place(NamedTuple):
    """What a process passed to `init_process_group`. Its text is that call's `arguments`."""

    rank: int
    size: int

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.size}"

    @classmethod
    def of(cls, call: Call) -> "Place | None":
        found = call.op == "init" and re.fullmatch(r"rank (\d+) of (\d+)", call.arguments)
        return cls(int(found[1]), int(found[2])) if found else None


class Counts(NamedTuple):
    """How many collectives a rank has begun and finished on one communicator."""

    entered: int = 0
    completed: int = 0
    # A call that raised may or may not have reached MPI, so later numbers prove nothing.
    trusted_until: int = NO_LIMIT
    timeout_s: float = 0.0  # the communicator's own, if it has one


class Traffic(NamedTuple):
    """Messages between a rank and one peer."""

    sent: int = 0
    receives_posted: int = 0
    received: int = 0


@dataclass(frozen=True)
class Failure:
    """How a rank failed, as the rank itself recorded it."""

    # "exception", "refusal" (one of our errors), "mismatch", "diverged", "interrupt", "signal",
    # or "network": MPI itself gave up, as it also does when a peer has died. Gloo and NCCL give up
    # with "connection", or with "timeout" when the program's own has run out. One that is only
    # `noted` is "handling" (the rank was last seen in an except or finally block), "leaving" (it
    # left the job from such a block), "thread" (it ended one), "exit", or "unfinalised": an exit
    # with code 0 and no MPI_Finalize, which some launchers forgive. A note of the kind "lingering"
    # is no error: it names a thread that keeps Python from exiting.
    kind: str
    message: str
    stack: Stack = ()
    traceback: str = ""
    at: float | None = None  # on the host's monotonic clock
    blames: tuple[int, ...] = ()  # the ranks that all ranks agreed were odd
    call: Call | None = None

    @property
    def is_exit(self) -> bool:
        return self.kind in ("exit", "unfinalised")


@dataclass(frozen=True)
class RankSnapshot:
    """One rank at one moment: the state of its process, and what its journal says."""

    rank: int
    host: str = ""
    pid: int = 0
    alive: bool = True
    stopped: bool = False
    in_kernel: bool = False  # in an uninterruptible wait
    debugged: bool = False
    finalising: bool = False
    step: int | None = None
    phase: str = ""
    phase_timeout_s: float | None = None
    progress: int = 0  # changes when a call begins or ends
    counts: Mapping[str, Counts] = field(default_factory=dict)
    forgot_communicators: bool = False  # so one that is not in `counts` may have been finished
    traffic: Mapping[int, Traffic] = field(default_factory=dict)  # by peer, or ANY
    waits: tuple[Call, ...] = ()
    polled: tuple[Call, ...] = ()  # what it last tested for, in vain
    polls: int = 0
    waiting_threads: tuple[int, ...] = ()
    polling_threads: tuple[int, ...] = ()
    recent: tuple[Call, ...] = ()
    failure: Failure | None = None
    cancelled_by: str = ""  # "SIGTERM" or "SIGINT"
    last_stack: Stack = ()  # where that signal found it
    died_at: float | None = None  # when the monitor noticed, on the host's monotonic clock
    died_first: bool = False  # on its host, by the order of exits, where that tells anything
    seen_alive_at: float | None = None  # the last time, if it is dead
    waits_for_gpu: bool = False
    noted: Failure | None = None  # an error that has not ended the process
    looked_at: float = 0.0  # when the rank last checked what error it is handling
    may_move_on: bool = True  # another thread, or a timeout, could yet get it past its wait
    exit_status: int | None = None  # as `wait` gives it, if it is dead and that is known
    out_of_memory: bool = False  # it was killed for lack of memory
    step_is_counted: bool = False  # from an optimizer, which may also step in an endless loop
    gpu_is_behind: bool = False  # it has issued calls to NCCL, and its GPU has reached none
    library_failure: str = ""  # one of GAVE_UP, if NCCL has just given up one of its calls
    teardown: Teardown = Teardown.NONE
    first_to_exit: bool = False  # on its host, even where a launcher may have killed it first

    @property
    def died_silently(self) -> bool:
        return not (self.alive or self.finalising or self.failure or self.cancelled_by)

    @property
    def exit_code(self) -> int | None:
        """None if a signal ended it, or if that is not known."""
        status = self.exit_status
        return os.WEXITSTATUS(status) if status is not None and os.WIFEXITED(status) else None

    @property
    def error_behind_its_call(self) -> Failure | None:
        """The error in whose except or finally block the rank made its last call, if that is sure.

        A rank checks only twice a second, and most errors are caught and forgotten. So its note
        counts only if it checked during the call that it waits in, or as it left the job.
        """
        if not self.noted or self.noted.kind not in ("handling", "leaving"):
            return None
        if self.finalising or not self.waits:
            return self.noted if self.noted.kind == "leaving" else None
        calls = (*self.recent, *self.waits)
        return self.noted if all(call.started <= self.looked_at for call in calls) else None

    @property
    def network_failed(self) -> bool:
        return self.failure is not None and self.failure.kind in ("network", *GAVE_UP)

    @property
    def waited_until_failure_s(self) -> float:
        failed_at = self.failure and self.failure.at
        starts = [call.started for call in self.waits if call.started]
        return failed_at - min(starts) if failed_at and starts else 0.0

    @property
    def timed_out(self) -> bool:
        return self.failure is not None and self.failure.kind == "timeout"


@dataclass(frozen=True)
class JobSnapshot:
    """The ranks that could be seen, which may be fewer than `size`."""

    size: int
    ranks: Mapping[int, RankSnapshot]
    groups: Mapping[str, Sequence[int]] = field(default_factory=dict)  # if not the whole world
    # Unseen ranks whose host has stopped answering, as they last were.
    mute: Mapping[int, RankSnapshot] = field(default_factory=dict)
    out_of_memory: frozenset[str] = frozenset()  # the hosts on which that killer struck

    @property
    def unseen(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.ranks]

    @property
    def has_a_death(self) -> bool:
        return any(not (rank.alive or rank.finalising) for rank in self.ranks.values())

    def members(self, comm: str) -> Sequence[int]:
        return self.groups.get(comm, range(self.size))
