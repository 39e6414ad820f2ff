"""Warns of a rank that keeps the others waiting, once for the whole job."""

from collections.abc import Callable

from ddp_watchdog.diagnosis.paces import PaceLog, find_slow_rank
from ddp_watchdog.diagnosis.stragglers import Stragglers
from ddp_watchdog.peers.exchange import EvidenceExchange
from ddp_watchdog.sources.collector import HostCollector

_RECORDS_PER_S = 4  # on average, however many hosts there are


class SlowRanks:
    """Finds slow ranks. In a job on several hosts, rank 0's host compares the hosts' records."""

    def __init__(self, collector: HostCollector, say: Callable[[str], None]) -> None:
        self._collector = collector
        self._say = say
        self._here = Stragglers()
        self._log: PaceLog | None = None
        self._compare_at_s = 0.0
        self._named: set[int] = set()

    def observe(self, exchange: EvidenceExchange | None) -> None:
        """Record how long this host's ranks have waited. Call it right after each look."""
        collector = self._collector
        job = self._collector.job
        if not job.unseen:
            if sentence := self._here.observe(job, collector.clock_s):
                self._say(f"ddp: warning: {sentence}")
        elif exchange:
            self._log = self._log or PaceLog(exchange.lag_s)
            self._log.observe(job, collector.looked_at)
            exchange.pace = self._log.slowest()

    def compare_hosts(self, exchange: EvidenceExchange) -> None:
        now_s = self._collector.clock_s
        job = self._collector.job
        if 0 not in job.ranks or not exchange.pace or now_s < self._compare_at_s:
            return
        paces = exchange.paces()
        self._compare_at_s = now_s + max(exchange.beat_s, len(paces) / _RECORDS_PER_S)
        if not (found := find_slow_rank(paces, job.size)):
            return
        rank, sentence = found
        if rank not in self._named:
            self._named.add(rank)
            if exchange.claim(("slow", rank)):  # an earlier monitor may have warned already
                self._say(f"ddp: warning: {sentence}")

    def summarise(self) -> None:
        for sentence in self._here.summary():
            self._say(f"ddp: {sentence}")
