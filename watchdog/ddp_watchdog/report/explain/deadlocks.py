"""Explains ranks that wait for each other."""

from ddp_watchdog.diagnosis.unread_messages import find_near_miss
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Call, Kind
from ddp_watchdog.report.explain import call_advice
from ddp_watchdog.report.explain.common import Explanation, waiters
from ddp_watchdog.report.explain.locks import held_lock
from ddp_watchdog.report.explain.messages import (
    compare_with_unread,
    near_miss_advice,
    near_miss_text,
)
from ddp_watchdog.report.explain.sides import Side
from ddp_watchdog.report.phrases import capitalised, name_ranks


def deadlock(conclusion: Conclusion) -> Explanation:
    culprits, evidence = conclusion.verdict.culprits, waiters(conclusion)
    summary = f"deadlock: {name_ranks(culprits)} wait for each other."
    if len(culprits) == 1:
        summary = f"deadlock: rank {conclusion.culprit.rank} waits for itself."
    if lock := held_lock(conclusion):
        return Explanation(f"{summary} {capitalised(lock.summary)}.", evidence, lock.advice)
    if miss := find_near_miss(conclusion.job):
        sentence, advice = f"{capitalised(near_miss_text(miss))}.", near_miss_advice(miss)
        if not miss.has_another_sender:
            return Explanation(f"{summary} {sentence}", evidence, [advice])
        return Explanation(summary, [*evidence, sentence], [_advice(conclusion)[0], advice])
    return Explanation(summary, evidence, _advice(conclusion))


def _advice(conclusion: Conclusion) -> list[str]:
    calls: dict[int, Call] = {
        number: max(waits, key=lambda call: (call.main, call.kind))
        for number in conclusion.verdict.culprits
        if (waits := conclusion.rank(number).waits)
    }
    if all(call.collective for call in calls.values()):
        places: dict[object, list[int]] = {}
        for number, call in calls.items():
            places.setdefault((call.comm, call.seq), []).append(number)
        sides = [Side(conclusion, ranks, calls[ranks[0]]) for ranks in places.values()]
        found = call_advice.for_different_calls(*sides) if len(sides) == 2 else []
        return found or ["Make the calls on these communicators in one order on every rank."]
    kinds = {call.kind for call in calls.values()}
    if kinds == {Kind.SEND}:
        return ["Each sends before it receives. Use Sendrecv, or Isend and Irecv."]
    number, call = next((n, call) for n, call in calls.items() if not call.collective)
    if advice := compare_with_unread(conclusion.job, side := Side(conclusion, [number], call)):
        return advice
    if kinds == {Kind.RECEIVE} and all(call.op == "recv" for call in calls.values()):
        return ["Each receives before it sends. Use Sendrecv, or Isend and Irecv."]
    other_half = "receives" if call.kind is Kind.SEND else "sends"
    return [f"Find why no rank {other_half} the message for {side.call_text} on rank {number}."]
