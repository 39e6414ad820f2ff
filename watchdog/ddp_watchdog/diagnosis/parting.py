"""Finds the call at which ranks parted, when their collectives differ only some calls later.

A collective that only some ranks make pairs with the others' next one, if the two look alike. From
there on, those ranks make each call later than the others, which the calls' lines show. Lines that
merely differ prove nothing, since `if rank == 0: barrier() else: barrier()` is correct.
"""

import os
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ddp_watchdog.diagnosis.wait_graph import has_entered
from ddp_watchdog.model.evidence import Call, JobSnapshot, RankSnapshot
from ddp_watchdog.model.verdict import Cause, Parting, Verdict, odd_ones_out

_MOST_PAIRS = 8  # of ranks to compare
_Trace = dict[int, Call]  # one rank's collectives on one communicator, by their numbers


class _Shift(NamedTuple):
    """A run of extra calls by one rank, the `maker`. Of several, the smallest is the likeliest."""

    seq: int  # of the first call that only one side made
    length: int
    is_stray: bool  # the other side has no such line on record
    is_unusual: bool  # the other side's call is the one that usually comes there
    maker: int
    other: int


def with_parting(verdict: Verdict, job: JobSnapshot) -> Verdict:
    """Return a mismatch at the earlier call where the ranks parted, or else the same verdict."""
    if verdict.cause not in (Cause.MISMATCH, Cause.EXITED, Cause.DEADLOCK):
        return verdict
    for _, (last, one, other) in zip(range(_MOST_PAIRS), _pairs(verdict, job), strict=False):
        if shift := min([*_shifts(one, other, last), *_shifts(other, one, last)], default=None):
            return _verdict_at(shift, last, verdict, job)
    return _blaming_a_skipped_step(verdict, job)


def _blaming_a_skipped_step(verdict: Verdict, job: JobSnapshot) -> Verdict:
    """Breaks a tie between ranks at two steps, if those ahead made no call at the earlier one."""
    if verdict.cause is not Cause.MISMATCH or not (call := verdict.call) or call.step is None:
        return verdict
    if len(verdict.culprits) < len(job.members(call.comm)):
        return verdict
    traces = {number: trace_of(rank, call.comm) for number, rank in job.ranks.items()}
    steps = {n: trace[call.seq].step or 0 for n, trace in traces.items() if call.seq in trace}
    first = min(steps.values(), default=0)
    ahead = tuple(sorted(number for number, step in steps.items() if step > first))
    for number in ahead:
        earlier = [other for other in traces[number].values() if other.seq < call.seq]
        is_usual = any((c.op, c.label, c.step) == (call.op, call.label, first - 1) for c in earlier)
        if not is_usual or any(other.step == first for other in earlier):
            return verdict
    behind = tuple(number for number in verdict.culprits if number not in ahead)
    return replace(verdict, culprits=ahead, waiting=behind) if ahead else verdict


def _pairs(verdict: Verdict, job: JobSnapshot) -> Iterator[tuple[Call, RankSnapshot, RankSnapshot]]:
    """Yield calls at which the fault showed, each with a rank from either side of it."""
    if not (call := verdict.call) or not call.collective:
        return
    culprits = [job.ranks[number] for number in verdict.culprits if number in job.ranks]
    if any(rank.noted and rank.noted.is_exit for rank in culprits):
        return
    waiting = [job.ranks[number] for number in verdict.waiting if number in job.ranks]
    if verdict.cause is Cause.MISMATCH and culprits:
        own = trace_of(culprits[0], call.comm).get(call.seq)
        for rank in sorted(job.ranks.values(), key=lambda rank: rank.rank in verdict.culprits):
            theirs = trace_of(rank, call.comm).get(call.seq)
            if own and theirs and not is_same(own, theirs):
                yield call, culprits[0], rank
                return
    for rank in (*culprits[:1], *waiting[:1], *culprits[-1:], *waiting[-1:]):
        for wait in filter(lambda wait: wait.collective, rank.waits or rank.recent[-1:]):
            members = (job.ranks[n] for n in job.members(wait.comm) if n in job.ranks)
            if absent := next((r for r in members if not has_entered(r, wait)), None):
                yield wait, rank, absent


def trace_of(rank: RankSnapshot, comm: str) -> _Trace:
    """Return the rank's trusted collectives on one communicator, by their numbers.

    A call that is waited for later has a second record. The first is kept, since it has the line.
    """
    trace: _Trace = {}
    trusted_until = rank.counts[comm].trusted_until if comm in rank.counts else 0
    for call in rank.recent:
        has_line = call.seq in trace and trace[call.seq].site
        if call.collective and call.comm == comm and call.seq <= trusted_until and not has_line:
            trace[call.seq] = call
    return trace


