"""Faults that the journals alone prove: ranks made different calls, or one left too early."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from ddp_watchdog.diagnosis.unmade_calls import find_unmade_call
from ddp_watchdog.diagnosis.wait_graph import has_entered, is_answered
from ddp_watchdog.model.evidence import (
    ANY,
    APART_FROM_TYPES,
    TYPES_UNKNOWN,
    UNKNOWN_ARGUMENTS,
    Call,
    JobSnapshot,
    Kind,
    RankSnapshot,
    Teardown,
    Traffic,
    comparable_op,
    takes_raw_bytes,
)
from ddp_watchdog.model.verdict import Cause, Verdict, odd_ones_out

# No rank can finish one of these before every rank has entered it.
# A correct program must expect the same of the calls on windows and files.
_SYNCHRONISING = re.compile(
    r"i?(barrier|allreduce|allgather|alltoall|reduce_scatter.*|split|dup)(_init)?|(win|file)_.*"
)
_LAUNCHER_ACTS_S = 10.0  # a launcher that ends a job for a rank's exit does so within this time
_AMOUNT = re.compile(r"(?:(?P<operator>.+) of )?[\d,]+ (?P<type>\w+)(?P<rest>.*)")


def find_mismatch(job: JobSnapshot) -> Verdict | None:
    """Find the first collective on which the ranks' journals disagree."""
    by_place: dict[tuple[str, int], dict[int, Call]] = defaultdict(dict)
    for rank in job.ranks.values():
        for call in rank.recent:
            if call.kind is Kind.COLLECTIVE:
                counts = rank.counts.get(call.comm)
                if counts and call.seq <= counts.trusted_until:
                    by_place[call.comm, call.seq].setdefault(rank.rank, call)
    first = None
    for (comm, _), versions in sorted(by_place.items(), key=lambda item: item[0][1]):
        views = _views(versions)
        if (culprits := odd_ones_out(views)) and (
            not (first and first.call) or comm == first.call.comm
        ):
            verdict = _mismatch(job, versions, views, culprits)
            if verdict.settled:
                return verdict
            # A rank that is far ahead has lost that record, but a later call may show its side.
            first = first or verdict
    return first or find_unmade_call(job)


def _views(versions: dict[int, Call]) -> dict[int, Hashable]:
    """Choose what to compare for each rank: its op and arguments, or else its history."""
    views: dict[int, Hashable] = {rank: comparable_op(call.op) for rank, call in versions.items()}
    calls = {rank: call for rank, call in versions.items() if call.arguments != UNKNOWN_ARGUMENTS}
    known: dict[int, Hashable] = {r: (views[r], call.arguments) for r, call in calls.items()}
    if _differ(known) and (raw := {rank for rank, call in calls.items() if _is_raw(call)}):
        # Raw bytes match any type, so those ranks have no say on it.
        untyped = {rank: _apart_from_type(call) for rank, call in calls.items()}
        known = untyped if _differ(untyped) else {r: known[r] for r in known.keys() - raw}
    if _differ(known) and (len(calls) == len(views) or not _differ(views)):
        return known
    if _differ(views):
        return views
    histories = {rank: call.history for rank, call in versions.items() if call.history}
    untyped = {rank: history & APART_FROM_TYPES for rank, history in histories.items()}
    typed = {rank: history for rank, history in histories.items() if not history & TYPES_UNKNOWN}
    return untyped if _differ(untyped) else dict(typed)


def _differ(views: dict[int, Hashable]) -> bool:
    return len(set(views.values())) > 1


def _is_raw(call: Call) -> bool:
    amount = _AMOUNT.fullmatch(call.arguments)
    return bool(amount and amount["type"] == "bytes" and takes_raw_bytes(amount["operator"] or ""))


def _apart_from_type(call: Call) -> Hashable:
    amount = _AMOUNT.fullmatch(call.arguments)
    return call.op, call.bytes, amount.group("operator", "rest") if amount else call.arguments


def _mismatch(
    job: JobSnapshot, versions: dict[int, Call], views: dict[int, Hashable], culprits: list[int]
) -> Verdict:
    (usual, most), (_, next_most) = Counter(views.values()).most_common(2)
    call = next(versions[rank] for rank in sorted(views) if views[rank] == usual)
    absent = len(job.members(call.comm)) - len(versions)
    blamed = set(culprits)
    waiting = sorted(r.rank for r in job.ranks.values() if r.waits and r.rank not in blamed)
    settled = absent <= 0 or most > next_most + absent
    return Verdict(
        Cause.MISMATCH,
        tuple(sorted(blamed)),
        tuple(waiting),
        call,
        versions=versions,
        settled=settled,
    )


