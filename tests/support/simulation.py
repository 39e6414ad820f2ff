"""Real monitors over made-up ranks, on a clock that does not wait and a mailbox in memory."""

import dataclasses
import heapq
import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

from ddp_watchdog.diagnosis.silence import Work
from ddp_watchdog.journal.folder import Identity
from ddp_watchdog.model.evidence import Call, Counts, Frame, JobSnapshot, RankSnapshot
from ddp_watchdog.model.host_evidence import Sample
from ddp_watchdog.model.route import Route
from ddp_watchdog.model.training import Account
from ddp_watchdog.model.trends import Reading
from ddp_watchdog.monitor.loop import Monitor
from ddp_watchdog.sources.collector import HostCollector
from ddp_watchdog.system.records import decode, encode

CALL = Call("allreduce", 8)
USERS_LINE = Frame("/project/data.py", 88, "load")


def waiting(rank, call=CALL, **fields):
    counts = {call.comm: Counts(call.seq, call.seq - 1)}
    return RankSnapshot(rank, **{"counts": counts, "waits": (call,), "recent": (call,)} | fields)


def late(rank, **fields):
    return RankSnapshot(rank, **{"counts": {"world": Counts(7, 7)}} | fields)


def job_of(*ranks, size=None):
    return JobSnapshot(size or len(ranks), {rank.rank: rank for rank in ranks})


def outcome(verdict):
    return verdict and (verdict.cause.value, list(verdict.culprits))


class Clock:
    """One host's thread runs at a time, and a sleep hands over to whichever is due next."""

    def __init__(self, threads):
        self.now, self._order = 0.0, itertools.count()
        self._sleepers, self._running, self._lock = [], threads, threading.Lock()

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        turn = threading.Event()
        with self._lock:
            heapq.heappush(self._sleepers, (self.now + seconds, next(self._order), turn))
        self.leave()
        assert turn.wait(30)

    def leave(self):
        with self._lock:
            self._running -= 1
            if self._sleepers and not self._running:
                self.now, _, turn = heapq.heappop(self._sleepers)
                self._running = 1
                turn.set()


class MemoryMailbox:
    """One host's view of `records`. It sees each version of another host's after `lag_s`."""

    def __init__(self, records, clock, lag_s=0.0):
        self._records, self._clock, self.lag_s = records, clock, lag_s

    def _seen(self, key):
        versions = reversed(self._records.get(key, ()))
        due = (
            text for by, at, text in versions if by is self or at + self.lag_s <= self._clock.now
        )
        return next(due, None)

    def write(self, topic, name, record):
        self._records.setdefault((topic, name), []).append((self, self._clock.now, encode(record)))
        return True

    def claim(self, topic, name, record=None):
        return (topic, name) not in self._records and self.write(topic, name, record)

    def names(self, topic):
        keys = [key for key in self._records if self._seen(key)]
        return sorted({key[bool(topic)] for key in keys if topic in (key[0], "")})

    def read(self, topic, name, kind):
        return (text := self._seen((topic, name))) and decode(text, kind)

    def delete(self, topic, name):
        self._records.pop((topic, name), None)

    def remove(self):
        self._records.clear()


class NoReadings:
    """The `RunningSource` of ranks that have written nothing of their time or their training."""

    def reading(self, rank):
        return Reading(Account())

    def new_notes(self, rank):
        return []

    def free_bytes(self, rank, limit):
        return None


@dataclasses.dataclass
class Host:
    """An evidence source whose ranks are `script(seconds since the start)`."""

    script: object
    busy: tuple = ()  # ranks that use a whole core
    prints: object = None  # given the time, the bytes that each rank has written
    stack: tuple = (USERS_LINE,)
    inside_mpi: tuple = ()  # ranks whose native stacks are in MPI_Finalize
    frozen: tuple = (0, 0)  # between these times its monitor does not run
    running: object = dataclasses.field(default_factory=NoReadings)
    silent_before_end_s = 0.0
    timed_out_at = math.inf  # when its ranks were first allowed to raise

    def start(self, name, settings, clock, until_s):
        self.name, self.settings, self._clock, self._until_s = name, settings, clock, until_s
        self.running.clock = clock
        self.said, self.disturbed, self.conclusion, self.ended_at = [], False, None, math.inf

    def look(self):
        if self.frozen[0] <= self._clock.now < self.frozen[1]:
            self._clock.sleep(self.frozen[1] - self._clock.now)
        if self._clock.now > self._until_s:
            return None
        ranks = (dataclasses.replace(rank, host=self.name) for rank in self.script(self._clock.now))
        return job_of(*ranks, size=self.settings.size)

    def note_silence(self, seconds):
        pass

    def wait_for_a_death(self, timeout_s):
        self._clock.sleep(timeout_s)

    def work(self, rank):
        written = self.prints(self._clock.now) if self.prints else 0
        return Work(self._clock.now * (rank.rank in self.busy), 0, output_bytes=written)

    def sample(self, rank, native_samples):
        inside = native_samples and rank in self.inside_mpi
        return Sample(self.stack, inside_mpi="finalize" if inside else None)

    def prepare_end(self, samples):
        self.disturbed = True
        return samples

    def let_waits_time_out(self):
        self.timed_out_at = min(self.timed_out_at, self._clock.now)

    @property
    def verdict(self):
        return outcome(self.conclusion and self.conclusion.verdict)


def simulate(
    *hosts, timeout_s=10, until_s=40, lag_s=0.0, shared=True, transport="", run_dir="/absent"
):
    """Run a monitor on each host until it ends the job. Returns the first host to decide."""
    clock, records = Clock(len(hosts)), {}
    size, route = sum(len(host.script(0)) for host in hosts), Route(transport, hosts=len(hosts))

    def run(number, host):
        name, lowest = f"n{number}", host.script(0)[0].rank
        settings = Identity(lowest, size, name, 0, 0, str(run_dir), timeout_s, route=route)
        host.start(name, settings, clock, until_s)
        host.mailbox = MemoryMailbox(records if shared else {}, clock, lag_s)
        try:
            clock.sleep(number / 100)
            collector = HostCollector(host, clock)
            monitor = Monitor(collector, host.running, lambda *_: host.mailbox, host.said.append)
            host.conclusion, exchange = monitor.watch(), monitor.policy.exchange
            if host.conclusion and exchange:
                exchange.announce_end()
            if host.conclusion or (exchange and exchange.ended):
                host.ended_at = clock.now
            if exchange:
                exchange.leave(collector.evidence())
        finally:
            clock.leave()

    with ThreadPoolExecutor(len(hosts)) as pool:
        list(pool.map(run, itertools.count(1), hosts))
    return min(hosts, key=lambda host: (not host.conclusion, host.ended_at))
