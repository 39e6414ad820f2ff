"""What a diagnosis concludes."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from ddp_watchdog.model.evidence import Call


class Cause(str, Enum):
    """Why a job failed. docs/troubleshooting.md explains each."""

    STALLED = "stalled"
    STOPPED = "stopped"
    CRASHED = "crashed"
    EXITED = "exited"
    MISMATCH = "mismatch"
    DEADLOCK = "deadlock"
    TRANSPORT = "transport"
    UNREACHABLE = "unreachable"
    DIVERGED = "diverged"
    CANCELLED = "cancelled"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Parting:
    """Which ranks made a collective that the others did not, although nothing stopped them."""

    made_by: tuple[int, ...]
    left_out_by: tuple[int, ...]
    noticed_at: int = 0  # the number of the call that then failed, if it paired with their next


@dataclass(frozen=True)
class Verdict:
    """The cause, the ranks to blame, and the call that the others wait in."""

    cause: Cause
    culprits: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()
    call: Call | None = None
    # For a mismatch found in journals: each rank's version of the call.
    versions: Mapping[int, Call] = field(default_factory=dict)
    settled: bool = True  # false while ranks yet to arrive could change the majority
    unbreakable: bool = False  # a wait, or a cycle of waits, that nothing can end
    parting: Parting | None = None  # about the call in `versions`


def odd_ones_out(values: Mapping[int, Hashable]) -> list[int]:
    """The ranks outside the largest group of equal values; all of them where groups tie."""
    tally = Counter(values.values()).most_common(2)
    if len(tally) < 2:
        return []
    (usual, most), (_, next_most) = tally
    return [rank for rank, value in values.items() if most == next_most or value != usual]
