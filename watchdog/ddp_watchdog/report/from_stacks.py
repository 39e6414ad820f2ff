"""The report of `ddp attach`: the usual one, which also says what stacks cannot prove."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ddp_watchdog.diagnosis.from_stacks import Judgement
from ddp_watchdog.model.findings import Findings
from ddp_watchdog.model.frames import place_text, telling_frame
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.explain.common import waiters
from ddp_watchdog.report.explain.waits import chain_text
from ddp_watchdog.report.phrases import (
    capitalised,
    describe_disagreement,
    name_hosts,
    name_ranks,
    size_text,
)
from ddp_watchdog.report.record import BlockedRecord, Report
from ddp_watchdog.sources.stacks.watching import HostView

_MOST_LINES = 6
_WATCH = "Run the job under `ddp watch`, which records each call's group, size and peer."
_FIND_THE_UNSEEN = (
    "Look in the job's output for a rank that has ended. For other hosts, attach there, "
    "or under SLURM use --job JOB_ID."
)
_CANNOT_PROVE = {
    Cause.STALLED: "that the wait will never end, nor which communicator each call is on",
    Cause.EXITED: "which communicator each call is on",
    Cause.MISMATCH: "that the calls are on the same communicator",
    Cause.DEADLOCK: "which peer each rank waits for",
    Cause.TRANSPORT: "that the calls have the same communicator and size",
}


def report_of(judgement: Judgement, views: Sequence[HostView]) -> Report:
    findings, report = judgement.findings, build_report(judgement.findings)
    cause = report.cause
    if cause is Cause.STALLED:
        report.advice[1:] = ["If so long a wait is expected, attach again with a longer --wait."]
    elif cause is Cause.EXITED:
        report.evidence = whereabouts(findings)
    elif cause is Cause.MISMATCH:
        ops = {n: rank.waits[0].op for n, rank in sorted(findings.job.ranks.items())}
        report.summary = f"mismatch: {describe_disagreement(ops, 'called')}."
        report.evidence = whereabouts(findings)
    elif cause is Cause.DEADLOCK:
        report.advice = ["Use Sendrecv, or Isend and Irecv, so that some rank can answer."]
    elif cause is Cause.TRANSPORT:
        _explain_transport(report, judgement)
    elif cause is Cause.UNDECIDED:
        report.evidence, report.advice = [judgement.doubt, *whereabouts(findings)], [_WATCH]
        if findings.job.unseen:
            report.advice.insert(0, _FIND_THE_UNSEEN)
    watched = f"The job was watched from outside, and nothing moved for {findings.waited_s:.0f} s."
    limit = f" Stacks cannot prove {_CANNOT_PROVE[cause]}." if cause in _CANNOT_PROVE else ""
    report.evidence += [watched + limit, *gaps(findings, views)]
    return report


def _explain_transport(report: Report, judgement: Judgement) -> None:
    findings, blockages = judgement.findings, judgement.blockages
    call, job = findings.verdict.call, findings.job
    ops = {rank.waits[0].op if rank.waits else "" for rank in job.ranks.values()}
    who = "every rank that was seen" if job.unseen else "every rank"
    if call and ops == {call.op}:
        report.summary = f"transport: {who} has entered the {call.op}, and no data moves."
    else:
        report.summary = "transport: data that ranks have sent does not arrive."
    report.evidence = waiters(findings) + [
        f"TCP from {b.sender} to {b.receiver} ({b.connection.remote}): "
        f"{size_text(b.connection.unsent_bytes)} unacknowledged after "
        f"{b.connection.timeouts} retransmissions."
        for b in blockages[:_MOST_LINES]
    ]
    where = f" of {name_hosts(b.receiver for b in blockages)}" if blockages else ""
    checks = "link, cable and `ibstat`" if report.transport.ports else "link, MTU and firewall"
    report.advice = [f"Check the {checks}{where}. `ddp doctor` under the launcher tests each pair."]
    blocked = (BlockedRecord(b.sender, b.receiver, **vars(b.connection)) for b in blockages)
    report.transport = replace(report.transport, blocked=tuple(blocked))


def whereabouts(findings: Findings) -> list[str]:
    """A line for each group of ranks that do the same thing. The smallest comes first."""
    groups: dict[str, list[int]] = defaultdict(list)
    for number, rank in sorted(findings.job.ranks.items()):
        activity = findings.evidence.activity(number)
        if rank.stopped or rank.finalising:
            doing = "stopped" if rank.stopped else "in finalize"
        elif rank.waits:
            doing = f"in {rank.waits[0].op} {rank.waits[0].label}".strip()
        elif text := chain_text(findings, number):
            doing = f"idle ({text})"
        else:
            doing = "" if not activity else "using a core or doing I/O" if activity.busy else "idle"
        frame = telling_frame(findings.stack(number))
        place = f"at {place_text(frame)}" if frame else ""
        groups[", ".join(filter(None, [doing, place]))].append(number)
    ordered = sorted(filter(None, groups), key=lambda words: len(groups[words]))
    if len(ordered) > _MOST_LINES:
        del ordered[_MOST_LINES - 1 : -1]
    return [f"{capitalised(name_ranks(groups[words]))}: {words}." for words in ordered]


def gaps(findings: Findings, views: Sequence[HostView]) -> list[str]:
    """What could not be seen."""
    lines = []
    if unseen := findings.job.unseen:
        lines.append(f"Not seen: {name_ranks(unseen)}, on another host or no longer running.")
    if unread := {number: why for view in views for number, why in view.unread.items()}:
        lines.append(f"Stacks are missing for {name_ranks(unread)}: {unread[min(unread)]}.")
    if any(view.numbered_by_order for view in views):
        lines.append("No launcher numbered the ranks, so they are numbered as they were started.")
    if blind := [v.evidence.host for v in views if v.evidence.network.connections is None]:
        lines.append(f"The TCP connections of {name_hosts(blind)} could not be read.")
    return lines
