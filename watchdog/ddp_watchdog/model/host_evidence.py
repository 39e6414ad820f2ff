"""What one host says about its ranks, and what the hosts' statements add up to."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ddp_watchdog.diagnosis.silence import Activity
from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.model.route import Route
from ddp_watchdog.system.adapters import Port
from ddp_watchdog.system.connections import Connection
from ddp_watchdog.system.stacks import Sample


@dataclass(frozen=True)
class Request:
    """What a host is asked to add to the state of its ranks."""

    stacks: bool = False
    natively: tuple[int, ...] = ()  # the ranks whose native frames matter
    condemned: bool = False  # the job is sure to end, so ranks may be disturbed


@dataclass(frozen=True)
class NetworkState:
    addresses: tuple[str, ...] = ()
    connections: tuple[Connection, ...] | None = None  # None if they cannot be seen
    ports: tuple[Port, ...] = ()  # those that the job uses
    ports_idle_s: float | None = None  # since they last received much; None if unknown


@dataclass(frozen=True)
class Testimony:
    """Times in `job` are on that host's clock, and mean nothing beside another's."""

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
    facts: Mapping[str, Any] = field(default_factory=dict)
    silent_before_end_s: float = 0.0  # when all its ranks were last alive
    out_of_memory: bool = False  # the out-of-memory killer struck during the job

    @property
    def runs(self) -> bool:
        """A host whose ranks are all stopped or gone has no say in whether the job is alive."""
        ranks = self.job.ranks.values()
        return not self.final and any(rank.alive and not rank.stopped for rank in ranks)


@dataclass(frozen=True)
class Hearing:
    """The first testimony is our own. `mute` has the last words of hosts that give no answer."""

    testimonies: Sequence[Testimony] = ()
    mute: Sequence[Testimony] = ()

    @functools.cached_property
    def job(self) -> JobSnapshot:
        jobs = [testimony.job for testimony in self.testimonies]
        return JobSnapshot(
            jobs[0].size,
            {number: rank for job in jobs for number, rank in job.ranks.items()},
            {name: members for job in jobs for name, members in job.groups.items()},
            {number: rank for t in self.mute for number, rank in t.job.ranks.items()},
            frozenset(t.host for t in self.testimonies if t.out_of_memory),
        )

    @property
    def silent_s(self) -> float:
        return min((t.silent_s for t in self.testimonies if t.runs), default=0.0)

    @property
    def hang_timeout_s(self) -> float:
        timeouts = [testimony.hang_timeout_s for testimony in (*self.testimonies, *self.mute)]
        return max(timeouts) if all(timeouts) else 0.0

    @property
    def route(self) -> Route:
        return self.testimonies[0].route if self.testimonies else Route()

    @functools.cached_property
    def samples(self) -> dict[int, Sample]:
        return {rank: sample for t in self.testimonies for rank, sample in t.samples.items()}

    @functools.cached_property
    def _activity(self) -> dict[int, Activity | None]:
        return {rank: seen for t in self.testimonies for rank, seen in t.activity.items()}

    def activity(self, rank: int) -> Activity | None:
        return self._activity.get(rank)

    def with_polls_as_waits(self, within_s: float, collectives_only: bool = False) -> JobSnapshot:
        """A rank that has tested again within that time, and does nothing else, is waiting."""
        ranks = dict(self.job.ranks)
        for testimony in self.testimonies:
            for number, ago_s in testimony.polled_ago_s.items():
                rank = ranks[number]
                counts = not collectives_only or all(call.collective for call in rank.polled)
                if counts and ago_s <= within_s:
                    ranks[number] = dataclasses.replace(rank, waits=rank.waits + rank.polled)
        return dataclasses.replace(self.job, ranks=ranks)
