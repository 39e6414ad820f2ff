"""What each host publishes about its ranks while a job runs."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ddp_watchdog.model.evidence import JobSnapshot, RankSnapshot
from ddp_watchdog.model.host_evidence import HostEvidence
from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.model.run_folder import job_folder_for
from ddp_watchdog.report.phrases import call_text
from ddp_watchdog.report.record import CallRecord
from ddp_watchdog.sources.collector import HostCollector
from ddp_watchdog.system.records import decode

HOSTS, FINAL = "hosts", "final"
PUBLISH_EVERY_S = 5.0

Row = dict[str, Any]


@dataclass(frozen=True)
class HostStatus:
    """The record that a host keeps in the mailbox, with its latest answer."""

    run_dir: str
    written: float  # by that host's clock
    rows: list[Row]  # for `ddp status`
    outline: HostEvidence  # who its ranks are, should the host fall silent
    answer: HostEvidence | None = None
    answers: tuple[str, ...] = ()  # the questions that `answer` is newer than

    @classmethod
    def of(cls, collector: HostCollector) -> "HostStatus":
        job, settings = collector.job, collector.source.settings
        ranks = {number: replace(rank, recent=(), traffic={}) for number, rank in job.ranks.items()}
        outline = replace(collector.evidence(), job=JobSnapshot(job.size, ranks))
        return cls(
            settings.run_dir, time.time(), probe(lambda: status_rows(job), list[Row]()), outline
        )


def status_rows(job: JobSnapshot) -> list[Row]:
    now = time.monotonic()
    return [_row(job.ranks[rank], now) for rank in sorted(job.ranks)]


def _row(rank: RankSnapshot, now: float) -> Row:
    call = next(iter(sorted(rank.waits, key=lambda call: not call.main)), None)
    since = call.started if call else max((c.ended for c in rank.recent), default=0.0)
    states = {
        "failed": rank.failure,
        "finished": rank.finalising,
        "dead": not rank.alive,
        "stopped": rank.stopped,
        "waiting": call,
        "polling": rank.polled,
        "running": True,
    }
    call = call or next(iter(rank.polled), None)
    return {
        "rank": rank.rank,
        "host": rank.host,
        "pid": rank.pid,
        "state": next(state for state, holds in states.items() if holds),
        "step": rank.step,
        "phase": rank.phase,
        "seconds": round(max(now - since, 0), 1) if since else None,
        "call": call_text(CallRecord.of(call)) if call else "",
    }


def published(run_dir: Path) -> Iterator[HostStatus]:
    """The status records of hosts that have not left. Damaged files are passed over."""
    blank = _row(RankSnapshot(0), 0.0)
    for named in (True, False):
        for path in sorted(job_folder_for(run_dir.resolve(), "", named).glob(f"*/{HOSTS}/[!.]*")):
            with ignoring(OSError, ValueError):
                status = decode(path.read_text(), HostStatus)
                ours = named or Path(status.run_dir).name == run_dir.resolve().name
                if ours and not (path.parent.parent / FINAL / path.name).exists():
                    yield replace(status, rows=[blank | row for row in status.rows])
