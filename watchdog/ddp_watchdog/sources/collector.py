"""Follows one job's ranks on this host over time, and gathers the host's evidence."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

from ddp_watchdog.diagnosis.silence import SilenceTimer, timeout_in_force
from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.model.host_evidence import (
    Activity,
    EvidenceRequest,
    HostEvidence,
    HostFacts,
    Sample,
)
from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.model.network import NetworkState, Port
from ddp_watchdog.sources.source import EvidenceSource
from ddp_watchdog.system import adapters, host_facts
from ddp_watchdog.system.connections import KeepAlives, connections_of

_LONGEST_TICK_S = 1.0
_PAUSE_S = 0.9  # a shorter silence is not worth a look at the connections
_SAMPLERS = 8
_NATIVE_SAMPLES = 2
_FAILED_SAMPLE = Sample(note="sampling failed; DDP_LOG=debug says why")
# Between two looks. Less is management traffic, or the retries of a dead connection.
_PORT_NOISE_BYTES, _PORT_NOISE_PACKETS = 16 * 1024, 16


class Clock(Protocol):
    """The `time` module, or in a test one that does not wait."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class HostCollector:
    """Looks at a source again and again, to measure silence and activity."""

    def __init__(self, source: EvidenceSource, clock: Clock = time) -> None:
        self.source, self.clock = source, clock
        self.silence = SilenceTimer()
        self.job = JobSnapshot(0, {})
        self.clock_s = 0.0  # leaves out any time for which we were suspended
        self.looked_at = self.clock.monotonic()
        self._received: dict[str, int | None] = {}
        self._ports_moved_at_s = 0.0  # into the silence
        self._samples: dict[int, Sample] = {}
        self._keep_alives: KeepAlives | None = None  # followed during a silence

    def look(self) -> bool:
        """Bring `job` up to date. False once there is no job to see."""
        if not (job := self.source.look()):
            self.silence.restart()
            return False
        now = self.clock.monotonic()
        # A long gap means that we were suspended, and the job with us.
        elapsed_s, self.looked_at = min(now - self.looked_at, _LONGEST_TICK_S), now
        self.job = job
        self.clock_s += elapsed_s
        self.silence.advance(job, elapsed_s)
        if not self.silence.seconds:
            self._samples = {}
            self._keep_alives = None
        elif self.silence.seconds >= _PAUSE_S and not self._keep_alives:
            self._keep_alives = KeepAlives(self._living_pids())
        window_s = timeout_in_force(job, self.source.settings.hang_timeout_s) or 60.0
        if self.silence.wants_work_sample(window_s):
            work = {}
            for number, rank in job.ranks.items():
                with ignoring(Exception):
                    work[number] = self.source.work(rank)
            self.silence.add_work_sample(work, window_s)
        self._follow_ports()
        return True

    def _follow_ports(self) -> None:
        if not self.silence.seconds:
            self._received, self._ports_moved_at_s = {}, 0.0
            return
        for port in self._ports():
            before, self._received[port.name] = self._received.get(port.name), port.received
            noise = _PORT_NOISE_BYTES if port.counts_bytes else _PORT_NOISE_PACKETS
            if port.received is None or (before is not None and port.received - before > noise):
                self._ports_moved_at_s = self.silence.seconds

    def _ports(self) -> tuple[Port, ...]:
        route = self.source.settings.route
        if not route.networked or route.transport == "tcp":
            return ()
        ports = probe(adapters.read_ports, list[Port]())
        return tuple(p for p in ports if (p.name in route.devices if route.transport else p.active))

    def evidence(self, request: EvidenceRequest | None = None) -> HostEvidence:
        """Without a request, only what the latest look showed."""
        if request is None:
            return self._from_latest_look()
        samples = self._sample(request) if request.stacks else {}
        if request.ending:
            # After a death there is no time for stacks, and earlier ones show where ranks were.
            samples = samples or ({} if self.job.has_a_death else self._samples)
            samples = probe(lambda: self.source.prepare_end(samples), samples)
        elif request.stacks:
            self.look()  # sampling takes time, in which the job may have come back to life
        if request.times_out:
            self.source.let_waits_time_out()
        self._samples = samples
        if any(sample.at_debugger_prompt for sample in samples.values()):
            self.silence.restart()
        settings = self.source.settings
        return replace(
            self._from_latest_look(),
            samples={rank: sample for rank, sample in samples.items() if rank in self.job.ranks},
            network=self._network() if settings.route.networked else NetworkState(),
            facts=probe(self.host_facts, HostFacts(settings.host)),
            silent_before_end_s=self.source.silent_before_end_s,
        )

    def host_facts(self) -> HostFacts:
        settings = self.source.settings
        return host_facts.host_facts(
            settings.host,
            mpi=settings.mpi,
            versions=host_facts.versions(settings.python_version, settings.import_path),
            variables=settings.variables,
            program=settings.program,
        )

    def _from_latest_look(self) -> HostEvidence:
        settings, ranks = self.source.settings, self.job.ranks
        return HostEvidence(
            host=settings.host,
            job=self.job,
            attempt=settings.attempt,
            hang_timeout_s=settings.hang_timeout_s,
            silent_s=self.silence.seconds,
            activity={
                number: self.silence.activity(number) or (Activity(0, 0) if rank.stopped else None)
                for number, rank in ranks.items()
            },
            polled_ago_s=self.silence.polled_ago_s(self.job),
            route=settings.route,
            out_of_memory=any(rank.out_of_memory for rank in ranks.values()),
            runs_mpirun=settings.launcher_is_mpirun,
        )

    def _living_pids(self) -> list[int]:
        return [rank.pid for rank in self.job.ranks.values() if rank.alive]

    def _network(self) -> NetworkState:
        keep_alives = self._keep_alives.ends() if self._keep_alives else ()
        connections = probe(lambda: connections_of(self._living_pids(), keep_alives), None)
        return NetworkState(
            probe(adapters.read_addresses, ()),
            None if connections is None else tuple(connections),
            self._ports(),
            self.silence.seconds - self._ports_moved_at_s,
        )

    def _sample(self, request: EvidenceRequest) -> dict[int, Sample]:
        def sample(rank: int) -> Sample:
            natively = _NATIVE_SAMPLES * (rank in request.natively)
            return probe(lambda: self.source.sample(rank, natively), _FAILED_SAMPLE)

        working = (
            r
            for r in self.job.ranks.values()
            if r.waits or not r.finalising or r.rank in request.natively
        )
        ranks = [rank.rank for rank in working if rank.alive and not rank.failure]
        with ThreadPoolExecutor(_SAMPLERS) as pool:
            return dict(zip(ranks, pool.map(sample, ranks), strict=True))
