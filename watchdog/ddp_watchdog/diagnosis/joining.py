"""Finds ranks that passed `init_process_group` a rank or a size that can never make a group."""

from collections import Counter, defaultdict

from ddp_watchdog.model.evidence import Call, JobSnapshot, Place
from ddp_watchdog.model.verdict import Cause, Verdict, odd_ones_out


def find_wrong_places(job: JobSnapshot) -> Verdict | None:
    """Blame the ranks that gave a different world size, or another process's rank.

    Ranks are compared by store. A call's label names its store, and is empty for the launcher's.
    """
    calls: dict[int, Call] = {}
    by_store: dict[str, dict[int, Place]] = defaultdict(dict)
    for number, rank in sorted(job.ranks.items()):
        for call in rank.waits:
            if place := Place.of(call):
                calls[number] = call
                by_store[call.label][number] = place
    for store, places in by_store.items():
        given = Counter(place.rank for place in places.values())
        duplicates = [number for number, place in places.items() if given[place.rank] > 1]
        culprits = odd_ones_out({number: place.size for number, place in places.items()})
        # Of two processes with one rank, the launcher may have given it to one.
        culprits = culprits or [number for number in duplicates if places[number].rank != number]
        # Processes that we cannot see may come to any store but the launcher's own.
        if not culprits and len(places) == job.size and not store:
            culprits = [number for number, place in places.items() if place.size > job.size]
        if culprits:
            waiting = tuple(number for number in places if number not in culprits)
            return Verdict(Cause.MISMATCH, tuple(culprits), waiting, calls[culprits[0]])
    return None


def find_failed_repeat(job: JobSnapshot, call: Call | None) -> Call | None:
    """Return the second or later `init_process_group` that the failure of this call is due to.

    Its store still holds the addresses of the group before. A rank that reads those fails in that
    very call, or loses its connection in the first call that follows.
    """
    if call and call.op == "init":
        return call if call.seq > 1 else None
    for rank in job.ranks.values():
        if call and rank.network_failed and not rank.timed_out and len(rank.recent) > 1:
            before, last = rank.recent[-2:]
            if before.op == "init" and before.seq > 1 and last.comm == call.comm:
                return before
    return None
