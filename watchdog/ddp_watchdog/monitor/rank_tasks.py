"""The work that a rank asks of the watchdog's own Python: rank_tasks TASK [ARGUMENTS]

Each task takes strings, and its answer is printed. `rank/delegating.py` is the rank's side.
"""

import sys
from collections.abc import Callable
from pathlib import Path

from ddp_watchdog.diagnosis.proofs import find_mismatch
from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.journal.records import read_identities
from ddp_watchdog.model.evidence import RankSnapshot, Teardown
from ddp_watchdog.model.host_evidence import JobEvidence
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.peers.exchange import final_evidence, leave_mailbox, post_final_evidence
from ddp_watchdog.peers.relay import open_mailbox
from ddp_watchdog.peers.status import FINAL, HOSTS
from ddp_watchdog.sources.collector import HostCollector
from ddp_watchdog.sources.journal_source import JournalSource


def _shelve_earlier_attempt(run_dir: str) -> None:
    from ddp_watchdog.monitor.post_mortem import close_earlier_attempt  # it is slow to load

    close_earlier_attempt(Path(run_dir))


def _close(folder: str, started: str) -> str | None:
    """Check a job whose ranks on this host have all finished, and remove its folders.

    `started` is empty if the ranks never met. Answers "failed" if the job has a fault after all.
    """
    journals = JournalFolder(Path(folder))
    source = JournalSource(journals)
    collector = HostCollector(source)

    def is_done(rank: RankSnapshot) -> bool:
        closes_later = source.identities[rank.rank].closes_at_exit and rank.alive
        closed = rank.teardown is Teardown.CLOSED or not closes_later
        return rank.finalising and closed and not rank.failure

    if not (collector.look() and all(map(is_done, collector.job.ranks.values()))):
        return None
    complete = started or not collector.job.unseen
    mailbox = open_mailbox(Path(source.settings.job_folder))
    hosts = source.settings.route.hosts
    evidence = [collector.evidence()]
    if hosts != 1 and complete:
        post_final_evidence(mailbox, journals.path.name, evidence[0])
        # Where the ranks did not count their hosts, the monitors that have shown themselves do.
        hosts = hosts or max(len(mailbox.names(HOSTS)), len(mailbox.names(FINAL)))
        evidence = final_evidence(mailbox, hosts) or evidence
    # MPI lets some mismatches pass, but the job must not.
    if find_mismatch(JobEvidence(evidence).job):
        return "failed"
    if complete:
        journals.remove()
        leave_mailbox(mailbox, journals.path.name, hosts)
    return None


def _say_only_warnings(folder: str, reason: str) -> None:
    """Tell the user that a hang will not end the job. Of all its ranks, only one prints that."""
    journals = JournalFolder(Path(folder))
    (journals.path / "only-warnings").touch(0o600, exist_ok=False)
    for identity in read_identities(journals)[:1]:
        mailbox = open_mailbox(Path(identity.job_folder), identity.share_evidence)
        if identity.route.hosts == 1 or mailbox.claim("claims", "only-warnings") is not False:
            text = f"ddp: warning: a hang of this job gets only a warning, because {reason}.\n"
            print(text, end="", file=sys.stderr, flush=True)


_TASKS: dict[str, Callable[..., str | None]] = {
    "shelve": _shelve_earlier_attempt,
    "close": _close,
    "only-warnings": _say_only_warnings,
}


def run_task(name: str, *arguments: str) -> str:
    with ignoring(OSError):  # the journals' folder goes when the job has ended
        return _TASKS[name](*arguments) or ""
    return ""


if __name__ == "__main__":
    print(run_task(*sys.argv[1:]))
