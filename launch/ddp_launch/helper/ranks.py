"""What a helper does about its host's ranks while `ddp run` suspects that another host is lost.

The modules that this needs are slow to load, and most jobs never get here.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any


def ping() -> None:
    """Do nothing, since the answer alone shows that this host is there."""


def evidence(run_dir: str) -> list[str]:
    """Return the evidence of each job in that folder. Its silence is the longest wait of a rank."""
    from ddp_watchdog.model.host_evidence import EvidenceRequest
    from ddp_watchdog.peers.status import status_rows
    from ddp_watchdog.sources.collector import HostCollector
    from ddp_watchdog.sources.journal_source import jobs_on_this_host
    from ddp_watchdog.system.records import encode

    found = []
    for source, job in jobs_on_this_host(Path(run_dir)):
        if (collector := HostCollector(source)).look():
            waits_s = [row["seconds"] or 0 for row in status_rows(job) if row["state"] != "running"]
            seen = collector.evidence(EvidenceRequest())
            found.append(encode(replace(seen, silent_s=max(waits_s, default=0.0))))
    return found


def end_ranks(run_dir: str, attempt_prefix: str) -> None:
    """End that attempt's ranks. Their sentinel then leaves without a report."""
    from ddp_watchdog.monitor.ending import end_job
    from ddp_watchdog.sources.journal_source import jobs_on_this_host

    for source, _ in jobs_on_this_host(Path(run_dir)):
        if source.settings.attempt.startswith(attempt_prefix):
            end_job(source, ())


HANDLERS: dict[str, Any] = {handler.__name__: handler for handler in (ping, evidence, end_ranks)}
