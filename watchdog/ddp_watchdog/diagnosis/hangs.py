"""Who holds up a job that makes no progress. When to act on that is decided elsewhere."""

from dataclasses import replace

from ddp_watchdog.diagnosis.blame import blame
from ddp_watchdog.diagnosis.parting import with_parting
from ddp_watchdog.diagnosis.proofs import (
    few_in_other_collectives,
    is_unbreakable,
)
from ddp_watchdog.diagnosis.unread_messages import with_near_miss
from ddp_watchdog.diagnosis.wait_graph import WaitGraph, is_in_transfer
from ddp_watchdog.model.evidence import Call, JobSnapshot, Kind
from ddp_watchdog.model.verdict import Cause, Verdict

FINALIZE = Call("finalize", 1, kind=Kind.SHARED)


def explain_silence(job: JobSnapshot) -> Verdict:
    """Find who holds the job up, supposing that it is hung."""
    job = if_they_may_join_again(job)
    return traced_back(_explain_waits(job), job)


def traced_back(verdict: Verdict, job: JobSnapshot) -> Verdict:
    """Replace an exit or a hang by the earlier disagreement that caused it, if there is one."""
    return with_near_miss(with_parting(verdict, job), job)


def _explain_waits(job: JobSnapshot) -> Verdict:
    graph = WaitGraph(job)
    if not graph.waiters:
        # Ranks may be idle on behalf of others that cannot be seen.
        working = [r.rank for r in job.ranks.values() if r.alive and not r.finalising]
        verdict = _blame_roots([] if job.unseen else working, job)
        leaving = tuple(sorted(r.rank for r in job.ranks.values() if r.alive and r.finalising))
        if leaving and verdict.culprits:
            return Verdict(verdict.cause, verdict.culprits, leaving, FINALIZE)
        return verdict
    if roots := graph.roots():
        return _blame_roots(roots, job)
    cycle = graph.cycle_members()
    # A rank's CPU runs ahead of its GPU, so it may wait for the ranks that wait for its kernels.
    # With no cycle, it may be in a call that blocks until its GPU gets there, as a barrier does.
    suspects = cycle or ([] if job.unseen else graph.waiters)
    if behind := [rank for rank in suspects if job.ranks[rank].gpu_is_behind]:
        return blame(Cause.STALLED, behind, job)
    if len(cycle) > 1 or (cycle and not graph.finished_peers() and not job.unseen):
        few = few_in_other_collectives(job, cycle)
        verdict = blame(Cause.MISMATCH if few else Cause.DEADLOCK, few or cycle, job)
        return replace(verdict, unbreakable=is_unbreakable(job, cycle))
    if job.unseen:
        return blame(Cause.UNREACHABLE if job.mute else Cause.UNDECIDED, job.mute, job)
    waits = [(rank, call) for rank, seen in graph.waiters.items() for call in seen.waits]
    # A call on a file that every rank is in waits for the file system, as likely as the network.
    if any(call.kind >= Kind.SHARED or call.op.startswith("file_") for _, call in waits):
        return blame(Cause.UNDECIDED, [], job)
    if finished := graph.finished_peers():
        return blame(Cause.EXITED, finished, job)
    all_there = any(call.collective or is_in_transfer(job, rank, call) for rank, call in waits)
    verdict = blame(Cause.TRANSPORT if all_there else Cause.UNDECIDED, [], job)
    if all_there and verdict.call and verdict.call.collective:
        # Some ranks may have got through the call that hangs, and wait in the next.
        alike = (call for _, call in waits if call.collective and call.comm == verdict.call.comm)
        return replace(verdict, call=min(alike, key=lambda call: call.seq, default=verdict.call))
    return verdict


def if_they_may_join_again(job: JobSnapshot) -> JobSnapshot:
    """If a rank waits in init, treat living ranks that have left their group as late for it."""
    if not any(call.op == "init" for rank in job.ranks.values() for call in rank.waits):
        return job
    late = {
        n: replace(r, finalising=False) for n, r in job.ranks.items() if r.alive and r.finalising
    }
    return replace(job, ranks={**job.ranks, **late})


def _blame_roots(roots: list[int], job: JobSnapshot) -> Verdict:
    if frozen := [r for r in roots if job.ranks[r].stopped or job.ranks[r].in_kernel]:
        return blame(Cause.STOPPED, frozen, job)
    if late := [rank for rank in roots if not job.ranks[rank].finalising]:
        return blame(Cause.STALLED, late, job)
    return blame(Cause.EXITED if roots else Cause.UNDECIDED, roots, job)
