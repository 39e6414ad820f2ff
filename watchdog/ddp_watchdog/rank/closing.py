"""What a rank does for its host when it leaves."""

import contextlib
import time
from pathlib import Path

from ddp_watchdog.diagnosis.proofs import find_mismatch
from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.model.evidence import RankSnapshot, Teardown
from ddp_watchdog.model.host_evidence import JobEvidence
from ddp_watchdog.peers.exchange import final_evidence, leave_mailbox, post_final_evidence
from ddp_watchdog.peers.relay import open_mailbox
from ddp_watchdog.peers.status import FINAL, HOSTS
from ddp_watchdog.sources.collector import HostCollector
from ddp_watchdog.sources.journal_source import JournalSource

_REPORT_DEADLINE_S = 15.0


def close_if_last(journals: JournalFolder, started: bool) -> bool:
    """A scheduler may kill the sentinel with the host's last rank, so that rank tidies up.

    Returns False if the job has failed after all, and the rank must wait for the report.
    """
    collector = HostCollector(source := JournalSource(journals))

    def is_done(rank: RankSnapshot) -> bool:
        closes_later = source.identities[rank.rank].closes_at_exit and rank.alive
        closed = rank.teardown is Teardown.CLOSED or not closes_later
        return rank.finalising and closed and not rank.failure

    if not (collector.look() and all(map(is_done, collector.job.ranks.values()))):
        return True
    complete = not collector.job.unseen or started
    settings = collector.source.settings
    folder, hosts = open_mailbox(Path(settings.job_folder)), settings.route.hosts
    evidence = [collector.evidence()]
    if hosts != 1 and complete:
        post_final_evidence(folder, journals.path.name, evidence[0])
        # Where the ranks did not count their hosts, the monitors that have shown themselves do.
        hosts = hosts or max(len(folder.names(HOSTS)), len(folder.names(FINAL)))
        evidence = final_evidence(folder, hosts) or evidence
    # MPI lets some mismatches pass, but the job must not.
    if find_mismatch(JobEvidence(evidence).job):
        return False
    if complete:
        journals.remove()
        leave_mailbox(folder, journals.path.name, hosts)
    return True


def wait_for_report(journals: JournalFolder) -> None:
    """The monitor removes the folder once the report is out."""
    deadline = time.monotonic() + _REPORT_DEADLINE_S
    with contextlib.suppress(KeyboardInterrupt):
        while journals.path.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
