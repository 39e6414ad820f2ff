"""Finds a last collective that some ranks never made, and that MPI let the others through."""

import re

from ddp_watchdog.diagnosis.parting import trace_of
from ddp_watchdog.model.evidence import (
    MAY_PASS_ALONE,
    NO_LIMIT,
    Call,
    JobSnapshot,
    Kind,
    RankSnapshot,
)
from ddp_watchdog.model.verdict import Cause, Parting, Verdict, odd_ones_out


def find_unmade_call(job: JobSnapshot) -> Verdict | None:
    """Compare the ranks' final counts.

    It finds nothing until every rank has ended without error.
    """
    if not all(map(_has_ended_well, job.ranks.values())):
        return None
    for comm in sorted({name for rank in job.ranks.values() for name in rank.counts}):
        members = [job.ranks[number] for number in job.members(comm) if number in job.ranks]
        counts = [rank.counts.get(comm) for rank in members]
        entered = [each.entered for each in counts if each and each.trusted_until == NO_LIMIT]
        differ = len(entered) == len(members) and len(set(entered)) > 1
        if differ and (verdict := _verdict(job, comm, members, min(entered) + 1)):
            return verdict
    return None


def _has_ended_well(rank: RankSnapshot) -> bool:
    failed = rank.failure or rank.cancelled_by or (rank.noted and rank.noted.is_exit)
    return rank.finalising and not (failed or rank.waits)


def _verdict(job: JobSnapshot, comm: str, members: list[RankSnapshot], seq: int) -> Verdict | None:
    made = {rank.rank: rank.counts[comm].entered >= seq for rank in members}
    versions = {}
    for rank in filter(lambda rank: made[rank.rank], members):
        counts = rank.counts[comm]
        trace = trace_of(rank, comm)
        surplus = [call for place, call in sorted(trace.items()) if place >= seq]
        if not surplus or counts.completed < counts.entered:
            return None
        if not all(_needed_nobody(call, rank.rank, made) for call in surplus):
            return None
        versions[rank.rank] = surplus[0]
    makers, others = (tuple(n for n in made if made[n] is side) for side in (True, False))
    unseen = len(job.members(comm)) - len(members)
    return Verdict(
        Cause.MISMATCH,
        tuple(sorted(odd_ones_out(made))),
        call=versions[makers[0]],
        versions=versions,
        settled=not unseen or abs(len(makers) - len(others)) > unseen,
        parting=Parting(makers, others),
    )


def _needed_nobody(call: Call, rank: int, made: dict[int, bool]) -> bool:
    """Whether the rank could finish the call without the ranks that seem to have skipped it."""
    if not (call.kind is Kind.COLLECTIVE and call.main and MAY_PASS_ALONE.fullmatch(call.op)):
        return False
    if call.comm != "world" or not (root := re.search(r"root (\d+)", call.arguments)):
        return True
    if "bcast" in call.op or "scatter" in call.op:
        return made.get(int(root[1]), True)
    return int(root[1]) != rank
