"""What a host knows of a job that runs on: its ranks' times, memory, digests and samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from ddp_watchdog.model.evidence import Frame
from ddp_watchdog.model.training import Account, Digest, Model, NonFinite, Round, SameOrder


class Limit(Enum):
    """What a rank's memory can run into."""

    HOST = "host"  # or the job's cgroup; the host's ranks share it
    ADDRESS_SPACE = "address space"
    GPU = "gpu"


class Reading(NamedTuple):
    """A rank's totals at one look."""

    account: Account
    queued_s: float = 0.0  # for which its main thread has waited for a core
    resident_bytes: int = 0  # with its workers', and without files that it has mapped
    virtual_bytes: int = 0
    is_bound: bool = False  # to only some of the host's cores


class Part(NamedTuple):
    """A stretch of a rank's time, and the shares of it that went to each thing."""

    seconds: float
    waited: float
    input: float = 0.0
    gc: float = 0.0
    queued: float = 0.0  # this may overlap any other
    gpu_idle: float = 0.0
    steps: float = 0.0


class Window(NamedTuple):
    """A rank's latest parts, oldest first, and its messages a second to and from each peer."""

    parts: tuple[Part, ...]
    rounds_per_part: float  # steps, or calls if it makes no steps
    sent: Mapping[int, float] = {}
    received: Mapping[int, float] = {}
    receives_from_any: bool = False


@dataclass(frozen=True)
class Pace:
    """How one rank's time has gone lately. Each window is keyed by the least length of a part."""

    rank: int
    host: str
    windows: Mapping[int, Window]
    step: int | None = None
    on_gpu: bool = False
    is_bound: bool = False


class Growth(NamedTuple):
    """Memory that has grown steadily for `observed_s`, and will reach its limit in `left_s`."""

    rank: int
    host: str
    limit: Limit
    bytes_per_s: float
    free_bytes: int
    left_s: float
    observed_s: float
    step: int | None


class Doing(Enum):
    """What a stack shows that a rank does."""

    WAITING = "waiting"  # for other ranks
    MAY_WAIT = "may wait"  # in backward or for the GPU, where work and waiting look alike
    INPUT = "input"
    GC = "gc"
    CODE = "code"


WAITS = (Doing.WAITING, Doing.MAY_WAIT)


class Line(NamedTuple):
    """The share of a rank's time that went to one line of the user's code."""

    frame: Frame | None
    doing: Doing
    share: float


class Contender(NamedTuple):
    """A process that ran on a rank's cores."""

    pid: int
    name: str
    cores_used: float


@dataclass(frozen=True)
class Profile:
    """What a short sampling of one rank has shown."""

    lines: tuple[Line, ...] = ()
    are_calls: bool = False  # there were no stacks, so each line is the call that followed the time
    worker_lines: tuple[Line, ...] = ()  # of its loader's workers, while they were not idle
    cores: tuple[int, ...] = ()  # those that it may use
    contender: Contender | None = None
    throttled: float = 0.0  # the share of the time for which its cgroup had used up its quota


class Link(NamedTuple):
    """The TCP connections from one host to one address."""

    address: str
    in_transit: float  # the share of the time for which data was on its way
    bytes_per_s: float
    round_trip_s: float


@dataclass(frozen=True)
class SampleRequest:
    """What the judging host wants all hosts to look at."""

    id: int
    seconds: float
    ranks: tuple[int, ...]  # whose stacks it wants
    wants_waits: bool = False  # every rank's rounds, and the links


@dataclass(frozen=True)
class Samples:
    """One host's answer to a `SampleRequest`."""

    id: int
    host: str = ""
    profiles: Mapping[int, Profile] = field(default_factory=dict)
    rounds: Mapping[int, Mapping[int, Round]] = field(default_factory=dict)  # by rank, then number
    links: tuple[Link, ...] = ()
    in_transit: float = 0.0  # on any of the links
    addresses: tuple[str, ...] = ()


@dataclass(frozen=True)
class HostTrends:
    """The record that each host keeps up to date for the judging host."""

    written: float  # by its own clock, only so that a new record can be told from the last
    paces: tuple[Pace, ...] = ()
    growths: tuple[Growth, ...] = ()
    # Since replicas are mostly equal, each digest's `weights` is here a key of `weights`.
    digests: tuple[tuple[int, Digest], ...] = ()
    weights: Mapping[str, str] = field(default_factory=dict)
    models: tuple[Model, ...] = ()
    nonfinite: Mapping[int, NonFinite] = field(default_factory=dict)
    same_order: Mapping[int, SameOrder] = field(default_factory=dict)
    samples: Samples | None = None


@dataclass(frozen=True)
class SampledHost:
    """What `ddp attach --sample` has seen of a host's ranks. Each pace has one window, at key 0."""

    size: int  # of the job
    paces: tuple[Pace, ...]
    samples: Samples
    moving_parts: tuple[int, ...]  # the parts of the window in which the job was seen to move


@dataclass(frozen=True)
class HostTimes:
    """Where the time of a host's ranks went over the whole run. It is stored in the run folder."""

    host: str
    ranks: Mapping[int, tuple[Part, ...]]
    format: int = 1