def _line(call: Call) -> Hashable:
    """Identify the call's line without its folder, which may differ between hosts."""
    site = call.site
    return site and (os.path.basename(site.file), site.line, site.function)


def _looks_alike(one: Call, other: Call) -> bool:
    return (one.op, one.label, one.arguments) == (other.op, other.label, other.arguments)


def is_same(one: Call, other: Call) -> bool:
    """Whether nothing on record tells the two apart, but for their numbers and times."""
    lines = _line(one), _line(other)
    sizes_agree = one.bytes == other.bytes or bool(one.arguments)
    return _looks_alike(one, other) and sizes_agree and (lines[0] == lines[1] or not all(lines))


def _shifts(maker: RankSnapshot, other: RankSnapshot, last: Call) -> Iterator[_Shift]:
    """Yield each point at which `maker` made extra calls, and then repeated those of `other`."""
    mine = trace_of(maker, last.comm)
    theirs = trace_of(other, last.comm)
    my_lines, their_lines = ({_line(call) for call in trace.values()} for trace in (mine, theirs))

    branches: dict[Hashable, Hashable] = {}  # for a line that only the other has, the maker's

    def agree(one: Call, another: Call) -> bool:
        two_branches = _line(one) not in their_lines and _line(another) not in my_lines
        if two_branches:
            two_branches = branches.setdefault(_line(another), _line(one)) == _line(one)
        return is_same(one, another) or (two_branches and _looks_alike(one, another))

    for seq in sorted(mine.keys() & theirs.keys()):
        if seq >= last.seq or agree(mine[seq], theirs[seq]):
            continue
        if not _looks_alike(mine[seq], theirs[seq]):
            return
        extras: list[Call] = []
        matched = 0
        for place in range(seq, last.seq + 1):
            call = mine.get(place)
            beside = theirs.get(place)
            awaited = theirs.get(seq + matched)
            if not (call and awaited):
                break
            if 0 < matched < len(extras):  # its size may have come from the wrong partner
                awaited = awaited._replace(arguments=call.arguments, bytes=call.bytes)
            if extras and agree(call, awaited):
                matched += 1
            elif not matched and not (extras and beside and is_same(call, beside)):
                extras.append(call)
            elif not any(is_same(call, extra) for extra in extras):
                break
        else:
            if matched:
                is_stray = _line(mine[seq]) not in their_lines
                is_unusual = _is_usual_next(theirs, seq) and not _is_usual_next(mine, seq)
                yield _Shift(
                    seq=seq,
                    length=len(extras),
                    is_stray=is_stray,
                    is_unusual=is_unusual,
                    maker=maker.rank,
                    other=other.rank,
                )


def _is_usual_next(trace: _Trace, seq: int) -> bool:
    """Whether that call has followed the one before it on an earlier occasion."""
    return seq - 1 in trace and any(
        is_same(trace[place - 1], trace[seq - 1]) and is_same(earlier, trace[seq])
        for place, earlier in trace.items()
        if place < seq and place - 1 in trace
    )


def _verdict_at(shift: _Shift, last: Call, verdict: Verdict, job: JobSnapshot) -> Verdict:
    traces = {number: trace_of(rank, last.comm) for number, rank in job.ranks.items()}
    versions = {number: trace[shift.seq] for number, trace in traces.items() if shift.seq in trace}
    made = {number: is_same(call, versions[shift.maker]) for number, call in versions.items()}
    makers, others = ([n for n in sorted(made) if made[n] is side] for side in (True, False))
    culprits = odd_ones_out(made)
    if len(makers) == len(others):  # on a tie, blame the side that broke the usual order
        theirs = traces[shift.other].values()
        extra = versions[shift.maker]
        # A call that was recorded without its line may have been the same one.
        is_unknown = shift.is_stray and any(is_same(call, extra) for call in theirs)
        odd = makers if shift.is_stray or shift.is_unusual else others
        culprits = culprits if is_unknown else odd
    waiting = tuple(sorted(n for n, r in job.ranks.items() if r.waits and n not in culprits))
    usual = versions[shift.other if shift.maker in culprits else shift.maker]
    parting = Parting(tuple(makers), tuple(others), last.seq)
    return Verdict(
        Cause.MISMATCH,
        culprits=tuple(sorted(culprits)),
        waiting=waiting,
        call=usual,
        versions=versions,
        settled=verdict.settled,
        unbreakable=verdict.unbreakable,
        parting=parting,
    )
