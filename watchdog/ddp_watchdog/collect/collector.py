"""Follows one job's ranks on this host, and testifies about them."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ddp_watchdog.collect.journal_source import Observer
from ddp_watchdog.diagnosis.silence import Activity, Silence, timeout_in_force
from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.model.host_evidence import NetworkState, Request, Testimony
from ddp_watchdog.system import adapters, host_facts
from ddp_watchdog.system.connections import connections_of
from ddp_watchdog.system.stacks import Sample, sample_rank, with_dumped_stack

_LONGEST_TICK_S = 1.0
_SAMPLERS = 8
_NATIVE_SAMPLES = 2
# Between two looks. Less is management traffic, or the retries of a dead connection.
_PORT_NOISE_BYTES, _PORT_NOISE_PACKETS = 16 * 1024, 16


class Witness:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.silence = Silence()
        self.job = JobSnapshot(0, {})
        self.clock_s = 0.0  # leaves out any time for which we were suspended
        self._looked = time.monotonic()
        self._kills_before = host_facts.out_of_memory_kills()
        self._received: dict[str, int | None] = {}
        self._ports_moved_at_s = 0.0  # into the silence
        self._noted_s = 0
        self._samples: dict[int, Sample] = {}

    def look(self) -> bool:
        """Bring `job` up to date. False once there is no job to see."""
        if not (job := self.observer.look()):
            self.silence.restart()
            return False
        now = time.monotonic()
        # A long gap means that we were suspended, and the job with us.
        elapsed_s, self._looked = min(now - self._looked, _LONGEST_TICK_S), now
        self.job = job
        self.clock_s += elapsed_s
        self.silence.advance(job, elapsed_s)
        window_s = timeout_in_force(job, self.observer.hang_timeout_s) or 60.0
        if self.silence.wants_work_sample(window_s):
            work = {number: self.observer.work(rank) for number, rank in job.ranks.items()}
            self.silence.add_work_sample(work, window_s)
        self._follow_ports()
        return True

    def note_silence(self) -> None:
        """In the spool, so that a job that is killed with its monitor is known to have hung."""
        silent_s = round(self.silence.seconds)
        if silent_s != self._noted_s and all(rank.alive for rank in self.job.ranks.values()):
            self._noted_s = silent_s
            with contextlib.suppress(OSError):
                self.observer.spool.silence_note.write_text(str(silent_s))

    def _noted_silence_s(self) -> float:
        try:
            return float(self.observer.spool.silence_note.read_text())
        except (OSError, ValueError):
            return 0.0

    def _follow_ports(self) -> None:
        if not self.silence.seconds:
            self._received, self._ports_moved_at_s = {}, 0.0
            return
        for port in self._ports():
            before, self._received[port.name] = self._received.get(port.name), port.received
            noise = _PORT_NOISE_BYTES if port.counts_bytes else _PORT_NOISE_PACKETS
            if port.received is None or (before is not None and port.received - before > noise):
                self._ports_moved_at_s = self.silence.seconds

    def _ports(self) -> tuple[adapters.Port, ...]:
        route = self.observer.settings.route
        if not route.networked or route.transport == "tcp":
            return ()
        ports = adapters.read_ports()
        return tuple(p for p in ports if (p.name in route.devices if route.transport else p.active))

    def testify(self, request: Request | None = None) -> Testimony:
        """Without a request, only what the latest look showed."""
        if request is None:
            return self._from_latest_look()
        samples = self._sample(request) if request.stacks else {}
        if request.condemned:
            samples = self._condemn(samples or self._samples)
        elif request.stacks:
            self.look()  # sampling takes time, in which the job may have come back to life
        self._samples = samples
        if any(sample.at_debugger_prompt for sample in samples.values()):
            self.observer.spool.condemned_mark.unlink(missing_ok=True)
            self.silence.restart()
        settings = self.observer.settings
        return replace(
            self._from_latest_look(),
            samples={rank: sample for rank, sample in samples.items() if rank in self.job.ranks},
            network=self._network() if settings.route.networked else NetworkState(),
            facts=host_facts.host_facts(settings.host, settings.mpi, settings.variables),
            silent_before_end_s=self._noted_silence_s(),
            out_of_memory=host_facts.out_of_memory_kills() > self._kills_before,
        )

    def _from_latest_look(self) -> Testimony:
        settings, ranks = self.observer.settings, self.job.ranks
        return Testimony(
            settings.host,
            self.job,
            settings.attempt,
            self.observer.hang_timeout_s,
            self.silence.seconds,
            {
                number: self.silence.activity(number) or (Activity(0, 0) if rank.stopped else None)
                for number, rank in ranks.items()
            },
            self.silence.polled_ago_s(self.job),
            settings.route,
        )

    def _network(self) -> NetworkState:
        connections = connections_of(rank.pid for rank in self.job.ranks.values() if rank.alive)
        return NetworkState(
            tuple(str(interface.ip.ip) for interface in adapters.read_interfaces()),
            None if connections is None else tuple(connections),
            self._ports(),
            self.silence.seconds - self._ports_moved_at_s,
        )

    def _sample(self, request: Request) -> dict[int, Sample]:
        def sample(rank: int) -> Sample:
            natively = _NATIVE_SAMPLES * (rank in request.natively)
            return sample_rank(self.observer.process(rank), natively)

        working = (r for r in self.job.ranks.values() if r.waits or not r.finalising)
        ranks = [rank.rank for rank in working if rank.alive and not rank.failure]
        with ThreadPoolExecutor(_SAMPLERS) as pool:
            return dict(zip(ranks, pool.map(sample, ranks), strict=True))

    def _condemn(self, samples: dict[int, Sample]) -> dict[int, Sample]:
        """From here on the job cannot succeed. Get the stacks that py-spy could not."""
        spool = self.observer.spool
        with contextlib.suppress(OSError):
            spool.condemned_mark.touch()

        def complete(number: int) -> Sample:
            sample, rank = samples[number], self.job.ranks.get(number)
            # A finalising Python has taken its signal handlers down, and would die of the signal.
            if sample.stack or not rank or rank.finalising or not rank.alive:
                return sample
            return with_dumped_stack(sample, self.observer.process(number), spool.files(rank.pid))

        with ThreadPoolExecutor(_SAMPLERS) as pool:
            return dict(zip(samples, pool.map(complete, samples), strict=True))
