"""What is known about a rank at one moment. Plain values, with no behaviour that needs a host."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]  # innermost first


@dataclass(frozen=True)
class Call:
    """One collective. `seq` counts from 1 on each communicator."""

    op: str
    seq: int
    label: str = ""
    step: int | None = None
    comm: str = "world"
    bytes: int = 0


@dataclass(frozen=True)
class Counts:
    """How many calls a rank has begun and finished on one communicator."""

    entered: int = 0
    completed: int = 0


@dataclass(frozen=True)
class Failure:
    """An uncaught exception or a fatal signal, as the rank itself recorded it."""

    kind: str  # "exception", "refusal" (one of our errors), "mismatch", "interrupt" or "signal"
    message: str
    stack: Stack = ()
    traceback: str = ""
    at: float | None = None  # on the host's monotonic clock
    blames: tuple[int, ...] = ()  # for a mismatch: the ranks that all ranks agreed were odd
    call: Call | None = None


@dataclass(frozen=True)
class RankSnapshot:
    rank: int
    host: str = ""
    pid: int = 0
    alive: bool = True
    stopped: bool = False
    debugged: bool = False
    finalising: bool = False
    step: int | None = None
    phase: str = ""
    phase_timeout_s: float | None = None
    counts: Mapping[str, Counts] = field(default_factory=dict)
    waits: tuple[Call, ...] = ()  # the calls that hold up the rank's own code
    recent: tuple[Call, ...] = ()
    failure: Failure | None = None
    cancelled_by: str = ""  # "SIGTERM" or "SIGINT"
    last_stack: Stack = ()  # where that signal found it
    died_at: float | None = None  # when the monitor noticed, on the host's monotonic clock


@dataclass(frozen=True)
class JobSnapshot:
    """The ranks that could be seen, which may be fewer than `size`."""

    size: int
    ranks: Mapping[int, RankSnapshot]

    @property
    def unseen(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.ranks]
