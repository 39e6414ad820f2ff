"""From snapshots to a verdict. No clock and no I/O: when to act on it is decided elsewhere."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum

from ddp_watchdog.evidence import Call, JobSnapshot, RankSnapshot
from ddp_watchdog.wait_graph import WaitGraph

# Deaths this close together have no knowable order. Open MPI waits longer before it kills.
SAME_MOMENT_S = 0.15


class Cause(str, Enum):
    STALLED = "stalled"
    STOPPED = "stopped"
    CRASHED = "crashed"
    EXITED = "exited"
    MISMATCH = "mismatch"
    DEADLOCK = "deadlock"
    CANCELLED = "cancelled"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Verdict:
    cause: Cause
    culprits: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()
    call: Call | None = None


def odd_ones_out(values: Mapping[int, Hashable]) -> list[int]:
    """The ranks outside the largest group of equal values; all of them where groups tie."""
    tally = Counter(values.values()).most_common(2)
    if len(tally) < 2:
        return []
    (usual, most), (_, next_most) = tally
    return [rank for rank, value in values.items() if most == next_most or value != usual]


def find_proved_fault(job: JobSnapshot) -> Verdict | None:
    """A fault that no amount of waiting can cure."""
    return _first_end(job) or _early_exit(job)


def explain_silence(job: JobSnapshot) -> Verdict:
    """Who holds the job up, supposing that it is hung."""
    graph = WaitGraph(job)
    roots = graph.roots()
    if not graph.waiting:
        roots = [rank for rank, seen in job.ranks.items() if seen.alive and not seen.finalising]
        # They may be idle on behalf of ranks that cannot be seen.
        roots = [] if job.unseen else roots
    if frozen := [rank for rank in roots if job.ranks[rank].stopped]:
        return _verdict(Cause.STOPPED, frozen, job)
    if late := [rank for rank in roots if not job.ranks[rank].finalising]:
        return _verdict(Cause.STALLED, late, job)
    if roots:
        return _verdict(Cause.EXITED, roots, job)
    if cycle := graph.cycle_members():
        return _verdict(Cause.DEADLOCK, cycle, job)
    return _verdict(Cause.UNDECIDED, [], job)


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
    if failure.kind == "mismatch":
        others = tuple(rank for rank in range(job.size) if rank not in failure.blames)
        return Verdict(Cause.MISMATCH, failure.blames, others, failure.call)
    # Ranks that fail at the same line share the bug; any other later failure may be an echo.
    alike = [
        rank.rank
        for rank in job.ranks.values()
        if rank.failure
        and (rank.failure.kind, rank.failure.stack[:1]) == (failure.kind, failure.stack[:1])
    ]
    return _verdict(Cause.CRASHED, alike, job)


def _early_exit(job: JobSnapshot) -> Verdict | None:
    # A waiter that is itself finalising calls from an exit handler, which the others may yet reach.
    working = {rank.rank for rank in job.ranks.values() if not rank.finalising}
    graph = WaitGraph(job)
    gone = {rank for rank in graph.awaited_by(working) if job.ranks[rank].finalising}
    return _verdict(Cause.EXITED, gone, job) if gone else None


def _verdict(cause: Cause, culprits: Iterable[int], job: JobSnapshot) -> Verdict:
    blamed = set(culprits)
    waiters = [
        rank
        for rank in job.ranks.values()
        if rank.waits and (cause is Cause.DEADLOCK or rank.rank not in blamed)
    ]
    calls = [call for rank in waiters for call in rank.waits]
    missed = [call for call in set(calls) if any(_lacks(job.ranks[rank], call) for rank in blamed)]
    tally = Counter(calls)
    call = max(missed or calls, key=lambda call: (tally[call], call.comm), default=None)
    return Verdict(cause, tuple(sorted(blamed)), tuple(sorted(r.rank for r in waiters)), call)


def _lacks(rank: RankSnapshot, call: Call) -> bool:
    counts = rank.counts.get(call.comm)
    return counts is None or counts.completed < call.seq
