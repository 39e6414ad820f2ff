"""How many ranks a job had, and whose output we have. Silence means nothing without both."""

from collections import defaultdict
from dataclasses import dataclass

from ddp_watchdog.model.log_evidence import (
    WORLD,
    Event,
    Exit,
    LogEvidence,
    Reporter,
    StallWarning,
    Timeout,
)


@dataclass(frozen=True)
class Extent:
    """If the size is not known, it is the least that it can be."""

    size: int
    is_known: bool
    covered: frozenset[int]  # the ranks whose lines would be in these logs, had they written any


def find_extent(evidence: LogEvidence) -> Extent:
    under_torchrun = _ranks_of_summaries(evidence)
    named = {fact.rank for fact in evidence.facts if fact.rank is not None}
    dumped = {dump.rank for dump in evidence.dumps}
    warned = {r for w in evidence.of(StallWarning) for _, ranks in w.tensors for r in ranks}
    least = max({*named, *dumped, *warned, *evidence.heard, *under_torchrun}, default=-1) + 1
    timeouts = evidence.of(Timeout)
    # DeepSpeed and others make their calls in a copy of the world group.
    counts_as_the_world = all(each.rank == each.rank_in_group for each in timeouts)
    stated = [
        evidence.stated_size,
        *(len(dump.groups.get(WORLD, ())) for dump in evidence.dumps),
        *(timeout.group_size for timeout in timeouts if counts_as_the_world),
    ]
    size = max(least, *stated)
    covered = {*named, *dumped, *evidence.heard, *under_torchrun}
    writers: dict[str, set[int | None]] = defaultdict(set)
    for fact in evidence.facts:
        writers[fact.quote.file].add(fact.rank)
    # A log that several ranks share holds the whole job's output, unless each host has its own.
    is_shared = any(len(ranks - {None}) > 1 for ranks in writers.values())
    if is_shared or (len(dumped) > 1 and not writers):
        covered.update(range(size))
    is_known = size > 0 and (size in stated or len(under_torchrun) == size)
    return Extent(size, is_known, frozenset(covered))


def _ranks_of_summaries(evidence: LogEvidence) -> set[int]:
    """Return the ranks of the hosts whose torchrun has printed its summary.

    An older torch leaves out the ranks that it has ended itself, but prints a line for each.
    """
    entries = [each for each in evidence.of(Exit) if each.reporter is Reporter.SUMMARY]
    hosts: dict[int, list[Exit]] = defaultdict(list)  # by their first rank
    for entry in entries:
        hosts[(entry.rank or 0) - (entry.local_rank or 0)].append(entry)
    ranks: set[int] = set()
    for first, listed in hosts.items():
        file = listed[0].quote.file
        is_alone = sum(each.quote.file == file for each in entries) == len(listed)
        ended = (n.pid for n in evidence.notices(Event.ENDS_PROCESS) if n.quote.file == file)
        processes = {*(each.pid for each in listed), *(ended if is_alone else ())}
        count = max(len(processes), *((each.local_rank or 0) + 1 for each in listed))
        ranks.update(range(max(first, 0), first + count))
    return ranks
