"""What a job's logs and flight-recorder dumps say, as plain values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from ddp_watchdog.model.evidence import Call, Stack
from ddp_watchdog.model.quote import Quote

WORLD = "world"
_VARIANT = re.compile(r"^_|(_base|_into_tensor|_tensor|_single|_oop|_coalesced)+$")
_RENAMED = {
    "broadcast": "bcast",
    "all_reduce": "allreduce",
    "all_gather": "allgather",
    "all_to_all": "alltoall",
    "all_reduce_barrier": "barrier",
}


def op_of(name: str) -> str:
    """Return the journals' name for a call, such as "allgather" for `_ALLGATHER_BASE`."""
    word = _VARIANT.sub("", name.lower())
    return _RENAMED.get(word, word)


@dataclass(frozen=True)
class Fact:
    """One thing that a log says. `rank` is the global rank that it is about, if that is known."""

    quote: Quote
    rank: int | None = None
    task: int | None = None  # a launcher's label or a file's name, which may stand for a host


@dataclass(frozen=True, kw_only=True)
class Timeout(Fact):
    """NCCL gave up a call. The line does not say in which group."""

    rank_in_group: int | None
    call: Call
    ran_ms: int
    group_size: int = 0  # where the sizes of the call's tensors show it


@dataclass(frozen=True, kw_only=True)
class GroupStatus(Fact):
    """How many calls a rank has handed to NCCL in one group."""

    rank_in_group: int
    group: str
    is_named_alike: bool  # all members know the group by this name
    failed: int | None  # the number of the call that timed out
    enqueued: int


@dataclass(frozen=True, kw_only=True)
class CallStack(Fact):
    """Where a rank made the call that NCCL gave up."""

    stack: Stack


@dataclass(frozen=True, kw_only=True)
class Error(Fact):
    """An exception. `kind` is "exception", "interrupt", "mismatch", or one of GAVE_UP."""

    kind: str
    message: str
    stack: Stack = ()
    traceback: str = ""
    is_fatal: bool = False  # the log shows that nothing caught it
    while_handling: "Error | None" = None  # the rank's own error, behind one of GAVE_UP


class Reporter(Enum):
    """Who tells of a process's end."""

    TORCHRUN = auto()  # its line about the first local rank that it found dead
    SUMMARY = auto()  # an entry in torchrun's closing summary
    SPAWN = auto()  # torch.multiprocessing
    OPEN_MPI = auto()
    MPICH = auto()
    SRUN = auto()
    ABORT = auto()  # MPI_Abort, which names its caller


@dataclass(frozen=True, kw_only=True)
class Exit(Fact):
    """A process has ended. A negative `code` is a signal, and None means that it is not given."""

    reporter: Reporter
    code: int | None
    host: str = ""
    pid: int = 0
    local_rank: int | None = None


class Event(Enum):
    """What a notice tells of."""

    START = auto()  # of torchrun, or of its next attempt
    ROOT_CAUSE = auto()  # the heading in torchrun's summary
    ENDS_PROCESS = auto()  # the launcher has sent a signal to `pid`
    OUT_OF_MEMORY = auto()
    JOB_CANCELLED = auto()
    STEP_CANCELLED = auto()  # which SLURM also says after any failure
    LAUNCHER_SIGNALLED = auto()
    HOST_LOST = auto()
    SIZES_DIFFER = auto()
    NATIVE_CRASH = auto()
    WAS_WATCHED = auto()  # `detail` is the run folder


@dataclass(frozen=True, kw_only=True)
class Notice(Fact):
    """An event of the launcher, the scheduler or a library."""

    event: Event
    detail: str = ""  # for a cancellation, SLURM's reason
    host: str = ""
    pid: int = 0


@dataclass(frozen=True, kw_only=True)
class StallWarning(Fact):
    """Horovod's warning. Each tensor has the ranks that are missing, or else those that came."""

    seconds: int
    tensors: tuple[tuple[str, frozenset[int]], ...]
    lists_ready_ranks: bool


@dataclass(frozen=True)
class Dump:
    """One rank's flight recorder. Its calls are in the order in which it made them."""

    file: str
    rank: int
    calls: Sequence[Call]
    stacks: Sequence[Stack]  # one for each call
    groups: Mapping[str, Sequence[int]]  # those whose members it lists
    unfinished: Call | None  # the first, which only NCCL's dumps can tell
    is_whole: bool  # it goes back to the rank's first call


F = TypeVar("F", bound=Fact)


@dataclass(frozen=True)
class LogEvidence:
    """All that was read about a job's last attempt."""

    facts: Sequence[Fact] = ()
    dumps: Sequence[Dump] = ()
    files: Sequence[str] = ()
    heard: frozenset[int] = frozenset()  # the ranks of which there is a line or a file
    stated_size: int = 0
    last_progress: Mapping[str, int] = field(default_factory=dict)  # a line, for each file
    notes: Sequence[str] = ()  # sentences about what was left out
    job_id: str | None = None
    program: str | None = None
    time: str | None = None

    def of(self, kind: type[F]) -> list[F]:
        return [fact for fact in self.facts if isinstance(fact, kind)]

    def notices(self, *events: Event) -> list[Notice]:
        return [notice for notice in self.of(Notice) if notice.event in events]

    def goes_on_after(self, fact: Fact) -> bool:
        return self.last_progress.get(fact.quote.file, 0) > fact.quote.line


class Basis(Enum):
    """The kind of evidence that decides a verdict from logs."""

    OUT_OF_MEMORY = auto()
    ERROR = auto()
    EXIT = auto()
    CALLS_DIFFER = auto()
    LIBRARY_SAW_MISMATCH = auto()
    BEHIND = auto()
    OTHER_CALLS = auto()  # every rank waits, but in calls that cannot meet
    HOROVOD = auto()
    SILENCE = auto()  # ranks gave up waiting, and there is no line from some or none of the others
    HOST_LOST = auto()
    CANCELLED = auto()
    NO_CAUSE = auto()


@dataclass(frozen=True)
class FromLogs:
    """What a verdict from logs rests on. The deciding fact comes first."""

    evidence: LogEvidence
    basis: Basis
    facts: Sequence[Fact] = ()
    silent: Sequence[int] = ()  # the ranks that are not known to have waited
    size_is_known: bool = False
