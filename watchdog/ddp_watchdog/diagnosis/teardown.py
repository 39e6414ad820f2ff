"""Ranks that have all finished their calls, and yet do not exit."""

from ddp_watchdog.diagnosis.hangs import FINALIZE
from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.model.host_evidence import JobEvidence
from ddp_watchdog.model.verdict import Cause, Verdict


def find_lingering(job: JobSnapshot, evidence: JobEvidence) -> Verdict | None:
    """Find who keeps a finished job from ending, supposing that it is hung."""
    if job.unseen or any(rank.waits or not rank.finalising for rank in job.ranks.values()):
        return None
    # A host's final evidence shows its ranks as they were just before they exited.
    left = {number for host in evidence.hosts if host.final for number in host.job.ranks}
    living = [r for _, r in sorted(job.ranks.items()) if r.alive and r.rank not in left]
    if frozen := tuple(rank.rank for rank in living if rank.stopped or rank.in_kernel):
        return Verdict(Cause.STOPPED, frozen, call=FINALIZE)
    inside = tuple(rank.rank for rank in living if is_inside_mpi(rank.rank, evidence))
    if outside := tuple(rank.rank for rank in living if rank.rank not in inside):
        return Verdict(Cause.STALLED, outside, inside, FINALIZE)
    return Verdict(Cause.STALLED, inside, call=FINALIZE) if inside else None


def is_inside_mpi(rank: int, evidence: JobEvidence) -> bool:
    """Whether the rank's native stack is inside MPI. A journal does not show MPI_Finalize."""
    return bool((sample := evidence.samples.get(rank)) and sample.inside_mpi)
