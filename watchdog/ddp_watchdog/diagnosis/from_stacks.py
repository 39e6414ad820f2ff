"""Decides from stacks alone whether a job makes progress, and if not, who holds it up."""

import ipaddress
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ddp_watchdog.diagnosis import limits
from ddp_watchdog.diagnosis.flow import Blockage, measure_flow
from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.diagnosis.silence import timeout_in_force
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import BUSY_FACTOR, Call, JobSnapshot
from ddp_watchdog.model.host_evidence import JobEvidence, Sample
from ddp_watchdog.model.host_view import SOME_CALL, STILL_S, HostView, StacksOnly
from ddp_watchdog.model.network import Connection
from ddp_watchdog.model.route import Route
from ddp_watchdog.model.verdict import Cause, Verdict, odd_ones_out

_LATELY_S = STILL_S - 0.25
_SERVICE_PORTS = 1024  # below it are web and file servers, not ranks
_WAITS_FOR_ANOTHER_JOB = {"accept", "connect", "join", "spawn", "spawn_multiple"}
_NO_LIBRARY_WAITS_SO = ("file", "lock", "pipe", "child", "input", "output")


@dataclass(frozen=True)
class AttachResult:
    """The conclusion about a job, or the sign that it makes progress."""

    conclusion: Conclusion
    progress: str = ""  # that sign, in words

    @property
    def may_be_a_pause(self) -> bool:
        """Whether a healthy job could look like this for a while."""
        job = self.conclusion.job
        cause = self.conclusion.verdict.cause
        if self.progress or not job.ranks or any(rank.stopped for rank in job.ranks.values()):
            return False
        all_wait_for_each_other = cause in (Cause.MISMATCH, Cause.DEADLOCK, Cause.EXITED)
        return not (cause is Cause.TRANSPORT or (all_wait_for_each_other and not job.unseen))


def judge(views: Sequence[HostView]) -> AttachResult:
    """Put together what the hosts have seen of one job."""
    evidence = _combined(views)
    job = evidence.job
    waiting = tuple(sorted(number for number, rank in job.ranks.items() if rank.waits))
    undecided = Verdict(Cause.UNDECIDED, (), waiting, _commonest_call(job))
    silent_s = min(host.silent_s for host in evidence.hosts)
    conclusion = Conclusion(job, undecided, silent_s, evidence, StacksOnly(tuple(views)))

    def concluding(outcome: Verdict | str) -> AttachResult:
        if isinstance(outcome, Verdict):
            return AttachResult(replace(conclusion, verdict=outcome))
        return AttachResult(
            replace(conclusion, stacks_only=StacksOnly(tuple(views), doubt=outcome))
        )

    if progress := _movement(views, evidence):
        return AttachResult(conclusion, progress)
    stopped = tuple(sorted(rank.rank for rank in job.ranks.values() if rank.stopped))
    if stopped and len(stopped) < len(job.ranks):
        return concluding(replace(undecided, cause=Cause.STOPPED, culprits=stopped))
    unread = _unread(views, evidence)
    if progress := _work(views, evidence, unread):
        return AttachResult(conclusion, progress)
    if stopped:
        return concluding("Every rank is stopped, as when a job is suspended.")
    blockages = find_blockages(evidence)
    if unread and not blockages:
        return concluding(
            "A rank whose stack could not be read may be inside a call or outside it."
        )
    outcome = _without_movement(conclusion, unread, blockages)
    if isinstance(outcome, str) or blockages:
        return concluding(outcome)
    if outcome.cause is not Cause.STOPPED and _ports_move(evidence):
        if outcome.cause is Cause.TRANSPORT:
            return AttachResult(conclusion, "data arrives at its hosts' RDMA ports")
        return concluding("Data arrives at the RDMA ports, perhaps for this job.")
    if outcome.cause is Cause.TRANSPORT and any(view.always_talks for view in views):
        return concluding("Horovod's own messages hide whether any data moves.")
    return concluding(outcome)


