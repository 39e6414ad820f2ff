"""Explains ranks that disagree on a call or on their weights."""

from ddp_watchdog.model.evidence import (
    UNKNOWN_ARGUMENTS,
    Call,
)
from ddp_watchdog.model.findings import Findings
from ddp_watchdog.model.frames import is_ours, place_text
from ddp_watchdog.report.explain.common import (
    Explanation,
    happened,
    line_or,
    waiters,
)
from ddp_watchdog.report.phrases import (
    call_text,
    describe_disagreement,
    name_ranks,
)
from ddp_watchdog.report.record import CallRecord


def _mismatch_in_journals(findings: Findings, call: Call) -> Explanation:
    versions = findings.verdict.versions
    views = {
        rank: c.op if c.arguments in ("", UNKNOWN_ARGUMENTS) else f"{c.op} ({c.arguments})"
        for rank, c in sorted(versions.items())
    }
    place = f"call #{call.seq} on communicator {call.comm}"
    if len(set(views.values())) == 1:
        culprits = name_ranks(findings.verdict.culprits)
        return Explanation(
            f"mismatch: {culprits} made a call that the other ranks made differently.",
            [f"MPI let it pass, some time before {place}. The call itself is no longer on record."],
            ["Compare the dtype, count, operator and root that the ranks pass to each collective."],
        )
    site = findings.line
    evidence = f"That was {place}" + (
        f"; rank {findings.culprit.rank} made it at {place_text(site)}." if site else "."
    )
    if len({c.op for c in versions.values()}) > 1:
        advice = "Make every rank call the same collectives. Look for one under `if rank == 0`."
    else:
        advice = "Pass the same dtype, count, operator and root on every rank."
    return Explanation(f"mismatch: {describe_disagreement(views, 'called')}.", [evidence], [advice])


def disagreement(findings: Findings) -> Explanation:
    verdict = findings.verdict
    if verdict.versions and verdict.call:
        return _mismatch_in_journals(findings, verdict.call)
    failures = (rank.failure for rank in findings.job.ranks.values())
    if not (message := next((f.message for f in failures if f and f.kind == verdict.cause), "")):
        return _mismatch_across_communicators(findings)
    headline, *evidence = message.splitlines()
    advice = evidence.pop() if evidence else "Make every rank do the same there."
    for rank in findings.verdict.culprits[:1]:
        if rank in findings.job.ranks and findings.line and not is_ours(findings.line):
            evidence.append(f"Rank {rank} was at {place_text(findings.line)}.")
    return Explanation(f"{verdict.cause.value}: {headline}", evidence, [advice])


def _mismatch_across_communicators(findings: Findings) -> Explanation:
    own = CallRecord.of(next(call for call in findings.culprit.waits if call.main))
    summary = f"mismatch: {happened(findings, f'alone called {own.op}')}."
    evidence = f"Rank {findings.culprit.rank} waited for them in {call_text(own)}."
    advice = (
        f"Make every rank make the call at {line_or(findings, 'that place')}, or none. "
        "Look for `if rank == 0`, or a condition on this rank's own data."
    )
    return Explanation(summary, [*waiters(findings), evidence], [advice])
