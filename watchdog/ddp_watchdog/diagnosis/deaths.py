"""Which of the ranks that have ended was the first, and why it ended."""

from collections import defaultdict
from dataclasses import replace

from ddp_watchdog.diagnosis.blame import blame
from ddp_watchdog.diagnosis.death_order import fell_after_a_kill, host_that_died_first
from ddp_watchdog.diagnosis.interrupted_waits import before_its_release
from ddp_watchdog.diagnosis.proofs import (
    find_early_exits,
)
from ddp_watchdog.diagnosis.timeouts import explain_timeouts
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import ANY, BAD_ARGUMENTS, WHILE_EXITING, JobSnapshot, RankSnapshot
from ddp_watchdog.model.verdict import Cause, Verdict

# The times of deaths this close together do not tell their order.
SAME_MOMENT_S = 0.15


def first_end(job: JobSnapshot) -> Verdict | None:
    """Return the verdict on the ranks that ended first, or None if no rank has ended."""
    by_host: dict[str, list[RankSnapshot]] = defaultdict(list)
    for rank in job.ranks.values():
        if rank.died_silently or rank.cancelled_by or _has_own_failure(rank):
            by_host[rank.host].append(rank)
    # Hosts' clocks are unrelated, so each host has its own first to end.
    firsts = [_earliest(ended) for ended in by_host.values()]
    failed = [min(some, key=_end_time) for f in firsts if (some := [*filter(_has_own_failure, f)])]
    silent = [
        f for f in firsts if not any(map(_has_own_failure, f)) and any(r.died_silently for r in f)
    ]
    if len(silent) == 1:
        failed = [rank for rank in failed if not fell_after_a_kill(rank, silent[0], SAME_MOMENT_S)]
    # A rank that raised and is still there has not made the launcher kill anyone.
    if failed and not (silent and all(rank.alive for rank in failed)):
        return _recorded_failure(job, failed)
    if silent:
        return _silent_deaths(job, [[rank for rank in f if rank.died_silently] for f in silent])
    noticed = [rank for rank in job.ranks.values() if rank.network_failed]
    # MPI also gives up when its peers are cancelled. That would have reached this host too.
    if any(
        rank.died_first
        or rank.timed_out
        or all(
            other.network_failed or _end_time(rank) < _end_time(other)
            for other in by_host.get(rank.host, ())
        )
        for rank in noticed
    ):
        return _network_failure(job, noticed)
    return blame(Cause.CANCELLED, [], job) if firsts else None


def with_hidden_error(conclusion: Conclusion) -> Conclusion:
    """Blame an error that has shown no traceback yet, if it explains a wrong or missing call."""
    job = conclusion.job
    verdict = conclusion.verdict
    noted = {number: rank.noted for number, rank in job.ranks.items() if rank.noted}
    if verdict.cause in (Cause.MISMATCH, Cause.DEADLOCK):
        if len(noted) == len(job.ranks) and len({note.message for note in noted.values()}) == 1:
            return conclusion  # the whole program runs inside an except block
        hidden = {
            number: error
            for number, rank in job.ranks.items()
            if (error := rank.error_behind_its_call)
        }
    elif verdict.cause in (Cause.STALLED, Cause.EXITED):
        hidden = {
            number: note
            for number, note in noted.items()
            if number in verdict.culprits
            if note.kind in ("thread", "leaving")
            if all(call.started < (note.at or 0) for call in job.ranks[number].recent)
        }
    else:
        return conclusion
    if not hidden:
        return conclusion
    failed = {
        number: replace(job.ranks[number], failure=replace(note, kind="exception"))
        for number, note in hidden.items()
    }
    job = replace(job, ranks={**job.ranks, **failed})
    return replace(conclusion, job=job, verdict=blame(Cause.CRASHED, hidden, job))


def before_the_end(job: JobSnapshot) -> JobSnapshot:
    """Return the job as it stood before it was ended from outside."""
    ranks = {
        number: replace(rank, alive=True, cancelled_by="", failure=None)
        if rank.cancelled_by or rank.network_failed or rank.died_silently
        else rank
        for number, rank in job.ranks.items()
    }
    return replace(job, ranks=ranks)


def _has_own_failure(rank: RankSnapshot) -> bool:
    """Whether the rank recorded a failure other than a lost connection or a timeout."""
    return bool(rank.failure) and not rank.network_failed


def _earliest(ended: list[RankSnapshot]) -> list[RankSnapshot]:
    earliest = min(map(_end_time, ended))
    return [rank for rank in ended if _end_time(rank) <= earliest + SAME_MOMENT_S]