def judge_for_ending(
    views: Sequence[HostView], timeout_s: float, was_whole: bool = False
) -> tuple[Conclusion, float] | None:
    """Return the conclusion about a job that stands still, and the silence at which to end it.

    Unlike `judge`, this may be given the views of a long watch, and it also names a late rank that
    is busy. If the job `was_whole` earlier, the ranks that are not seen now have ended. Returns
    None if the job has moved lately.
    """
    if any(view.change for view in views):
        return None
    silent_s = min(*(view.counted_s for view in views), _tcp_idle_s(views, _combined(views)))
    if silent_s < _LATELY_S:
        return None
    views = [replace(view, evidence=replace(view.evidence, silent_s=silent_s)) for view in views]
    result = judge(views)
    conclusion = result.conclusion
    job, evidence = conclusion.job, conclusion.evidence
    unread = _unread(views, evidence)
    if conclusion.verdict.cause is Cause.UNDECIDED and not unread:
        conclusion = replace(conclusion, verdict=_with_any_late_rank(conclusion))
    verdict = conclusion.verdict
    ops = {call.op for rank in job.ranks.values() for call in rank.waits}
    if not timeout_s or ops & _WAITS_FOR_ANOTHER_JOB:
        return conclusion, math.inf
    if verdict.culprits:
        limit_s = limits.limit_s(job, verdict, evidence, timeout_in_force(job, timeout_s))
        return conclusion, max(limit_s, BUSY_FACTOR * timeout_s if _ports_move(evidence) else 0)
    if verdict.cause is Cause.TRANSPORT and find_blockages(evidence):
        return conclusion, timeout_s
    # Without its stack, a rank that spins in a call looks the same as one that computes.
    may_compute = any(view.spins_in_calls and unread & view.unread.keys() for view in views)
    writes = any(seen and seen.writes for seen in map(evidence.activity, job.ranks))
    may_be_healthy = not verdict.waiting and (writes or (job.unseen and not was_whole))
    if result.progress or may_compute or may_be_healthy or _ports_move(evidence):
        return conclusion, math.inf
    return conclusion, max(BUSY_FACTOR * timeout_s, timeout_in_force(job, timeout_s))


def _combined(views: Sequence[HostView]) -> JobEvidence:
    hosts = [view.evidence for view in views]
    is_whole = sum(len(host.job.ranks) for host in hosts) == hosts[0].job.size
    route = Route(hosts=len(hosts) if is_whole else 0)
    return JobEvidence([replace(host, route=route) for host in hosts])


def _with_any_late_rank(conclusion: Conclusion) -> Verdict:
    """Blame the ranks that are outside any call, even if they are busy or nobody waits for them."""
    ranks = conclusion.job.ranks.values()
    outside = {rank.rank for rank in ranks if not (rank.waits or rank.finalising)}
    if len(outside) == conclusion.job.size:
        return explain_silence(conclusion.job)
    outcome = outside and _late_ranks(conclusion.job, outside)
    return outcome if isinstance(outcome, Verdict) else conclusion.verdict


def _after_the_first_round_s(evidence: JobEvidence) -> float:
    return min(host.silent_s for host in evidence.hosts) - STILL_S


def _lately_s(evidence: JobEvidence) -> float:
    """Return the age up to which data is progress. Ranks also send on their way into a hang."""
    return max(_LATELY_S, _after_the_first_round_s(evidence))


def _movement(views: Sequence[HostView], evidence: JobEvidence) -> str:
    """Describe a sign that a rank or its data has moved, or return "" if there is none."""
    if change := next((view.change for view in views if view.change), ""):
        return change
    if _tcp_idle_s(views, evidence) < _lately_s(evidence):
        return "data passes between its ranks over TCP"
    return ""


def _tcp_idle_s(views: Sequence[HostView], evidence: JobEvidence) -> float:
    """Return the time since the ranks last exchanged data that is a sign of progress."""
    if any(view.always_talks for view in views):
        return math.inf
    idle_s = [measure_flow(evidence).tcp_idle_s, *(c.idle_s for _, c in _to_unseen(evidence))]
    return min((seconds for seconds in idle_s if seconds is not None), default=math.inf)