def few_in_other_collectives(job: JobSnapshot, cycle: Sequence[int]) -> list[int]:
    """In a cycle, list the ranks outside the collective that most wait in. A tie gives none."""
    places = {
        number: frozenset((c.comm, c.seq) if c.collective else None for c in rank.waits if c.main)
        for number, rank in job.ranks.items()
        if rank.waits
    }
    if any(not places[number] or None in places[number] for number in cycle):
        return []
    in_cycle = {places[number] for number in cycle}
    odd = odd_ones_out({number: place for number, place in places.items() if place in in_cycle})
    return odd if set(cycle) - set(odd) else []


def is_unbreakable(job: JobSnapshot, cycle: Sequence[int]) -> bool:
    """Whether every member is sure to stay in a collective until another member joins it."""

    def is_held(rank: RankSnapshot) -> bool:
        return not rank.may_move_on and all(
            call.main
            and not call.either
            and call.collective
            and (call.kind is Kind.CHECKED or _SYNCHRONISING.fullmatch(call.op))
            for call in rank.waits
        )

    return not job.unseen and all(is_held(job.ranks[number]) for number in cycle)


def find_failed_exits(job: JobSnapshot) -> list[int]:
    """List the ranks that left with an error code while others had not finished."""
    failed = {r.rank for r in job.ranks.values() if r.noted and r.noted.kind == "exit"}
    unfinished = any(not r.finalising and r.rank not in failed for r in job.ranks.values())
    return sorted(failed) if unfinished else []


def find_unfinalised_exits(job: JobSnapshot) -> list[int]:
    """List the ranks that left without MPI_Finalize, if the launcher then ended others for it."""
    noted = [r for r in job.ranks.values() if r.noted and r.noted.kind == "unfinalised"]
    gone = [rank for rank in noted if not rank.alive]
    ended = [r for r in job.ranks.values() if r.died_silently or r.cancelled_by or r.network_failed]
    unrelated = any(
        not 0 <= other.died_at - rank.died_at <= _LAUNCHER_ACTS_S
        for other, rank in itertools.product(ended, gone)
        if other.host == rank.host and other.died_at and rank.died_at
    )
    failed = any(rank.failure and not rank.network_failed for rank in job.ranks.values())
    return sorted(r.rank for r in noted) if gone and ended and not (unrelated or failed) else []


def find_early_exits(job: JobSnapshot) -> set[int]:
    """Find finished ranks whose counts show that they never made a call that another waits in."""
    finished = {rank.rank: rank for rank in job.ranks.values() if rank.finalising}
    gone: set[int] = set()
    checked: set[tuple[str, int]] = set()
    # A waiter that is itself finalising calls from an exit handler, which the others may yet reach.
    # But a GPU may still be in an earlier call, for which destroy_process_group then waits.
    for rank in (r for r in job.ranks.values() if finished and r.alive):
        calls = [call for call in rank.waits if call.main]
        if rank.finalising:
            calls = [c for c in calls if c in rank.polled and rank.teardown is Teardown.LIBRARY]
        leavers = []
        for call in calls:
            if call.collective and not call.either:
                if (call.comm, call.seq) in checked:
                    continue
                checked.add((call.comm, call.seq))
            leavers.append(_left_without(job, finished, rank, call))
        if calls and (all(leavers) or not calls[0].either):
            gone.update(*leavers)
    return gone


def _left_without(
    job: JobSnapshot, finished: dict[int, RankSnapshot], waiter: RankSnapshot, call: Call
) -> list[int]:
    """List the finished ranks that never did their part of this call."""
    if call.collective:
        members = [finished[rank] for rank in job.members(call.comm) if rank in finished]
        trusted = [r for r in members if _trusts(r, call)] if _trusts(waiter, call) else []
        return [rank.rank for rank in trusted if not has_entered(rank, call)]
    if call.kind is Kind.SEND:
        # The sending half of a Sendrecv may be done already, unanswered, if it was small.
        unanswered = call.op != "sendrecv" and not is_answered(job, waiter.rank, call)
        return [call.peer] if call.peer in finished and unanswered else []
    if call.kind is not Kind.RECEIVE:
        return []
    senders = job.members(call.comm) if call.peer == ANY else [call.peer]
    if len(senders) > len(finished) + 1:
        return []
    senders = [rank for rank in senders if rank != waiter.rank]
    if not all(rank in finished for rank in senders):
        return []

    def unread(peer: RankSnapshot) -> int:
        sent = peer.traffic.get(waiter.rank, Traffic()).sent
        return sent - waiter.traffic.get(peer.rank, Traffic()).received

    if all(unread(finished[rank]) <= 0 for rank in senders):
        return senders
    # Receives from any source cannot be credited to a sender, but the totals still tell.
    from_anyone = waiter.traffic.get(ANY, Traffic()).received
    drained = from_anyone and not job.unseen and sum(map(unread, job.ranks.values())) <= from_anyone
    return senders if drained else []


def _trusts(rank: RankSnapshot, call: Call) -> bool:
    counts = rank.counts.get(call.comm)
    return counts is None or counts.trusted_until >= call.seq