def _silent_deaths(job: JobSnapshot, by_host: list[list[RankSnapshot]]) -> Verdict:
    """Choose the culprits among ranks that died without recording why."""
    if short_of_memory := [dead for dead in by_host if dead[0].host in job.out_of_memory]:
        by_host = short_of_memory
    elif own := _ended_themselves(by_host):
        return blame(Cause.CRASHED, own, job)
    elif len(by_host) > 1:  # all but one may be the launcher's work
        if not (first := host_that_died_first(by_host, SAME_MOMENT_S)):
            return blame(Cause.UNDECIDED, [], job)
        by_host = [list(first)]
    dead = [rank for on_host in by_host for rank in on_host]
    dead = [rank for rank in dead if rank.out_of_memory] or dead
    if not job.unseen:  # or this host's first to die may follow another's
        dead = [rank for rank in dead if rank.died_first] or dead
    if (job.size > 1 and len(dead) == len(job.ranks)) or _may_include_cancelled(dead, job):
        return blame(Cause.UNDECIDED, [], job)
    return blame(Cause.CRASHED, [rank.rank for rank in dead], job)


def _ended_themselves(by_host: list[list[RankSnapshot]]) -> list[int]:
    """Of ranks that died together, list those whose exit no launcher or lost peer explains.

    A launcher ends ranks with signals, but a program's handler may answer one with an exit.
    """
    dead = [rank for on_host in by_host for rank in on_host]
    if any(rank.died_first for rank in dead):  # the launcher's way of killing tells more
        return []
    exited = [rank for rank in dead if rank.exit_code]
    in_mpi = [rank for rank in exited if rank.waiting_threads]
    if len(in_mpi) == len(dead):
        return [rank.rank for rank in dead]
    if refused := [rank.rank for rank in in_mpi if rank.exit_code in BAD_ARGUMENTS]:
        return refused
    came_first = len(by_host) == 1 and any(rank.first_to_exit for rank in exited)
    return [rank.rank for rank in exited] if came_first and len(exited) < len(dead) else []


def _may_include_cancelled(dead: list[RankSnapshot], job: JobSnapshot) -> bool:
    """Whether some of the dead may only have been killed by the launcher.

    Its SIGKILL can come before a rank has recorded its SIGTERM. Only a monitor that saw the order
    of the exits can tell such a rank from the one that died first.
    """
    cancelling = {rank.host for rank in job.ranks.values() if rank.cancelled_by}
    return len(dead) > 1 and any(
        rank.host in cancelling and rank.seen_alive_at is None and not rank.out_of_memory
        for rank in dead
    )


def _network_failure(job: JobSnapshot, noticed: list[RankSnapshot]) -> Verdict:
    job = replace(job, ranks={n: before_its_release(rank) for n, rank in job.ranks.items()})
    if gone := find_early_exits(before_the_end(job)):
        return blame(Cause.EXITED, gone, job)
    if any(rank.timed_out for rank in noticed):
        return explain_timeouts(before_the_end(job), noticed)
    if left := _left_before_the_call_was_done(job, noticed):
        return blame(Cause.EXITED, left, job)
    verdict = blame(Cause.UNDECIDED if job.unseen else Cause.TRANSPORT, [], job)
    last_calls = (call for rank in noticed for call in rank.waits or rank.recent[-1:])
    return replace(verdict, call=next(last_calls, verdict.call))


def _left_before_the_call_was_done(job: JobSnapshot, noticed: list[RankSnapshot]) -> set[int]:
    """Find finished ranks that closed their connections while a call still needed them."""
    # One that has had an error in a call may have caught it, and is a victim too.
    finished = {
        rank.rank
        for rank in job.ranks.values()
        if rank.finalising and not rank.failure
        if all(counts.trusted_until >= WHILE_EXITING for counts in rank.counts.values())
    }
    calls = [call for rank in noticed for call in rank.waits if call.op != "init"]
    needed = (job.members(call.comm) if call.peer == ANY else [call.peer] for call in calls)
    return {rank for ranks in needed for rank in ranks if rank in finished}


def _end_time(rank: RankSnapshot) -> float:
    if rank.failure and rank.failure.at is not None:
        return rank.failure.at
    return rank.died_at or 0.0


def _recorded_failure(job: JobSnapshot, firsts: list[RankSnapshot]) -> Verdict:
    failures = [rank.failure for rank in firsts if rank.failure]
    for failure in failures:
        if failure.kind in ("mismatch", "diverged"):
            others = tuple(rank for rank in range(job.size) if rank not in failure.blames)
            return Verdict(Cause(failure.kind), failure.blames, others, failure.call)
    # A fatal signal closes connections, which can make ranks on other hosts raise.
    failures = [failure for failure in failures if failure.kind == "signal"] or failures
    places = {(failure.kind, failure.stack[:1]) for failure in failures}
    # Ranks that fail at the same line share the bug. Any other later failure may be a consequence.
    alike = [
        rank.rank
        for rank in job.ranks.values()
        if rank.failure and (rank.failure.kind, rank.failure.stack[:1]) in places
    ]
    return blame(Cause.CRASHED, alike, job)
