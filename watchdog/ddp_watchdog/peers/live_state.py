"""The state of a running job, gathered from this host's journals and from the run folder."""

import time
from dataclasses import dataclass
from pathlib import Path

from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.peers.status import Row, published, status_rows
from ddp_watchdog.sources.journal_source import JournalSource, jobs_on_this_host

STALE_S = 90.0  # a network file system may hide a new file for a minute


@dataclass(frozen=True)
class LiveState:
    """It has no rows if no job is running."""

    rows: list[Row]  # in the order of the ranks
    ages_s: dict[str, float]  # for each other host, the time since it wrote its rows
    here: list[tuple[JournalSource, JobSnapshot]]

    @property
    def is_running(self) -> bool:
        """A job that was killed leaves its last rows behind."""
        return bool(self.here) or any(age_s <= STALE_S for age_s in self.ages_s.values())


def live_state(run_dir: Path) -> LiveState:
    here = [(source, job) for source, job in jobs_on_this_host(run_dir) if source.living()]
    rows = [row for _, job in here for row in status_rows(job)]
    ages_s = {}
    hosts = {row["host"] for row in rows}
    records = sorted(published(run_dir), key=lambda host: host.written)
    # Show only the current attempt, since one that was killed leaves its records behind.
    attempts = [source.settings.attempt for source, _ in here]
    attempts += [host.outline.attempt for host in reversed(records)]
    attempt = next(iter(attempts), None)
    for host in (record for record in records if record.outline.attempt == attempt):
        if elsewhere := [row for row in host.rows if row["host"] not in hosts]:
            rows += elsewhere
            ages_s[elsewhere[0]["host"]] = max(time.time() - host.written, 0)
    return LiveState(sorted(rows, key=lambda row: row["rank"]), ages_s, here)
