"""From the views of a job's hosts to progress or a verdict. No clock and no I/O."""

import ipaddress
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ddp_watchdog.diagnosis.flow import Blockage, measure_flow
from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.model.evidence import Call, JobSnapshot, RankSnapshot
from ddp_watchdog.model.findings import Findings
from ddp_watchdog.model.host_evidence import JobEvidence, Sample
from ddp_watchdog.model.network import Connection
from ddp_watchdog.model.route import Route
from ddp_watchdog.model.verdict import Cause, Verdict, odd_ones_out
from ddp_watchdog.sources.stacks.calls import SOME_CALL
from ddp_watchdog.sources.stacks.watching import STILL_S, HostView

_LATELY_S = STILL_S - 0.25
_SERVICE_PORTS = 1024  # below it are web and file servers, not ranks
_NO_LIBRARY_WAITS_SO = ("file", "lock", "pipe", "child", "input", "output")


@dataclass(frozen=True)
class Judgement:
    """The findings, and what they leave open."""

    findings: Findings
    progress: str = ""  # its sign, in words, if the job makes any
    doubt: str = ""  # why the cause is undecided
    blockages: tuple[Blockage, ...] = ()

    @property
    def may_be_a_pause(self) -> bool:
        """Whether a healthy job could look like this for a while."""
        job, cause = self.findings.job, self.findings.verdict.cause
        if self.progress or not job.ranks or any(rank.stopped for rank in job.ranks.values()):
            return False
        all_wait_for_each_other = cause in (Cause.MISMATCH, Cause.DEADLOCK, Cause.EXITED)
        return not (cause is Cause.TRANSPORT or (all_wait_for_each_other and not job.unseen))


def judge(views: Sequence[HostView]) -> Judgement:
    hosts = [view.evidence for view in views]
    whole = sum(len(host.job.ranks) for host in hosts) == hosts[0].job.size
    route = Route(hosts=len(hosts) if whole else 0)
    evidence = JobEvidence([replace(host, route=route) for host in hosts])
    job, blockages = evidence.job, _blockages(evidence)
    waiting = tuple(sorted(number for number, rank in job.ranks.items() if rank.waits))
    nothing = Verdict(Cause.UNDECIDED, (), waiting, _commonest_call(job))
    findings = Findings(job, nothing, min(host.silent_s for host in hosts), evidence)
    if progress := _movement(views, evidence):
        return Judgement(findings, progress)
    stopped = [rank.rank for rank in job.ranks.values() if rank.stopped]
    if stopped and len(stopped) < len(job.ranks):
        verdict = replace(nothing, cause=Cause.STOPPED, culprits=tuple(sorted(stopped)))
        return Judgement(replace(findings, verdict=verdict))
    unread = _unread(views, evidence)
    if progress := _work(views, evidence, unread):
        return Judgement(findings, progress)
    if stopped:
        outcome: Verdict | str = "Every rank is stopped, as when a job is suspended."
    elif unread and not blockages:
        outcome = "A rank whose stack could not be read may be inside a call or outside it."
    else:
        outcome = _without_movement(findings, unread, blockages)
    if isinstance(outcome, str):
        return Judgement(findings, doubt=outcome, blockages=blockages)
    if outcome.cause is not Cause.STOPPED and _ports_move(evidence) and not blockages:
        if outcome.cause is Cause.TRANSPORT:
            return Judgement(findings, "data arrives at its hosts' RDMA ports")
        return Judgement(findings, doubt="Data arrives at the RDMA ports, perhaps for this job.")
    if outcome.cause is Cause.TRANSPORT and not blockages and any(v.always_talks for v in views):
        return Judgement(findings, doubt="Horovod's own messages hide whether any data moves.")
    return Judgement(replace(findings, verdict=outcome), blockages=blockages)


def _after_the_first_round_s(evidence: JobEvidence) -> float:
    return min(host.silent_s for host in evidence.hosts) - STILL_S


def _lately_s(evidence: JobEvidence) -> float:
    """Older data may have been sent by ranks on their way into the hang."""
    return max(_LATELY_S, _after_the_first_round_s(evidence))


def _movement(views: Sequence[HostView], evidence: JobEvidence) -> str:
    if change := next((view.change for view in views if view.change), ""):
        return change
    if any(view.always_talks for view in views):
        return ""
    idle_s = [measure_flow(evidence).tcp_idle_s, *(c.idle_s for _, c in _to_unseen(evidence))]
    moves = any(seconds is not None and seconds < _lately_s(evidence) for seconds in idle_s)
    return "data passes between its ranks over TCP" * moves


def _work(views: Sequence[HostView], evidence: JobEvidence, unread: set[int]) -> str:
    """A rank that works may be why the others wait, and it may well finish."""
    for view in views:
        connections = view.evidence.network.connections or ()
        answering = {c.remote for c in connections if c.idle_s < _lately_s(evidence)}
        for number, rank in view.evidence.job.ranks.items():
            if rank.stopped or rank.finalising or (number in unread and view.spins_in_calls):
                continue
            activity = evidence.activity(number)
            if (activity and activity.busy) or (number in view.running and not rank.waits):
                return f"rank {number} is busy"
            wait = evidence.samples.get(number, Sample()).waits_on
            if wait and wait.kind == "socket" and wait.detail in answering:
                return f"rank {number} receives data from {wait.detail}"
    return ""


