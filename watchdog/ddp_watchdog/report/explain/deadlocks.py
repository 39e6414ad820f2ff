"""Explains ranks that wait for each other."""

from ddp_watchdog.model.evidence import (
    Kind,
)
from ddp_watchdog.model.findings import Findings
from ddp_watchdog.report.explain.common import (
    Explanation,
    waiters,
)
from ddp_watchdog.report.phrases import (
    name_ranks,
)


def deadlock(findings: Findings) -> Explanation:
    summary = f"deadlock: {name_ranks(findings.verdict.culprits)} wait for each other."
    advice = (
        "Make every rank call the same collectives and backward passes in the same order. "
        "Look for one under `if rank == 0`."
    )
    call = findings.verdict.call
    if call and call.kind in (Kind.SEND, Kind.RECEIVE):
        advice = "Use Sendrecv, or Isend and Irecv. Check that each message's tags and peers match."
    if len(findings.verdict.culprits) == 1:
        summary = f"deadlock: rank {findings.culprit.rank} waits for itself."
    return Explanation(summary, waiters(findings), [advice])