def _work(views: Sequence[HostView], evidence: JobEvidence, unread: set[int]) -> str:
    """Describe a rank that works, if there is one. The others may rightly be waiting for it."""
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
    """Return the ranks of which it is not known whether they are inside a call."""

    def is_outside(number: int) -> bool:
        sample = evidence.samples.get(number, Sample())
        kind = sample.waits_on and sample.waits_on.kind
        return bool(sample.stack) and kind in _NO_LIBRARY_WAITS_SO

    return {number for view in views for number in view.unread if not is_outside(number)}


def _without_movement(
    conclusion: Conclusion, unread: set[int], blockages: Sequence[Blockage]
) -> Verdict | str:
    """Return the verdict on a job in which nothing moves, or the reason why there can be none."""
    job = conclusion.job
    undecided = conclusion.verdict
    calls = {number: job.ranks[number].waits[0] for number in undecided.waiting}
    leaving = [rank for rank in job.ranks.values() if rank.finalising]
    outside = job.ranks.keys() - calls.keys() - unread - {rank.rank for rank in leaving}
    if blockages and (unread or not outside):
        return replace(undecided, cause=Cause.TRANSPORT)
    if outside:
        return _late_ranks(job, outside)
    if not calls:
        return "Every rank has finished, and waits for the library to shut down."
    if job.unseen and not _has_a_sure_majority(job, calls):
        return "The late rank may be one of those that were not seen."
    ops = {call.op for call in calls.values()}
    named = all(call.collective and call.op != SOME_CALL for call in calls.values())
    if leaving:
        one_collective = len(ops) == 1 and named and not job.unseen
        return explain_silence(job) if one_collective else "Whom the ranks wait for is not shown."
    undelivered = _has_undelivered_data(conclusion.evidence)
    if named and len(ops) > 1:
        if undelivered:
            return "Data is undelivered, so some ranks may be in a call that others have left."
        odd = sorted(odd_ones_out({number: call.op for number, call in calls.items()}))
        return Verdict(Cause.MISMATCH, (*odd,), (*sorted(calls.keys() - odd),), undecided.call)
    one_line = len({conclusion.stack(number) for number in calls}) == 1
    if ops in ({"send"}, {"ssend"}, {"recv"}) and (one_line or job.size == 2):
        return replace(undecided, cause=Cause.DEADLOCK, culprits=undecided.waiting)
    if not named:
        return "Stacks do not show whom a message, a request or a GPU waits for."
    # What an RDMA adapter has yet to deliver cannot be seen.
    over_rdma = len(conclusion.evidence.hosts) > 1 and measure_flow(conclusion.evidence).ports
    if undelivered or (over_rdma and one_line):
        return replace(undecided, cause=Cause.TRANSPORT)
    return (
        "All are in the same kind of call, and no undelivered data was seen. "
        "They may have passed different communicators, sizes or roots."
    )


def _late_ranks(job: JobSnapshot, outside: set[int]) -> Verdict | str:
    """Blame the ranks that are `outside` any call, or say why the others may not wait for them."""
    calls = [call for rank in job.ranks.values() for call in rank.waits]
    leaving = any(rank.finalising for rank in job.ranks.values())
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
    """List the connections that may lead to ranks on a host that was not watched."""
    known = {address for host in evidence.hosts for address in host.network.addresses}
    return [
        (host.host, connection)
        for host in (evidence.hosts if evidence.job.unseen else ())
        for connection in host.network.connections or ()
        for address, _, port in [connection.remote.rpartition(":")]
        if address not in known and int(port) >= _SERVICE_PORTS
        if not ipaddress.ip_address(address).is_loopback
    ]


def find_blockages(evidence: JobEvidence) -> tuple[Blockage, ...]:
    """List the stuck connections between ranks, also those to a host that was not watched."""
    stuck = ((host, c) for host, c in _to_unseen(evidence) if c.stuck)
    to_unseen = (Blockage(host, c.remote.rpartition(":")[0], c) for host, c in stuck)
    return (*measure_flow(evidence).blockages, *to_unseen)
