"""The length of silence at which a verdict ends the job."""

import math

from ddp_watchdog.diagnosis.flow import measure_flow
from ddp_watchdog.diagnosis.hangs import FINALIZE
from ddp_watchdog.diagnosis.teardown import is_inside_mpi
from ddp_watchdog.diagnosis.wait_graph import waits_for_its_gpu
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import BUSY_FACTOR, UNJOURNALLED, JobSnapshot, Kind
from ddp_watchdog.model.host_evidence import JobEvidence
from ddp_watchdog.model.verdict import Cause, Verdict

_LATELY_S = 5.0
_UNBREAKABLE_S = 2.0  # long enough for each rank to have said which threads it has


def limit_s(job: JobSnapshot, verdict: Verdict, evidence: JobEvidence, timeout_s: float) -> float:
    """Return how long the job may stay silent under this verdict. Infinity means for ever."""
    if not timeout_s:
        return math.inf
    if verdict.unbreakable:
        return min(timeout_s, _UNBREAKABLE_S)
    if verdict.cause is Cause.UNREACHABLE:
        return timeout_s
    if not verdict.culprits:
        return _blameless_limit_s(job, verdict, evidence, timeout_s)
    # A rank that waits for NCCL spins, and those of a cycle all wait.
    spins = evidence.route.is_on_gpus and verdict.cause in (Cause.DEADLOCK, Cause.MISMATCH)
    busy = (any_busy(verdict, evidence) or _any_gpu_works(job, verdict)) and not spins
    if _delays_somebody(job, verdict):
        return BUSY_FACTOR * timeout_s if busy else timeout_s
    if any_writes(verdict, evidence):
        return math.inf
    if busy and all(is_inside_mpi(rank, evidence) for rank in verdict.culprits):
        return max(timeout_s, BUSY_FACTOR * evidence.hang_timeout_s)  # MPI_Finalize spins too
    return math.inf if busy else timeout_s


def _blameless_limit_s(
    job: JobSnapshot, verdict: Verdict, evidence: JobEvidence, timeout_s: float
) -> float:
    """Return the limit for a verdict that has no culprit."""
    flow = measure_flow(evidence)
    # While bytes pass between ranks, the call is only slow. The wait counts from the last ones.
    moved_s = 0.0 if flow.tcp_idle_s is None else max(evidence.silent_s - flow.tcp_idle_s, 0.0)
    calls = [call for rank in verdict.waiting for call in job.ranks[rank].waits]
    if verdict.cause is Cause.TRANSPORT:
        if flow.broken:
            return moved_s + timeout_s
        if evidence.route.is_on_gpus and _may_be_connecting(job, verdict):
            return moved_s + BUSY_FACTOR * timeout_s
        # The library's own calls do little but move data. Another program's may compute.
        only_moves = all(call.kind is Kind.CHECKED for call in calls) and evidence.route.hosts != 1
        only_moves |= bool(evidence.route.library)
        # MPI starts through the launcher, whose traffic we cannot see.
        started = all(call.op != "init" for call in calls)
        if started and flow.rdma_idle_s is not None:
            port_moved_s = max(evidence.silent_s - flow.rdma_idle_s, 0.0)
            return moved_s + min(port_moved_s + timeout_s, BUSY_FACTOR * timeout_s)
        if started and only_moves and flow.tcp_idle_s is not None:
            return moved_s + timeout_s
    # A long call and a hung one look alike, unless the ranks are reading or writing.
    working = any(seen is None or seen.busy for seen in map(evidence.activity, verdict.waiting))
    journalled = any(call.op != UNJOURNALLED for call in calls)
    return moved_s + BUSY_FACTOR * timeout_s if journalled and not working else math.inf


def _may_be_connecting(job: JobSnapshot, verdict: Verdict) -> bool:
    """Whether a rank's host is still inside a call to torch's NCCL, and not waiting for its kernel.

    NCCL makes its communicators and loads its kernels there, which takes long and moves no data.
    """
    return any(
        call.kind is not Kind.CHECKED and call not in job.ranks[rank].polled
        for rank in verdict.waiting
        for call in job.ranks[rank].waits
    )


def is_moving(conclusion: Conclusion) -> bool:
    """Whether a call that nobody holds up is merely slow."""
    flow = measure_flow(conclusion.evidence)
    idle = [idle_s for idle_s in (flow.tcp_idle_s, flow.rdma_idle_s) if idle_s is not None]
    return not conclusion.verdict.culprits and min(idle, default=math.inf) < _LATELY_S


def _delays_somebody(job: JobSnapshot, verdict: Verdict) -> bool:
    if verdict.call is FINALIZE:
        return False
    waits = [call for rank in verdict.waiting for call in job.ranks[rank].waits]
    # A side thread that listens for messages is not being delayed.
    return any(call.op != UNJOURNALLED and (call.main or call.collective) for call in waits)


def any_busy(verdict: Verdict, evidence: JobEvidence) -> bool:
    """Whether any culprit is busy. One that has not been measured counts as busy."""
    return any(seen is None or seen.busy for seen in map(evidence.activity, verdict.culprits))


def _any_gpu_works(job: JobSnapshot, verdict: Verdict) -> bool:
    """Whether a culprit's GPU is at work while the program waits, even if that wait is asleep."""
    culprits = (job.ranks[rank] for rank in verdict.culprits if rank in job.ranks)
    return any(waits_for_its_gpu(job, rank) and not rank.waits_for_gpu for rank in culprits)


def any_writes(verdict: Verdict, evidence: JobEvidence) -> bool:
    return any(seen and seen.writes for seen in map(evidence.activity, verdict.culprits))
