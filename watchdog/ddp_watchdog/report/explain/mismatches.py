"""Explains ranks that disagree on a call or on their weights."""

from collections.abc import Mapping

from ddp_watchdog.diagnosis.parting import is_same, trace_of
from ddp_watchdog.diagnosis.unread_messages import find_near_miss
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Call, Kind
from ddp_watchdog.model.frames import is_ours, line_text, place_text
from ddp_watchdog.model.verdict import Cause, Parting
from ddp_watchdog.report.explain import call_advice
from ddp_watchdog.report.explain.common import Explanation, call_views, happened, waiters
from ddp_watchdog.report.explain.messages import near_miss_advice, near_miss_text
from ddp_watchdog.report.explain.sides import Side
from ddp_watchdog.report.phrases import call_text, describe_disagreement, name_ranks
from ddp_watchdog.report.record import CallRecord


def disagreement(conclusion: Conclusion) -> Explanation:
    verdict = conclusion.verdict
    if verdict.parting:
        return _parted(conclusion, verdict.parting)
    if verdict.versions and verdict.call:
        return _mismatch_in_journals(conclusion, verdict.call)
    failures = (rank.failure for rank in conclusion.job.ranks.values())
    if message := next((f.message for f in failures if f and f.kind == verdict.cause), ""):
        return _found_by_the_library(conclusion, message)
    if (
        verdict.call
        and verdict.call.kind is Kind.RECEIVE
        and (miss := find_near_miss(conclusion.job))
    ):
        summary = f"mismatch: {near_miss_text(miss)}."
        return Explanation(summary, waiters(conclusion), [near_miss_advice(miss)])
    return _mismatch_across_communicators(conclusion)


def _sides(conclusion: Conclusion, calls: Mapping[int, Call]) -> tuple[Side, Side] | None:
    """The first culprit's, and the largest of the others."""
    groups: dict[object, list[int]] = {}
    for rank in sorted(calls, key=lambda rank: (rank not in conclusion.verdict.culprits, rank)):
        call = calls[rank]
        place = call.comm, call.op, call.label, call.arguments, call.step, call.site
        groups.setdefault((place, rank in conclusion.verdict.culprits), []).append(rank)
    if len(groups) < 2:
        return None
    odd, *others = groups.values()
    usual = max(others, key=lambda ranks: (not is_same(calls[ranks[0]], calls[odd[0]]), len(ranks)))
    return Side(conclusion, odd, calls[odd[0]]), Side(conclusion, usual, calls[usual[0]])


def _same_calls(odd: Side, usual: Side) -> list[str]:
    """For when nothing shows why they differ."""
    return [
        f"Find why {name_ranks(odd.ranks)} came to {odd.call_text}, "
        f"and {name_ranks(usual.ranks)} to {usual.call_text}."
    ]


def _mismatch_in_journals(conclusion: Conclusion, call: Call) -> Explanation:
    versions = conclusion.verdict.versions
    views = call_views(versions)
    place = f"call #{call.seq} on communicator {call.comm}"
    if len(set(views.values())) == 1 or not (sides := _sides(conclusion, versions)):
        culprits = name_ranks(conclusion.verdict.culprits)
        return Explanation(
            f"mismatch: {culprits} made a call that the other ranks made differently.",
            [f"MPI let it pass, some time before {place}. The call itself is no longer on record."],
            ["Compare the ranks' earlier collectives, with their dtype, count, operator and root."],
        )
    odd, usual = sides
    evidence = f"That was {place}"
    is_there = odd.rank.step is not None and odd.call.seq == odd.rank.counts[call.comm].entered
    step = f" at step {odd.rank.step}," if is_there else ""
    if odd.line:
        evidence += f"; rank {odd.rank.rank} made it{step} at {place_text(odd.line)}"
        if usual.line and usual.line != odd.line:
            evidence += f", and rank {usual.rank.rank} at {place_text(usual.line)}"
    return Explanation(
        f"mismatch: {describe_disagreement(views, 'called')}.",
        [f"{evidence}."],
        call_advice.for_different_calls(odd, usual) or _same_calls(odd, usual),
    )


def _parted(conclusion: Conclusion, parting: Parting) -> Explanation:
    verdict, others = conclusion.verdict, name_ranks(parting.left_out_by)
    side = Side(conclusion, parting.made_by, call := verdict.versions[parting.made_by[0]])
    where = "" if call.step is None else f" at step {call.step},"
    where = f"{where} at {place_text(side.line)}" if side.line else where.rstrip(",")
    summary = f"only {name_ranks(side.ranks)} called {call.op}{where}"
    if side.ranks[0] not in verdict.culprits:
        summary = f"{others} never made the {call.op} that {name_ranks(side.ranks)} made{where}"
    evidence = f"That was call #{call.seq} on communicator {call.comm}."
    if not parting.noticed_at:
        evidence += f" MPI let it through, and {others} finished without it."
        absent = conclusion.rank(parting.left_out_by[0])
        advice = call_advice.for_a_call_never_made(side, absent, others)
    else:
        other = Side(conclusion, parting.left_out_by, verdict.versions[parting.left_out_by[0]])
        evidence += (
            f" It paired with {other.call_text} on {others}, and the ranks were out of step "
            f"from there to call #{parting.noticed_at}."
        )
        advice = call_advice.for_different_calls(side, other)
    advice = advice or [f"Make every rank make {side.call_text}, or none."]
    return Explanation(f"mismatch: {summary}.", [evidence, *waiters(conclusion)], advice)


def _found_by_the_library(conclusion: Conclusion, message: str) -> Explanation:
    """Its last line is advice, from what one call shows. The stacks may show more."""
    verdict, ranks = conclusion.verdict, conclusion.job.ranks
    headline, *evidence = message.splitlines()
    advice = [evidence.pop() if evidence else "Make every rank do the same there."]
    if verdict.culprits[0] in ranks and conclusion.line and not is_ours(conclusion.line):
        evidence.append(f"Rank {verdict.culprits[0]} was at {place_text(conclusion.line)}.")
    if verdict.cause is Cause.MISMATCH and (call := verdict.call):
        traces = {number: trace_of(rank, call.comm) for number, rank in ranks.items()}
        calls = {number: trace[call.seq] for number, trace in traces.items() if call.seq in trace}
        if call.op != "recv" and (sides := _sides(conclusion, calls)):
            odd, usual = sides
            if usual.line and usual.line != odd.line and not is_ours(usual.line):
                evidence.append(f"Rank {usual.rank.rank} was at {line_text(usual.line)}.")
            advice = call_advice.for_different_calls(odd, usual) or advice
    return Explanation(f"{verdict.cause.value}: {headline}", evidence, advice)


def _mismatch_across_communicators(conclusion: Conclusion) -> Explanation:
    waits = {n: [c for c in rank.waits if c.main] for n, rank in conclusion.job.ranks.items()}
    own = CallRecord.of(waits[conclusion.culprit.rank][0])
    summary = f"mismatch: {happened(conclusion, f'alone called {own.op}')}."
    evidence = f"Rank {conclusion.culprit.rank} waited for them in {call_text(own)}."
    advice = ["Make every rank make that call, or none."]
    if sides := _sides(conclusion, {number: calls[0] for number, calls in waits.items() if calls}):
        advice = call_advice.for_different_calls(*sides) or _same_calls(*sides)
    return Explanation(summary, [*waiters(conclusion), evidence], advice)
