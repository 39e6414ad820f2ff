"""The sentences that the explanations of several causes share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ddp_watchdog.diagnosis.hangs import FINALIZE
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import (
    UNKNOWN_ARGUMENTS,
    Call,
    Frame,
    RankSnapshot,
)
from ddp_watchdog.model.frames import line_text, place_text, telling_frame, without_interception
from ddp_watchdog.report.phrases import (
    call_text,
    capitalised,
    name_ranks,
)
from ddp_watchdog.report.record import CallRecord

_MOST_WAITS = 4


@dataclass(frozen=True)
class Explanation:
    """The words of a report."""

    summary: str
    evidence: list[str]
    advice: list[str]


def happened(conclusion: Conclusion, verb: str, plural_verb: str = "") -> str:
    culprits, culprit = conclusion.verdict.culprits, conclusion.culprit
    several = len(culprits) > 1
    details = [
        "" if culprit.step is None else f"at step {culprit.step}",
        f'in phase "{culprit.phase}"' if culprit.phase else "",
        f"at {place_text(conclusion.line)}" if conclusion.line else "",
        f"on host {culprit.host}",
    ]
    where = ", ".join(filter(None, details))
    if several:
        return f"{name_ranks(culprits)} {plural_verb or verb}; rank {culprit.rank} {where}"
    return f"{name_ranks(culprits)} {verb} {where}"


def waiters(conclusion: Conclusion) -> list[str]:
    """A line for each call that ranks wait in. The verdict's own call comes first."""
    verdict, ranks = conclusion.verdict, conclusion.job.ranks
    if verdict.call is FINALIZE and verdict.waiting:
        return [f"{capitalised(name_ranks(verdict.waiting))} had finished, and waited in finalize."]
    groups: dict[object, tuple[Call, list[int]]] = {}
    for rank in verdict.waiting:
        for call in ranks[rank].waits if rank in ranks else ():
            groups.setdefault(_identity(call), (call, []))[1].append(rank)
    named = verdict.call and _identity(verdict.call)
    ordered = sorted(groups, key=lambda key: (key != named, -len(groups[key][1])))
    time = f" {conclusion.waited_s:.0f} s" if conclusion.waited_s >= 1 else ""
    return wait_lines([groups[key] for key in ordered], time)


def wait_lines(
    waits: Sequence[tuple[Call, list[int]]], time: str, with_places: bool = False
) -> list[str]:
    """Write a line for each of the first few calls, with the ranks that waited in it."""
    lines = []
    for call, ranks in waits[:_MOST_WAITS]:
        who, what = capitalised(name_ranks(set(ranks))), call_text(CallRecord.of(call))
        where = f", at {place_text(call.site)}" if with_places and call.site else ""
        lines.append(f"{who} waited{time} in {what}{where}.")
    more = len(waits) - _MOST_WAITS
    return [*lines, f"Ranks waited in {more:,} other calls too."] if more > 0 else lines


def call_views(versions: Mapping[int, Call]) -> dict[int, str]:
    """Spell out each rank's version of a call, with its arguments if they are known."""
    return {
        rank: c.op if c.arguments in ("", UNKNOWN_ARGUMENTS) else f"{c.op} ({c.arguments})"
        for rank, c in sorted(versions.items())
    }


def _identity(call: Call) -> object:
    return call.op, call.comm, call.label, call.peer, call.tag, call.collective and call.seq


def line_or(conclusion: Conclusion, otherwise: str) -> str:
    line = conclusion.line
    return (line_text if line.line else place_text)(line) if line else otherwise


def noted(rank: RankSnapshot) -> str:
    """Words that go on from a sentence about the rank."""
    if not rank.noted or rank.noted.is_exit or rank.noted.kind == "lingering":
        return ""
    if rank.noted.kind == "handling" and (rank.finalising or not rank.alive):
        return ""  # it has stopped checking, so that error may be long past
    when = "after a thread of its own died of" if rank.noted.kind == "thread" else "while handling"
    line = telling_frame(rank.noted.stack)
    return f", {when} {rank.noted.message.splitlines()[0]}" + (
        f" (raised at {place_text(line)})" if line else ""
    )


def waiting_line(conclusion: Conclusion, rank: int) -> Frame | None:
    """Where a rank made the call that it waits in."""
    sample, sites = (
        conclusion.evidence.samples.get(rank),
        (c.site for c in conclusion.rank(rank).waits),
    )
    stack = without_interception(sample.stack) if sample else ()
    return telling_frame(stack) or next(sites, None)


def lost_connections(conclusion: Conclusion) -> list[str]:
    """The error of the first rank that the network library threw out of a call, if one was."""
    failures = ((r.rank, r.failure) for r in conclusion.job.ranks.values() if r.network_failed)
    return [f"Rank {rank} got: {f.message.splitlines()[0]}" for rank, f in failures if f][:1]
