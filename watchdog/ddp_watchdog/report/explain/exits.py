"""Explains a rank that left while others still needed it."""

from ddp_watchdog.model.evidence import (
    Call,
    Counts,
    Kind,
)
from ddp_watchdog.model.findings import Findings
from ddp_watchdog.model.frames import place_text
from ddp_watchdog.report.explain.common import (
    Explanation,
    happened,
    line_or,
    noted,
    waiters,
    waiting_line,
)
from ddp_watchdog.report.phrases import (
    name_hosts,
    name_ranks,
)


def exited(findings: Findings) -> Explanation:
    verdict, culprit, evidence = findings.verdict, findings.culprit, waiters(findings)
    if culprit.noted and culprit.noted.is_exit:
        summary = f"{happened(findings, 'exited')}, with {culprit.noted.message}."
        advice = [f"Find what led to the exit at {line_or(findings, 'its end')}."]
        return Explanation(summary, evidence or ["The other ranks had not finished."], advice)
    hosts = name_hosts(findings.rank(rank).host for rank in verdict.culprits)
    where = f", on {hosts}" if findings.evidence.route.hosts != 1 else ""
    summary = f"{name_ranks(verdict.culprits)} exited while other ranks still had calls{where}"
    advice = [
        "A rank with one batch fewer does this. Give all the same number, as ddp.DataLoader does.",
        "Decide an early stop together: reduce the flag before any rank leaves the loop.",
    ]
    if findings.evidence.route.library:
        advice[0] = "A rank with one batch fewer does this. Even them out, or use DDP's join()."
    if (call := verdict.call) and call.collective:
        made = culprit.counts.get(call.comm, Counts()).entered
        evidence.append(f"Rank {culprit.rank} made {made} collectives there; this is #{call.seq}.")
        # A call that is no part of the loop was never meant for the ranks that have left.
        repeats = any(_kind_of(c) == _kind_of(call) for c in culprit.recent)
        few = len(verdict.waiting) <= len(verdict.culprits)
        if few and not repeats and (line := waiting_line(findings, verdict.waiting[0])):
            advice[0] = (
                f"Only {name_ranks(verdict.waiting)} made the call at {place_text(line)}. Every "
                "rank must make it: look for `if rank == 0` around it."
            )
    elif call and call.kind in (Kind.SEND, Kind.RECEIVE):
        advice = ["Give every send a receive with the same tag, before either rank finishes."]
    return Explanation(f"{summary}{noted(culprit)}.", evidence, advice)


def _kind_of(call: Call) -> object:
    return call.op, call.comm, call.label, call.site
