"""The loop that watches one job's ranks on one host."""

from pathlib import Path

from ddp_watchdog.collect.collector import HostCollector
from ddp_watchdog.collect.journal_source import JournalSource
from ddp_watchdog.diagnosis.causes import SAME_MOMENT_S
from ddp_watchdog.diagnosis.stragglers import Stragglers
from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.model.findings import Findings
from ddp_watchdog.monitor.announcing import announce, say
from ddp_watchdog.monitor.end_policy import EndPolicy
from ddp_watchdog.monitor.ending import end_job, end_launcher
from ddp_watchdog.peers.exchange import EvidenceExchange
from ddp_watchdog.peers.job_folder import JobFolder
from ddp_watchdog.peers.status import HOSTS, PUBLISH_EVERY_S, HostStatus

_TICK_S, _ALERT_TICK_S = 0.5, SAME_MOMENT_S / 3
_ALERT_FOR_S = 2.0  # after an answer, another question often follows


class Monitor:
    """Looks at the ranks twice a second, and carries out what the `EndPolicy` decides."""

    def __init__(self, folder: JournalFolder) -> None:
        self._source = JournalSource(folder, monitors=True)
        self._collector = HostCollector(self._source)
        self._policy = EndPolicy(self._collector, say)
        self._stragglers = Stragglers()
        self._mailbox: JobFolder | None = None
        self._publish_at_s = PUBLISH_EVERY_S

    def run(self) -> None:
        """Return once the job has ended, by itself or by our hand."""
        findings = self._watch()
        source, exchange = self._source, self._policy.exchange
        for sentence in self._stragglers.summary():
            say(f"ddp: {sentence}")
        failed = findings or (exchange and exchange.ended)
        try:
            if findings:
                announce(findings, source.settings, exchange)
            if exchange:
                exchange.leave(self._collector.evidence() if source.folder.path.exists() else None)
            elif self._mailbox:
                self._mailbox.remove()
        finally:  # a fault in the report must not leave the job hanging
            if failed:
                end_job(source, findings.verdict.culprits if findings else ())
        source.folder.remove()
        if failed and exchange:
            end_launcher(source)

    def _watch(self) -> Findings | None:
        collector, policy = self._collector, self._policy
        while collector.look():
            self._source.note_silence(collector.silence.seconds)
            self._use_mailbox()
            if sentence := self._stragglers.observe(collector.job, collector.clock_s):
                say(f"ddp: warning: {sentence}")
            alive = any(rank.alive for rank in collector.job.ranks.values())
            findings, exchange = policy.decide(), policy.exchange
            if findings or (exchange and exchange.ended) or not (policy.proved or alive):
                return findings
            asked = exchange and collector.clock_s - exchange.answered_at_s < _ALERT_FOR_S
            self._source.wait_for_a_death(_ALERT_TICK_S if policy.proved or asked else _TICK_S)
        return None

    def _use_mailbox(self) -> None:
        settings, collector, policy = self._source.settings, self._collector, self._policy
        name = self._source.folder.path.name
        if not self._mailbox or self._mailbox.path != Path(settings.job_folder):
            if self._mailbox:  # MPI has started, and rank 0 had another run folder
                self._mailbox.remove()
            self._mailbox = JobFolder(Path(settings.job_folder), settings.share_evidence)
            policy.exchange = None
        if settings.route.hosts != 1:
            policy.exchange = policy.exchange or EvidenceExchange(self._mailbox, collector, name)
        elif collector.clock_s >= self._publish_at_s:
            self._publish_at_s = collector.clock_s + PUBLISH_EVERY_S
            if self._mailbox.attempt(Path(settings.run_dir).is_dir):  # or nobody wants one
                self._mailbox.write(HOSTS, name, HostStatus.of(collector))
