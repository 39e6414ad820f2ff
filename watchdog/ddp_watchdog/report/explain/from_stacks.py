"""Explains a verdict on ranks that keep no journal, and says what their stacks cannot prove."""

from collections import defaultdict
from collections.abc import Callable

from ddp_watchdog.diagnosis.from_stacks import find_blockages
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.frames import place_text, telling_frame
from ddp_watchdog.model.host_view import StacksOnly
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.report.explain.common import Explanation, waiters
from ddp_watchdog.report.explain.network import blockage_lines, network_checks
from ddp_watchdog.report.explain.waits import chain_text
from ddp_watchdog.report.phrases import capitalised, describe_disagreement, name_hosts, name_ranks

_MOST_LINES = 6
_FIND_THE_UNSEEN = "Look in the job's output for a rank that has ended."
_UNDER_ATTACH = {
    "unseen": f"{_FIND_THE_UNSEEN} For other hosts, attach there, or under SLURM use --job JOB_ID.",
    "longer": "If so long a wait is expected, attach again with a longer --wait.",
}
_UNDER_WATCH = {
    "unseen": _FIND_THE_UNSEEN,
    "longer": "If the wait is expected, raise --hang-timeout or DDP_HANG_TIMEOUT.",
}
_USE_WATCH = "Run the job under `ddp watch`, which records each call's group, size and peer."
_CANNOT_PROVE = {
    Cause.STALLED: "that the wait will never end, nor which communicator each call is on",
    Cause.EXITED: "which communicator each call is on",
    Cause.MISMATCH: "that the calls are on the same communicator",
    Cause.DEADLOCK: "which peer each rank waits for",
    Cause.TRANSPORT: "that the calls have the same communicator and size",
}


def explain_from_stacks(
    conclusion: Conclusion, seen: StacksOnly, usual: Callable[[Conclusion], Explanation]
) -> Explanation:
    """Take from the `usual` explanation what stacks support, and add what they leave open."""
    cause = conclusion.verdict.cause
    texts = _UNDER_WATCH if seen.why_no_journal else _UNDER_ATTACH
    words = _transport(conclusion) if cause is Cause.TRANSPORT else usual(conclusion)
    summary, evidence, advice = words.summary, words.evidence, words.advice
    if cause is Cause.STALLED:
        advice = [advice[0], texts["longer"]]
    elif cause is Cause.EXITED:
        evidence = whereabouts(conclusion)
    elif cause is Cause.MISMATCH:
        ops = {number: rank.waits[0].op for number, rank in sorted(conclusion.job.ranks.items())}
        summary = f"mismatch: {describe_disagreement(ops, 'called')}."
        evidence = whereabouts(conclusion)
    elif cause is Cause.DEADLOCK:
        advice = ["Use Sendrecv, or Isend and Irecv, so that some rank can answer."]
    elif cause is Cause.UNDECIDED:
        evidence = [seen.doubt, *whereabouts(conclusion)]
        advice = [texts["unseen"]] if conclusion.job.unseen else []
        if not seen.why_no_journal:
            advice.append(_USE_WATCH)
    watched = (
        f"The job was watched from outside, and nothing moved for {conclusion.waited_s:.0f} s."
    )
    if cause in _CANNOT_PROVE:
        watched += f" Stacks cannot prove {_CANNOT_PROVE[cause]}."
    if seen.why_no_journal:
        advice.append(f"A journal of the calls would tell more. {seen.why_no_journal}")
    else:
        advice += [view.cure for view in seen.views if view.cure][:1]
    return Explanation(summary, [*filter(None, evidence), watched, *gaps(conclusion)], advice)


def _transport(conclusion: Conclusion) -> Explanation:
    call = conclusion.verdict.call
    ops = {rank.waits[0].op if rank.waits else "" for rank in conclusion.job.ranks.values()}
    summary = "transport: data that ranks have sent does not arrive."
    if call and ops == {call.op}:
        who = "every rank that was seen" if conclusion.job.unseen else "every rank"
        summary = f"transport: {who} has entered the {call.op}, and no data moves."
    blockages = find_blockages(conclusion.evidence)
    evidence = [*waiters(conclusion), *blockage_lines(blockages)]
    return Explanation(summary, evidence, [network_checks(conclusion, blockages)])


def whereabouts(conclusion: Conclusion) -> list[str]:
    """Write a line for each group of ranks that do the same thing. The smallest comes first."""
    groups: dict[str, list[int]] = defaultdict(list)
    for number, rank in sorted(conclusion.job.ranks.items()):
        activity = conclusion.evidence.activity(number)
        if rank.stopped or rank.finalising:
            doing = "stopped" if rank.stopped else "in finalize"
        elif rank.waits:
            doing = f"in {rank.waits[0].op} {rank.waits[0].label}".strip()
        elif text := chain_text(conclusion, number):
            doing = f"idle ({text})"
        elif activity:
            doing = "using a core or doing I/O" if activity.busy else "idle"
        else:
            doing = ""
        frame = telling_frame(conclusion.stack(number))
        place = f"at {place_text(frame)}" if frame else ""
        groups[", ".join(filter(None, [doing, place]))].append(number)
    ordered = sorted(filter(None, groups), key=lambda words: len(groups[words]))
    if len(ordered) > _MOST_LINES:
        del ordered[_MOST_LINES - 1 : -1]
    return [f"{capitalised(name_ranks(groups[words]))}: {words}." for words in ordered]


def gaps(conclusion: Conclusion) -> list[str]:
    """Write a line for each thing that could not be seen."""
    views = conclusion.stacks_only.views if conclusion.stacks_only else ()
    lines = []
    if unseen := conclusion.job.unseen:
        lines.append(f"Not seen: {name_ranks(unseen)}, on another host or no longer running.")
    if unread := {number: why for view in views for number, why in view.unread.items()}:
        lines.append(f"Stacks are missing for {name_ranks(unread)}: {unread[min(unread)]}.")
    if any(view.numbered_by_order for view in views):
        lines.append("No launcher numbered the ranks, so they are numbered as they were started.")
    if blind := [v.evidence.host for v in views if v.evidence.network.connections is None]:
        lines.append(f"The TCP connections of {name_hosts(blind)} could not be read.")
    return lines
