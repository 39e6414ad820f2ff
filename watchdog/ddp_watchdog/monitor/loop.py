"""The loop that watches one job's ranks on one host."""

from collections.abc import Callable
from pathlib import Path

from ddp_watchdog.diagnosis.deaths import SAME_MOMENT_S
from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.monitor.after_finish import watch_until_exit
from ddp_watchdog.monitor.announcing import announce, say
from ddp_watchdog.monitor.end_policy import EndPolicy
from ddp_watchdog.monitor.ending import end_job, end_launcher
from ddp_watchdog.monitor.finding_peers import finding_peers
from ddp_watchdog.monitor.running import RunningChecks
from ddp_watchdog.peers.exchange import EvidenceExchange
from ddp_watchdog.peers.mailbox import Mailbox
from ddp_watchdog.peers.relay import open_mailbox
from ddp_watchdog.peers.status import HOSTS, PUBLISH_EVERY_S, HostStatus
from ddp_watchdog.sources.collector import HostCollector
from ddp_watchdog.sources.journal_source import JournalSource
from ddp_watchdog.sources.running import JournalReadings
from ddp_watchdog.sources.source import RunningSource
from ddp_watchdog.system.files import GuardedIO
from ddp_watchdog.system.launcher_output import LauncherOutput

_TICK_S, _ALERT_TICK_S = 0.5, SAME_MOMENT_S / 3
_ALERT_FOR_S = 2.0  # after an answer, another question often follows

OpenMailbox = Callable[[Path, bool], Mailbox]


def run_monitor(folder: JournalFolder) -> None:
    """Return once the job has ended, by itself or by our hand."""
    source = JournalSource(folder, monitors=True)
    monitor = Monitor(
        collector := HostCollector(source), JournalReadings(source), open_mailbox, say
    )
    mpirun = None
    if source.look() and source.settings.launcher and source.settings.launcher_is_mpirun:
        mpirun = LauncherOutput(source.settings.launcher)
    # This finds the versions now, since after a death the launcher leaves us no time.
    probe(collector.host_facts, None)
    with finding_peers(folder):
        conclusion, exchange = monitor.watch(), monitor.policy.exchange
    if not (conclusion or (exchange and exchange.ended)):
        _leave(monitor, collector, folder)
        folder.remove()
        source.outlive_folder()
        if not (conclusion := watch_until_exit(collector, monitor.mailbox)):
            return
    try:
        announce(conclusion, source.settings, exchange, mpirun)
        _leave(monitor, collector, folder)
    finally:  # a fault in the report must not leave the job hanging
        end_job(source, conclusion.verdict.culprits if conclusion else ())
    end_launcher(source, spans_hosts=bool(exchange))


def _leave(monitor: "Monitor", collector: HostCollector, folder: JournalFolder) -> None:
    if exchange := monitor.policy.exchange:
        exchange.leave(collector.evidence() if folder.path.exists() else None)
    elif monitor.mailbox:
        monitor.mailbox.remove()


class Monitor:
    """Looks at the ranks twice a second, until the job is over or its `EndPolicy` ends it."""

    def __init__(
        self,
        collector: HostCollector,
        running: RunningSource,
        open_mailbox: OpenMailbox,
        say: Callable[[str], None],
    ) -> None:
        self._collector, self._open_mailbox, self._say = collector, open_mailbox, say
        self.policy = EndPolicy(collector, say)
        self._running = RunningChecks(collector, running, say)
        self.mailbox: Mailbox | None = None
        self._job_folder, self._files, self._publish_at_s = "", GuardedIO(), PUBLISH_EVERY_S

    def watch(self) -> Conclusion | None:
        collector, policy, conclusion = self._collector, self.policy, None
        while collector.look():
            self._use_mailbox()
            with ignoring(Exception):
                collector.source.note_silence(collector.silence.seconds)
            alive = any(rank.alive for rank in collector.job.ranks.values())
            conclusion, exchange = policy.decide(), policy.exchange
            if conclusion or (exchange and exchange.ended) or not (policy.proved or alive):
                break
            if not policy.proved:
                with ignoring(Exception):
                    self._running.observe(exchange)
            asked = exchange and collector.clock_s - exchange.answered_at_s < _ALERT_FOR_S
            collector.source.wait_for_a_death(_ALERT_TICK_S if policy.proved or asked else _TICK_S)
        with ignoring(Exception):
            has_failed = conclusion or (policy.exchange and policy.exchange.ended)
            self._running.finish(bool(has_failed))
        return conclusion

    def _use_mailbox(self) -> None:
        collector, policy, settings = self._collector, self.policy, self._collector.source.settings
        alone_after_all = policy.exchange and settings.route.hosts == 1
        if not self.mailbox or self._job_folder != settings.job_folder or alone_after_all:
            if self.mailbox:  # the ranks have met, and know better now
                self.mailbox.remove()
            self.mailbox = self._open_mailbox(Path(settings.job_folder), settings.share_evidence)
            self._job_folder, policy.exchange = settings.job_folder, None
        if settings.route.hosts != 1:
            policy.exchange = policy.exchange or EvidenceExchange(self.mailbox, collector)
        elif collector.clock_s >= self._publish_at_s:
            self._publish_at_s = collector.clock_s + PUBLISH_EVERY_S
            if self._files.attempt(Path(settings.run_dir).is_dir):  # or nobody wants one
                with ignoring(Exception):
                    self.mailbox.write(HOSTS, collector.source.name, HostStatus.of(collector))