def _unread(views: Sequence[HostView], evidence: JobEvidence) -> set[int]:
    """The ranks of which it is not known whether they are inside a call."""

    def is_outside(number: int) -> bool:
        sample = evidence.samples.get(number, Sample())
        kind = sample.waits_on and sample.waits_on.kind
        return bool(sample.stack) and kind in _NO_LIBRARY_WAITS_SO

    return {number for view in views for number in view.unread if not is_outside(number)}


def _without_movement(
    findings: Findings, unread: set[int], blockages: Sequence[Blockage]
) -> Verdict | str:
    """A verdict, or why there can be none."""
    job, nothing = findings.job, findings.verdict
    calls = {number: job.ranks[number].waits[0] for number in nothing.waiting}
    leaving = [rank for rank in job.ranks.values() if rank.finalising]
    outside = job.ranks.keys() - calls.keys() - unread - {rank.rank for rank in leaving}
    if blockages and (unread or not outside):
        return replace(nothing, cause=Cause.TRANSPORT)
    if outside:
        return _late_ranks(job, outside, [*calls.values()], leaving)
    if not calls:
        return "Every rank has finished, and waits for the library to shut down."
    if job.unseen and not _has_a_sure_majority(job, calls):
        return "The late rank may be one of those that were not seen."
    ops = {call.op for call in calls.values()}
    named = all(call.collective and call.op != SOME_CALL for call in calls.values())
    if leaving:
        one_collective = len(ops) == 1 and named and not job.unseen
        return explain_silence(job) if one_collective else "Whom the ranks wait for is not shown."
    undelivered = _has_undelivered_data(findings.evidence)
    if named and len(ops) > 1:
        if undelivered:
            return "Data is undelivered, so some ranks may be in a call that others have left."
        odd = sorted(odd_ones_out({number: call.op for number, call in calls.items()}))
        return Verdict(Cause.MISMATCH, (*odd,), (*sorted(calls.keys() - odd),), nothing.call)
    one_line = len({findings.stack(number) for number in calls}) == 1
    if ops in ({"send"}, {"ssend"}, {"recv"}) and (one_line or job.size == 2):
        return replace(nothing, cause=Cause.DEADLOCK, culprits=nothing.waiting)
    if not named:
        return "Stacks do not show whom a message, a request or a GPU waits for."
    # What an RDMA adapter has yet to deliver cannot be seen.
    over_rdma = len(findings.evidence.hosts) > 1 and measure_flow(findings.evidence).ports
    if undelivered or (over_rdma and one_line):
        return replace(nothing, cause=Cause.TRANSPORT)
    return (
        "All are in the same kind of call, and no undelivered data was seen. "
        "They may have passed different communicators, sizes or roots."
    )


def _late_ranks(
    job: JobSnapshot, outside: set[int], calls: list[Call], leaving: list[RankSnapshot]
) -> Verdict | str:
    if not calls and (not leaving or job.unseen):
        return "No rank was seen in a call, so none is known to hold up another."
    sure = not calls or any(call.collective for call in calls)
    if not sure and (len(outside) > 1 or job.unseen):
        return "Stacks do not show whom a message or a request waits for."
    return explain_silence(job)


def _commonest_call(job: JobSnapshot) -> Call | None:
    calls = Counter(call for _, rank in sorted(job.ranks.items()) for call in rank.waits)
    return max(calls, key=calls.__getitem__, default=None)


def _has_a_sure_majority(job: JobSnapshot, calls: dict[int, Call]) -> bool:
    """Whether the same calls would be the odd ones, whichever the unseen ranks are in."""
    tally = [count for _, count in Counter(call.op for call in calls.values()).most_common(2)]
    return len(tally) > 1 and tally[0] > tally[1] + len(job.unseen)


def _has_undelivered_data(evidence: JobEvidence) -> bool:
    connections = [c for host in evidence.hosts for c in host.network.connections or ()]
    ends = {(c.local, c.remote) for c in connections}
    return any(c.unsent_bytes for c in connections if (c.remote, c.local) in ends)


def _ports_move(evidence: JobEvidence) -> bool:
    idle_s = measure_flow(evidence).rdma_idle_s
    lately_s = max(1.0, _after_the_first_round_s(evidence))
    return evidence.route.hosts != 1 and idle_s is not None and idle_s < lately_s


def _to_unseen(evidence: JobEvidence) -> list[tuple[str, Connection]]:
    """The connections that may lead to ranks on a host that was not watched."""
    known = {address for host in evidence.hosts for address in host.network.addresses}
    return [
        (host.host, connection)
        for host in (evidence.hosts if evidence.job.unseen else ())
        for connection in host.network.connections or ()
        for address, _, port in [connection.remote.rpartition(":")]
        if address not in known and int(port) >= _SERVICE_PORTS
        if not ipaddress.ip_address(address).is_loopback
    ]


def _blockages(evidence: JobEvidence) -> tuple[Blockage, ...]:
    stuck = ((host, c) for host, c in _to_unseen(evidence) if c.stuck)
    to_unseen = (Blockage(host, c.remote.rpartition(":")[0], c) for host, c in stuck)
    return (*measure_flow(evidence).blockages, *to_unseen)
