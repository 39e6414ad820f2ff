"""Looks for the troubles of a job that runs on. It prints and saves them, and never ends the job.

Every host keeps a record of its ranks' trends. Rank 0's host reads them all, and judges.
"""

import math
import random
from collections.abc import Callable
from pathlib import Path

from ddp_watchdog.model.finding import Finding, Trouble
from ddp_watchdog.model.trends import HostTrends, SampleRequest
from ddp_watchdog.monitor.silent_error_policy import SilentErrorPolicy
from ddp_watchdog.monitor.slow_policy import SlowPolicy
from ddp_watchdog.peers import trends as post
from ddp_watchdog.peers.exchange import EvidenceExchange
from ddp_watchdog.peers.relay import call_launching_host
from ddp_watchdog.report.findings import finding_text, load_findings, save_finding, save_times
from ddp_watchdog.sources.collector import HostCollector
from ddp_watchdog.sources.source import RunningSource
from ddp_watchdog.sources.trends import TrendCollector
from ddp_watchdog.system.files import GuardedIO
from ddp_watchdog.system.records import encode

_SAVE_TIMES_EVERY_S = 5.0


class RunningChecks:
    """Call `observe` after each look at the job, and `finish` after the last."""

    def __init__(
        self, collector: HostCollector, source: RunningSource, say: Callable[[str], None]
    ) -> None:
        self._collector = collector
        self._say = say
        self._own = TrendCollector(source)
        # A monitor that is started again must not take its forerunner's samples for its own.
        self._slow = SlowPolicy(self._ask, first_id=random.SystemRandom().getrandbits(48))
        self._silent = SilentErrorPolicy()
        self._files = GuardedIO()
        self._exchange: EvidenceExchange | None = None  # if the job has other hosts
        self._others: dict[str, tuple[HostTrends, float]] = {}  # with when each was first read
        self._exchanged_at_s = -math.inf
        self._saved_at_s = 0.0

    @property
    def _period_s(self) -> float:
        job = self._collector.job
        return post.period_s(math.ceil(job.size / max(len(job.ranks), 1)))

    def observe(self, exchange: EvidenceExchange | None) -> None:
        job, now_s = self._collector.job, self._collector.clock_s
        self._own.look(job, self._collector.looked_at)
        self._exchange = exchange if job.unseen else None
        if now_s - self._saved_at_s >= _SAVE_TIMES_EVERY_S * self._period_s:
            self._save_times()
        # While samples are being taken, a small job's hosts exchange records at every look.
        is_sampling = self._slow.awaits_samples if 0 in job.ranks else self._own.is_sampling
        period_s = self._period_s / 2 if is_sampling else self._period_s
        if now_s - self._exchanged_at_s < period_s:
            return
        self._exchanged_at_s = now_s
        if self._exchange:
            (self._read_others if 0 in job.ranks else self._publish)(self._exchange)
        if 0 in job.ranks:
            self._judge()

    def _publish(self, exchange: EvidenceExchange) -> None:
        if all(rank.finalising for rank in self._collector.job.ranks.values()):
            return  # the last rank may be removing the mailbox
        if request := post.read_request(exchange.mailbox):
            self._own.sample(request)
        trends = self._own.trends(keep_s=4 * self._period_s + exchange.lag_s)
        post.publish(exchange.mailbox, self._collector.source.name, trends)

    def finish(self, has_failed: bool) -> None:
        """Judge the notes of the job's last moments."""
        job = self._collector.job
        self._own.look(job, self._collector.looked_at)
        if 0 in job.ranks:
            self._judge(ended="badly" if has_failed else "well")
        if not has_failed:  # or the report must not be kept waiting
            self._save_times()

    def _read_others(self, exchange: EvidenceExchange) -> None:
        for name, record in post.read_others(exchange.mailbox).items():
            if name not in self._others or self._others[name][0].written != record.written:
                self._others[name] = record, self._collector.looked_at

    def _ask(self, request: SampleRequest) -> None:
        self._own.sample(request)
        if self._exchange:
            post.post_request(self._exchange.mailbox, request)

    def _judge(self, ended: str = "") -> None:
        now_s = self._collector.looked_at
        hosts = [self._own.trends(keep_s=0.0), *(record for record, _ in self._others.values())]
        age_s = 0.0
        if self._exchange:
            read_at_s = min((at for _, at in self._others.values()), default=now_s)
            age_s = now_s - read_at_s + self._period_s + self._exchange.lag_s
        for finding in self._silent.decide(hosts, age_s, now_s, ended=ended):
            self._tell(finding)
        size = self._collector.job.size
        if not ended and (slow := self._slow.decide(hosts, size, age_s, now_s)):
            self._tell(slow)

    def _note(self, finding: Finding) -> None:
        if finding.kind is Trouble.SLOW:
            self._slow.note(finding, self._collector.job.size)
        else:
            self._silent.note(finding)

    def _tell(self, finding: Finding) -> None:
        settings = self._collector.source.settings
        run_dir, shared = Path(settings.run_dir), settings.share_evidence
        self._note(finding)
        # A monitor that was started again finds the same troubles as its forerunner.
        earlier = self._files.attempt(lambda: load_findings(run_dir)) or []
        if any(_subject(other) == _subject(finding) for other in earlier):
            return

        def save() -> None:
            if not call_launching_host("finding", encode(finding), str(run_dir), shared):
                save_finding(finding, run_dir, shared)

        self._files.attempt(save)
        self._say(finding_text(finding))

    def _save_times(self) -> None:
        self._saved_at_s = self._collector.clock_s
        settings = self._collector.source.settings
        if (times := self._own.times(settings.host)).ranks:
            run_dir = Path(settings.run_dir)
            self._files.attempt(lambda: save_times(times, run_dir, settings.share_evidence))


def _subject(finding: Finding) -> object:
    return finding.kind, finding.ranks, finding.why
