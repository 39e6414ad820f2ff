"""Tells why a job is slow, from its ranks' shares of time and from short samples."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ddp_watchdog.diagnosis.running.slowness import (
    LEAST_LOST,
    LEAST_LOST_BY_ALL,
    Pattern,
    Suspicion,
    typical,
)
from ddp_watchdog.model.evidence import Frame
from ddp_watchdog.model.finding import Why
from ddp_watchdog.model.training import Round
from ddp_watchdog.model.trends import (
    WAITS,
    Doing,
    Line,
    Link,
    Pace,
    Part,
    Profile,
    SampleRequest,
    Samples,
)

_EXPLAINS = 0.4  # of the lost time
_NOTABLE_LINE = 0.2  # likewise
_SHORTEST_SAMPLING_S, _LONGEST_SAMPLING_S = 2, 120
_FEWEST_ROUNDS = 8
_MATCH = 0.3  # how far a line's share may be from the one that is looked for


@dataclass(frozen=True, kw_only=True)
class Slowness:
    """A loss of time with its reason."""

    pattern: Pattern
    ranks: tuple[int, ...]
    why: Why
    lost: float
    step_s: float | None  # the length of a step, if the program makes any
    where: Frame | None = None
    profile: Profile = field(default_factory=Profile)  # of the first rank
    link: tuple[str, str, Link] | None = None  # with the hosts at its two ends


def what_to_sample(suspicion: Suspicion, number: int) -> SampleRequest:
    """Ask for two parts' worth of samples, of the first suspect and of a rank to compare with."""
    part_s = suspicion.usual[suspicion.ranks[0]].seconds
    seconds = min(max(round(2 * part_s), _SHORTEST_SAMPLING_S), _LONGEST_SAMPLING_S)
    normal = () if suspicion.normal_rank is None else (suspicion.normal_rank,)
    wants_waits = suspicion.pattern is Pattern.ALL_WAIT
    return SampleRequest(number, seconds, (suspicion.ranks[0], *normal), wants_waits)


def find_reason(suspicion: Suspicion, samples: Sequence[Samples], pace: Pace) -> Slowness | None:
    """Return None if the samples do not bear the suspicion out. `pace` is the sampled suspect's."""
    profiles = {rank: profile for host in samples for rank, profile in host.profiles.items()}
    profile = profiles.get(pace.rank, Profile())
    own = suspicion.usual[pace.rank]
    ranks, lost = suspicion.ranks, suspicion.lost
    where = link = None
    if suspicion.pattern is Pattern.SOME_RANKS:
        if _only_waits_unseen(profile, own, lost, pace.on_gpu):
            return None
        # The rank that was typical when the samples were asked for need not be so now.
        normal = [rank for rank in profiles if rank not in ranks]
        normal.sort(key=lambda rank: rank != suspicion.normal_rank)
        extra = _extra_lines(profile, profiles[normal[0]] if normal else Profile())
        slow = set(ranks)
        others = typical([part for rank, part in suspicion.usual.items() if rank not in slow])
        why = _why(own, others, lost, extra if profile.lines else None, pace.on_gpu)
        # Ranks that are slow for another reason get a finding of their own, later.
        kinds = {rank: _why(suspicion.usual[rank], others, lost) for rank in ranks}
        ranks = (pace.rank, *(r for r in ranks if r != pace.rank and kinds[r] is kinds[pace.rank]))
        where = _line_for(why, profile, extra, lost)
    elif suspicion.pattern is Pattern.ALL_READ:
        why = Why.INPUT
        where = _line_for(why, profile, profile.lines, lost)
    elif suspicion.pattern is Pattern.ALL_QUEUE:
        why = Why.CPU
    elif turns := _late_in_turns(samples, suspicion):
        shares, why, lost = turns
        ranks = tuple(sorted(shares))
        where = _line_of_turns(why, profile, shares.get(pace.rank, 0.0))
    elif link := _slow_link(samples, lost):
        ranks, why = (), Why.NETWORK
    else:
        return None
    return Slowness(
        pattern=suspicion.pattern,
        ranks=ranks,
        why=why,
        lost=lost,
        step_s=own.seconds / own.steps if own.steps else None,
        where=where,
        profile=profile,
        link=link,
    )


def _only_waits_unseen(profile: Profile, own: Part, lost: float, on_gpu: bool) -> bool:
    """Whether the suspect's extra time is itself a wait, of a kind that its journal misses."""
    waiting = sum(line.share for line in profile.lines if line.doing is Doing.WAITING)
    return not on_gpu and waiting - own.waited >= 0.7 * lost


def _extra_lines(slow: Profile, normal: Profile) -> list[Line]:
    """Return by how much each line's share is larger on the slow rank, apart from waits."""
    usual = {line[:2]: line.share for line in normal.lines}
    lines = (line for line in slow.lines if line.doing not in WAITS)
    return [line._replace(share=line.share - usual.get(line[:2], 0.0)) for line in lines]


