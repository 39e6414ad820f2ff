"""Finds the ranks at the root of a job's waiting, from each rank's shares of its own time.

Ranks that exchange data keep one pace. So whatever the pattern of their calls, the rank that holds
the others up is the one that waits least. No two clocks are compared, and a slow link adds to every
rank's waiting and to no rank's work.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from ddp_watchdog.diagnosis.running.history import PARTS
from ddp_watchdog.model.trends import Pace, Part, Window

LEAST_LOST = 0.1
# Every job spends some time on its input and on its network, and has some jitter.
LEAST_LOST_BY_ALL = 0.2
_LEAST_QUEUED_BY_ALL = 0.3
_IDLE = 0.15  # a rank that works less than this may be there only to serve the others
_ROOT = 0.8  # a rank that works this much waits for nobody that we cannot see
# How much the parts of a window may differ, as a share of the loss, for it to count as even.
_EVEN_OVER_FEW_ROUNDS, _EVEN_OVER_FEW_SECONDS = 0.1, 0.25
_CHANCE_IN_A_ROUND = 1.25  # over four standard deviations, if work varies by 40% either way
_CHANCE_IN_A_SECOND = 0.75  # which makes it a third over 5 s, and a tenth over a minute
_RUNS_AHEAD = 1.15  # times the rate at which its messages are received


class Pattern(Enum):
    """How a job loses time."""

    SOME_RANKS = "some ranks"  # the others wait for them
    ALL_READ = "all read"
    ALL_QUEUE = "all queue"  # for their cores
    ALL_WAIT = "all wait"  # for the network, or for each other in turns; only samples can tell


@dataclass(frozen=True)
class Suspicion:
    """A loss of time that has lasted through a window."""

    pattern: Pattern
    scale_s: int
    ranks: tuple[int, ...]  # the slowest first
    lost: float
    usual: Mapping[int, Part]  # each rank's typical part
    normal_rank: int | None = None  # one to compare with


def suspect(paces: Sequence[Pace], size: int, scale_s: int, parts: int) -> Suspicion | None:
    """Judge the ranks' last `parts` parts at one scale. Each of them must show the loss."""
    windows = {
        pace.rank: window._replace(parts=window.parts[-parts:])
        for pace in paces
        if (window := pace.windows.get(scale_s)) and len(window.parts) >= parts
    }
    if len(windows) < 2:
        return None
    usual = {rank: typical(window.parts) for rank, window in windows.items()}
    if found := _slow_ranks(windows, usual, sees_all=len(windows) == size):
        ranks, lost, normal_rank = found
        return Suspicion(Pattern.SOME_RANKS, scale_s, ranks, lost, usual, normal_rank)
    if len(windows) < size:
        return None
    every_part = [part for window in windows.values() for part in window.parts]
    overall = typical(every_part)
    are_bound = all(pace.is_bound for pace in paces)
    if are_bound and min(part.queued for part in every_part) >= _LEAST_QUEUED_BY_ALL:
        pattern, lost = Pattern.ALL_QUEUE, overall.queued
    elif min(part.input for part in every_part) >= LEAST_LOST_BY_ALL:
        pattern, lost = Pattern.ALL_READ, overall.input
    elif min(part.waited for part in every_part) >= LEAST_LOST_BY_ALL / 2:
        pattern, lost = Pattern.ALL_WAIT, overall.waited
    else:
        return None
    ranks = tuple(sorted(windows))
    return Suspicion(pattern, scale_s, ranks, lost, usual) if lost >= LEAST_LOST_BY_ALL else None


def typical(parts: Sequence[Part]) -> Part:
    """Return the median of each share."""
    return Part(*map(statistics.median, zip(*parts, strict=True)))


def _slow_ranks(
    windows: Mapping[int, Window], usual: Mapping[int, Part], sees_all: bool
) -> tuple[tuple[int, ...], float, int] | None:
    """Return the slow ranks, the share of the time that they cost, and a normal rank."""
    in_step = (rank for rank in windows if not _runs_ahead(rank, windows))
    ordered = sorted(in_step, key=lambda rank: usual[rank].waited)
    least = usual[ordered[0]].waited if ordered else 1.0
    waiting = [rank for rank in ordered if usual[rank].waited >= least + LEAST_LOST]
    if not waiting or not (sees_all or 1 - least >= _ROOT):
        return None
    normal_rank = waiting[(len(waiting) - 1) // 2]
    lost = usual[normal_rank].waited - least
    slow = tuple(rank for rank in ordered if usual[rank].waited < least + lost / 2)
    others = ordered[len(slow) :]
    # Even the slow ranks' best parts must be worse than the others' worst.
    floor = statistics.median(min(part.waited for part in windows[rank].parts) for rank in others)
    ceiling = max(part.waited for part in windows[slow[0]].parts)
    if floor - ceiling < lost / 3 or _are_served(slow, others, windows, usual):
        return None
    is_chance = _may_be_chance(windows[slow[0]], windows[normal_rank], lost)
    return None if is_chance else (slow, lost, normal_rank)


def _may_be_chance(slow: Window, normal: Window, lost: float) -> bool:
    """Whether a healthy job could show this loss. The longer it lasts, the smaller it may be.

    Where the work varies, as with sequences of any length, a rank can be last a few times over. And
    a core that shares its caches with other jobs can be slower for some seconds. Neither is even.
    """
    waits = ([part.waited for part in window.parts] for window in (slow, normal))
    unevenness = max(max(shares) - min(shares) for shares in waits) / lost
    rounds = PARTS * max(slow.rounds_per_part, normal.rounds_per_part, 1)
    if unevenness > _EVEN_OVER_FEW_ROUNDS and lost < _CHANCE_IN_A_ROUND / math.sqrt(rounds):
        return True
    own, usual = typical(slow.parts), typical(normal.parts)
    has_a_reason = max(own.input - usual.input, own.gc - usual.gc) >= lost / 2
    is_small = lost < _CHANCE_IN_A_SECOND / math.sqrt(PARTS * own.seconds)
    return unevenness > _EVEN_OVER_FEW_SECONDS and is_small and not has_a_reason


def _runs_ahead(rank: int, windows: Mapping[int, Window]) -> bool:
    """Whether the rank's messages pile up, so that it never waits and yet nobody waits for it."""
    sent = windows[rank].sent
    taken = {peer: windows[peer].received.get(rank) for peer in sent if peer in windows}
    known = {peer: rate for peer, rate in taken.items() if rate}
    return bool(known) and all(sent[peer] > _RUNS_AHEAD * rate for peer, rate in known.items())


def _are_served(
    slow: Sequence[int],
    others: Sequence[int],
    windows: Mapping[int, Window],
    usual: Mapping[int, Part],
) -> bool:
    """Whether it may be the others' job to wait, as a manager's is to wait for its workers."""
    takes_any = {rank for rank, window in windows.items() if window.receives_from_any}
    if takes_any and takes_any.isdisjoint(slow):
        return True
    if len(slow) < len(others):
        return False
    if all(usual[rank].steps for rank in (*slow, *others)):  # they all train
        return len(slow) > 2 * len(others)
    return len(slow) > len(others) or any(1 - usual[rank].waited < _IDLE for rank in others)
