"""Explains a rank that left while others still needed it."""

from ddp_watchdog.diagnosis.unread_messages import find_near_miss
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Call, Counts, Kind
from ddp_watchdog.report.explain import call_advice
from ddp_watchdog.report.explain.common import Explanation, happened, line_or, noted, waiters
from ddp_watchdog.report.explain.locks import held_lock
from ddp_watchdog.report.explain.messages import (
    compare_with_unread,
    near_miss_advice,
    near_miss_text,
)
from ddp_watchdog.report.explain.sides import Side
from ddp_watchdog.report.phrases import capitalised, name_hosts, name_ranks


def exited(conclusion: Conclusion) -> Explanation:
    verdict, culprit, evidence = conclusion.verdict, conclusion.culprit, waiters(conclusion)
    if culprit.noted and culprit.noted.is_exit:
        summary = f"{happened(conclusion, 'exited')}, with {culprit.noted.message}."
        advice = [f"Find what led to the exit at {line_or(conclusion, 'its end')}."]
        return Explanation(summary, evidence or ["The other ranks had not finished."], advice)
    hosts = name_hosts(conclusion.rank(rank).host for rank in verdict.culprits)
    where = f", on {hosts}" if conclusion.evidence.route.hosts != 1 else ""
    who, call = name_ranks(verdict.culprits), verdict.call
    summary = f"{who} exited while other ranks still had calls{where}{noted(culprit)}."
    if lock := held_lock(conclusion):
        return Explanation(f"{summary} {capitalised(lock.summary)}.", evidence, lock.advice)
    advice = []
    if call and (side := _side_in(conclusion, call)):
        if call.collective:
            made = culprit.counts.get(call.comm, Counts()).entered
            evidence.append(
                f"Rank {culprit.rank} made {made} collectives there; this is #{call.seq}."
            )
            advice = call_advice.for_a_call_never_made(side, culprit, who)
        elif call.kind in (Kind.SEND, Kind.RECEIVE):
            advice = _about_a_message(conclusion, side, evidence)
        advice = advice or [f"Find why {who} finished without {side.call_text}."]
    return Explanation(summary, evidence, advice or [f"Find why {who} finished first."])


def _side_in(conclusion: Conclusion, call: Call) -> Side | None:
    """The ranks that wait in that call."""
    place = call.op, call.comm, call.seq, call.peer
    found = {
        number: own
        for number, rank in conclusion.job.ranks.items()
        for own in rank.waits
        if (own.op, own.comm, own.seq, own.peer) == place
    }
    return Side(conclusion, list(found), found[min(found)]) if found else None


def _about_a_message(conclusion: Conclusion, side: Side, evidence: list[str]) -> list[str]:
    """It adds to the `evidence`."""
    job, culprit = conclusion.job, conclusion.culprit
    half = "receive" if side.call.kind is Kind.SEND else "send"
    advice = f"Give {side.call_text} a {half} on rank {culprit.rank}, before that finishes."
    if miss := find_near_miss(job):
        evidence.append(f"{capitalised(near_miss_text(miss))}.")
        return [advice, near_miss_advice(miss)]
    return compare_with_unread(job, side) or [advice]