def _why(
    own: Part, others: Part, lost: float, extra: Sequence[Line] | None = None, on_gpu: bool = False
) -> Why:
    """Compare a slow rank's typical part with that of the ranks that are not slow."""
    enough = _EXPLAINS * lost
    if on_gpu and own.gpu_idle < enough:  # its GPU never ran out of work, so its host kept up
        return Why.GPU
    # A crowded core makes everything else longer too, and a loader may collect garbage.
    if own.queued - others.queued >= enough:
        return Why.CPU
    if own.gc - others.gc >= enough:
        return Why.GC
    # In a program of mpi4py nothing times the loader, so only the samples show it.
    sampled_input = sum(line.share for line in extra or () if line.doing is Doing.INPUT)
    if max(own.input - others.input, sampled_input) >= enough:
        return Why.INPUT
    host_is_normal = extra is not None and sum(max(x.share, 0) for x in extra) < enough / 2
    return Why.GPU if on_gpu and host_is_normal else Why.CODE


def _line_for(why: Why, profile: Profile, lines: Iterable[Line], lost: float) -> Frame | None:
    """Return the line with the most extra time, if that is a notable part of the loss."""
    if why is Why.GPU:
        return None
    if why is Why.INPUT and profile.worker_lines:
        return max(profile.worker_lines, key=lambda line: line.share).frame
    fitting = [line for line in lines if why is not Why.INPUT or line.doing is Doing.INPUT]
    top = max(fitting, key=lambda line: line.share, default=None)
    return top.frame if top and top.share >= _NOTABLE_LINE * lost else None


def _late_in_turns(
    samples: Sequence[Samples], suspicion: Suspicion
) -> tuple[dict[int, float], Why, float] | None:
    """Find ranks of which each is the last in some rounds.

    Return the share of the time that each is late for, the reason, and the share that is lost.
    """
    rounds = {rank: own for host in samples for rank, own in host.rounds.items()}
    if rounds.keys() != suspicion.usual.keys():
        return None
    common = set.intersection(*map(set, rounds.values()))
    waited_s = lost_s = 0.0
    late: dict[int, list[Round]] = defaultdict(list)  # by how much it exceeded the others
    for number in common:
        each = {rank: own[number] for rank, own in rounds.items()}
        last = min(each, key=lambda rank: each[rank].waited_s)
        mean_s = statistics.fmean(one.waited_s for one in each.values())
        own = each.pop(last)
        others = Round(*map(statistics.median, zip(*each.values(), strict=True)))
        waited_s += mean_s
        # Where all but one wait little, the others were not held up by that one.
        lost_s += min(mean_s, others.waited_s) - own.waited_s
        late[last].append(
            Round(
                others.waited_s - own.waited_s, own.input_s - others.input_s, own.gc_s - others.gc_s
            )
        )
    if len(common) < _FEWEST_ROUNDS or not waited_s:
        return None
    length_s = waited_s / suspicion.lost
    if lost_s / length_s < LEAST_LOST_BY_ALL:
        return None
    shares = {rank: sum(r.waited_s for r in own) / length_s for rank, own in late.items()}
    total = Round(*map(sum, zip(*(r for own in late.values() for r in own), strict=True)))
    fair = total.waited_s / length_s / len(rounds)
    culprits = {rank: share for rank, share in shares.items() if share >= fair / 3}
    if len(culprits) < 2:  # that is one slow rank, or one pause, which the windows judge better
        return None
    return culprits, _why_in_turns(total, suspicion, length_s), lost_s / length_s


def _why_in_turns(total: Round, suspicion: Suspicion, length_s: float) -> Why:
    enough_s = _EXPLAINS * total.waited_s
    if total.gc_s >= enough_s:
        return Why.GC
    if total.input_s >= enough_s:
        return Why.INPUT
    queued = typical(list(suspicion.usual.values())).queued
    return Why.CPU if queued >= max(enough_s / length_s / 2, LEAST_LOST) else Why.CODE


def _line_of_turns(why: Why, profile: Profile, late: float) -> Frame | None:
    """No rank is normal, so look for the one line that takes as long as the rank is late."""
    if why is Why.INPUT:
        return _line_for(why, profile, profile.lines, late)
    lines = (line for line in profile.lines if line.doing not in WAITS and not profile.are_calls)
    matching = [line for line in lines if abs(line.share - late) <= _MATCH * late]
    return matching[0].frame if len(matching) == 1 and why is not Why.CPU else None


def _slow_link(samples: Sequence[Samples], lost: float) -> tuple[str, str, Link] | None:
    """Return the link that was busiest, if data was on its way for much of the waiting."""
    hosts = {address: host.host for host in samples for address in host.addresses}
    busy = (host for host in samples if host.in_transit >= max(lost / 2, LEAST_LOST))
    links = [(h.host, hosts[x.address], x) for h in busy for x in h.links if x.address in hosts]
    return max(links, key=lambda found: found[2].in_transit, default=None)


def lines_of(doings: Sequence[tuple[Frame | None, Doing]], most: int = 32) -> tuple[Line, ...]:
    """Turn a rank's samples into the shares of its commonest lines."""
    counts = Counter(doings).most_common(most)
    return tuple(Line(*key, round(count / len(doings), 3)) for key, count in counts)
