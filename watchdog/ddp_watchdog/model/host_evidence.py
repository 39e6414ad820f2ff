"""What one host says about its ranks, and what all hosts say together."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ddp_watchdog.model.evidence import JobSnapshot, Stack
from ddp_watchdog.model.network import NetworkState
from ddp_watchdog.model.route import Route

_BUSY_CORES, _BUSY_BYTES_PER_S = 0.05, 64 * 1024
# A debugger that has merely started the program is on its stack too, in other functions.
_PROMPTS = {("pdb.py", "interaction"), ("pydevd.py", "do_wait_suspend")}
_WAIT_PHRASES = {
    "socket": "a socket ({})",
    "pipe": "a pipe ({})",
    "lock": "a file lock ({})",
    "file": "the file {}",
    "input": "input from {}",
    "output": "its terminal ({}) to take output",
    "child": "its {}",
    "futex": "{}",
    "sleep": "a sleep",
    "gpu": "its GPU",
}


@dataclass(frozen=True)
class EvidenceRequest:
    """What a host is asked to add to the state of its ranks."""

    stacks: bool = False
    natively: tuple[int, ...] = ()  # the ranks whose native frames matter
    ending: bool = False  # the job is sure to end, so ranks may be disturbed
    times_out: bool = False  # it is not to end yet: the program's own timeouts are to raise


@dataclass(frozen=True)
class Wait:
    """What a process that is outside MPI is blocked on."""

    kind: str  # a key of _WAIT_PHRASES
    detail: str
    pid: int = 0  # the process that could end the wait, if one on this host is known

    def __str__(self) -> str:
        return _WAIT_PHRASES.get(self.kind, "{}").format(self.detail)


@dataclass(frozen=True)
class Sample:
    """The stacks of one rank and of its children, taken from outside."""

    stack: Stack = ()
    note: str = ""  # why the stack is missing, or came from the fallback
    children: dict[int, Stack] = field(default_factory=dict)
    native: tuple[str, ...] = ()  # the symbols inside the innermost Python frame
    inside_mpi: str | None = None  # the MPI function, if every native sample was in it
    transports: tuple[str, ...] = ()
    waits_on: Wait | None = None
    children_wait_on: dict[int, Wait] = field(default_factory=dict)

    @property
    def at_debugger_prompt(self) -> bool:
        return any((os.path.basename(f.file), f.function) in _PROMPTS for f in self.stack)


@dataclass(frozen=True)
class Activity:
    """How much CPU and I/O a rank has used lately, children included."""

    cores: float
    bytes_per_s: float
    only_polls: bool = False
    wants_core: bool = False  # at most looks
    writes: bool = False  # the program has printed or logged something

    @property
    def starved(self) -> bool:
        return self.wants_core and self.cores <= _BUSY_CORES

    @property
    def busy(self) -> bool:
        return self.starved or self.cores > _BUSY_CORES or self.bytes_per_s > _BUSY_BYTES_PER_S


@dataclass(frozen=True)
class HostFacts:
    """A host's load and software. The name is empty where they were not asked for."""

    name: str = ""
    cores: int | None = None
    load: float = 0.0
    memory_bytes: int = 0
    memory_available_bytes: int = 0
    mpi: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    program: str = ""  # the name of what its first rank runs


@dataclass(frozen=True)
class HostEvidence:
    """What one host knows. Its times are on its own clock, and mean nothing beside another's."""

    host: str
    job: JobSnapshot
    attempt: str = ""  # the same on all hosts of one launch
    hang_timeout_s: float = 0.0
    silent_s: float = 0.0
    activity: Mapping[int, Activity | None] = field(default_factory=dict)
    # For each rank that does nothing but test for messages: the seconds since its last test.
    polled_ago_s: Mapping[int, float] = field(default_factory=dict)
    route: Route = field(default_factory=Route)
    final: bool = False  # the host's ranks have finished or died
    # The rest is gathered only on request.
    samples: Mapping[int, Sample] = field(default_factory=dict)
    network: NetworkState = field(default_factory=NetworkState)
    facts: HostFacts = field(default_factory=HostFacts)
    silent_before_end_s: float = 0.0  # when all its ranks were last alive
    out_of_memory: bool = False  # one of its ranks was killed for lack of memory
    runs_mpirun: bool = False  # so it can print even after the launcher has stopped listening

    @property
    def runs(self) -> bool:
        """A host whose ranks are all stopped or gone has no say in whether the job is alive."""
        ranks = self.job.ranks.values()
        return not self.final and any(rank.alive and not rank.stopped for rank in ranks)


@dataclass(frozen=True)
class JobEvidence:
    """All hosts' evidence, our own first. `mute` is the latest from hosts that do not answer."""

    hosts: Sequence[HostEvidence] = ()
    mute: Sequence[HostEvidence] = ()

    @functools.cached_property
    def job(self) -> JobSnapshot:
        jobs = [seen.job for seen in self.hosts]
        return JobSnapshot(
            jobs[0].size,
            {number: rank for job in jobs for number, rank in job.ranks.items()},
            {name: members for job in jobs for name, members in job.groups.items()},
            {number: rank for t in self.mute for number, rank in t.job.ranks.items()},
            frozenset(t.host for t in self.hosts if t.out_of_memory),
        )

    @property
    def silent_s(self) -> float:
        return min((t.silent_s for t in self.hosts if t.runs), default=0.0)

    @property
    def hang_timeout_s(self) -> float:
        timeouts = [seen.hang_timeout_s for seen in (*self.hosts, *self.mute)]
        return max(timeouts) if all(timeouts) else 0.0

    @property
    def route(self) -> Route:
        return self.hosts[0].route if self.hosts else Route()

    @functools.cached_property
    def samples(self) -> dict[int, Sample]:
        return {rank: sample for t in self.hosts for rank, sample in t.samples.items()}

    @functools.cached_property
    def _activity(self) -> dict[int, Activity | None]:
        return {rank: rate for seen in self.hosts for rank, rate in seen.activity.items()}

    def activity(self, rank: int) -> Activity | None:
        return self._activity.get(rank)

    def with_polls_as_waits(self, within_s: float, collectives_only: bool = False) -> JobSnapshot:
        """A rank that has tested again within that time, and does nothing else, is waiting."""
        ranks = dict(self.job.ranks)
        for seen in self.hosts:
            for number, ago_s in seen.polled_ago_s.items():
                rank = ranks[number]
                counts = not collectives_only or all(call.collective for call in rank.polled)
                if counts and ago_s <= within_s:
                    ranks[number] = dataclasses.replace(rank, waits=rank.waits + rank.polled)
        return dataclasses.replace(self.job, ranks=ranks)
