"""A trouble of a job that runs on. Its record is a line of `findings.jsonl`."""

from dataclasses import dataclass
from enum import Enum

from ddp_watchdog.model.evidence import Frame

FORMAT = 1


class Trouble(Enum):
    """The kinds of finding."""

    SLOW = "slow"
    DIVERGED = "diverged"
    NONFINITE = "nonfinite"
    SAME_DATA = "same_data"
    SAME_ORDER = "same_order"
    MEMORY = "memory"


class Why(Enum):
    """Where a slow job's time goes."""

    INPUT = "input"
    GC = "gc"
    CPU = "cpu"
    GPU = "gpu"
    NETWORK = "network"
    CODE = "code"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """`share` is the part of the job's time that is lost. `step` counts updates from 1."""

    format: int = FORMAT
    kind: Trouble
    ranks: tuple[int, ...]
    why: Why | None = None
    share: float | None = None
    step: int | None = None
    where: Frame | None = None
    summary: str
    advice: tuple[str, ...] = ()
