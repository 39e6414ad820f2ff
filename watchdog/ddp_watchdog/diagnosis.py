"""From snapshots to a verdict. No clock and no I/O: when to act on it is decided elsewhere."""

from collections import Counter
from collections.abc import Iterable

from ddp_watchdog.evidence import Call, JobSnapshot, Kind, RankSnapshot
from ddp_watchdog.proofs import find_early_exits, find_mismatch
from ddp_watchdog.verdict import Cause, Verdict
from ddp_watchdog.wait_graph import WaitGraph, has_entered, is_in_transfer

# Deaths this close together have no knowable order. Open MPI waits longer before it kills.
SAME_MOMENT_S = 0.15
FINALIZE = Call("finalize", 1, kind=Kind.SHARED)


def find_proved_fault(job: JobSnapshot) -> Verdict | None:
    """A fault that no amount of waiting can cure."""
    # A mismatch comes first, because the rank that it crashes is often not the odd one.
    if verdict := find_mismatch(job) or _first_end(job):
        return verdict
    gone = find_early_exits(job)
    return _verdict(Cause.EXITED, gone, job) if gone else None


def explain_silence(job: JobSnapshot) -> Verdict:
    """Who holds the job up, supposing that it is hung."""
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
    if len(cycle) > 1 or (cycle and not graph.finished_peers() and not job.unseen):
        return _verdict(Cause.DEADLOCK, cycle, job)
    if job.unseen:
        return _verdict(Cause.UNDECIDED, [], job)
    waits = [(rank, call) for rank, seen in graph.waiters.items() for call in seen.waits]
    if any(call.kind >= Kind.SHARED for _, call in waits):
        return _verdict(Cause.UNDECIDED, [], job)
    if finished := graph.finished_peers():
        return _verdict(Cause.EXITED, finished, job)
    all_there = any(call.collective or is_in_transfer(job, rank, call) for rank, call in waits)
    return _verdict(Cause.TRANSPORT if all_there else Cause.UNDECIDED, [], job)


def _blame_roots(roots: list[int], job: JobSnapshot) -> Verdict:
    if frozen := [r for r in roots if job.ranks[r].stopped or job.ranks[r].in_kernel]:
        return _verdict(Cause.STOPPED, frozen, job)
    if late := [rank for rank in roots if not job.ranks[rank].finalising]:
        return _verdict(Cause.STALLED, late, job)
    return _verdict(Cause.EXITED if roots else Cause.UNDECIDED, roots, job)


def _first_end(job: JobSnapshot) -> Verdict | None:
    ended = [rank for rank in job.ranks.values() if _ended_badly(rank)]
    if not ended:
        return None
    times = {rank.rank: _end_time(rank) for rank in ended}
    earliest = min(times.values())
    first = [rank for rank in ended if times[rank.rank] <= earliest + SAME_MOMENT_S]

    if failed := [rank for rank in first if rank.failure]:
        return _recorded_failure(job, min(failed, key=lambda rank: times[rank.rank]))
    silent = [rank.rank for rank in first if not rank.cancelled_by]
    if not silent:
        return _verdict(Cause.CANCELLED, [], job)
    if job.size > 1 and len(silent) == len(job.ranks):
        return _verdict(Cause.UNDECIDED, [], job)
    return _verdict(Cause.CRASHED, silent, job)


def _ended_badly(rank: RankSnapshot) -> bool:
    return bool(rank.failure or rank.cancelled_by) or not (rank.alive or rank.finalising)


def _end_time(rank: RankSnapshot) -> float:
    if rank.failure and rank.failure.at is not None:
        return rank.failure.at
    return rank.died_at or 0.0


def _recorded_failure(job: JobSnapshot, first: RankSnapshot) -> Verdict:
    failure = first.failure
    assert failure is not None
    if failure.kind in ("mismatch", "diverged"):
        others = tuple(rank for rank in range(job.size) if rank not in failure.blames)
        return Verdict(Cause(failure.kind), failure.blames, others, failure.call)
    # Ranks that fail at the same line share the bug; any other later failure may be an echo.
    alike = [
        rank.rank
        for rank in job.ranks.values()
        if rank.failure
        and (rank.failure.kind, rank.failure.stack[:1]) == (failure.kind, failure.stack[:1])
    ]
    return _verdict(Cause.CRASHED, alike, job)


def _verdict(cause: Cause, culprits: Iterable[int], job: JobSnapshot) -> Verdict:
    blamed = set(culprits)
    waiters = [
        rank
        for rank in job.ranks.values()
        if rank.waits and (cause is Cause.DEADLOCK or rank.rank not in blamed)
    ]
    calls = [call for rank in waiters for call in rank.waits]
    tally = Counter((call.comm, call.op, call.seq) for call in calls)
    some_culprits = [job.ranks[rank] for rank in sorted(blamed)[:8]]

    def weight(call: Call) -> tuple[bool, bool, int, int]:
        """The call to name is one that a culprit holds up directly, with the most ranks in it."""
        direct = call.peer in blamed or (
            call.collective
            and any(call.comm in r.counts and not has_entered(r, call) for r in some_culprits)
        )
        ranks_in_it = tally[call.comm, call.op, call.seq]
        return call.main, direct, ranks_in_it, -len(job.members(call.comm))

    waiting = tuple(sorted(rank.rank for rank in waiters))
    return Verdict(cause, tuple(sorted(blamed)), waiting, max(calls, key=weight, default=None))
