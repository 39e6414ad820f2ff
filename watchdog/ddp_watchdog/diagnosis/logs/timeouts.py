"""Works out which rank, and which group, each of NCCL's timeouts is about."""

from collections import defaultdict
from dataclasses import replace

from ddp_watchdog.model.log_evidence import WORLD, Fact, GroupStatus, LogEvidence, Timeout


def with_places(evidence: LogEvidence) -> LogEvidence:
    """Return the evidence with one timeout for each rank, whose call names its group."""
    timeouts, statuses = evidence.of(Timeout), evidence.of(GroupStatus)
    if all(timeout.rank is None for timeout in timeouts) and _has_one_group(timeouts, statuses):
        # An old log has no global ranks. But in the world group, they are the group's ranks.
        timeouts = [replace(timeout, rank=timeout.rank_in_group) for timeout in timeouts]
        statuses = [replace(s, rank=s.rank_in_group) if s.rank is None else s for s in statuses]
    statuses = [replace(status, group=_name_of(status)) for status in statuses]
    groups = {(status.rank, status.failed): status.group for status in statuses}
    named = {_essence(timeout) for timeout in timeouts if timeout.rank is not None}
    first: dict[object, Timeout] = {}
    for timeout in timeouts:
        if timeout.rank is None and _essence(timeout) in named:
            continue  # the same line again, as the process ends
        in_world = timeout.rank_in_group in (None, timeout.rank)
        group = groups.get((timeout.rank, timeout.call.seq), WORLD if in_world else "")
        placed = replace(timeout, call=timeout.call._replace(comm=group))
        first.setdefault(_essence(timeout) if timeout.rank is None else timeout.rank, placed)
    others = [fact for fact in evidence.facts if not isinstance(fact, Timeout | GroupStatus)]
    facts: list[Fact] = [*others, *_without_shared_names([*first.values()]), *statuses]
    return replace(evidence, facts=sorted(facts, key=lambda f: (f.quote.file, f.quote.line)))


def _essence(timeout: Timeout) -> object:
    return timeout.rank_in_group, timeout.call, timeout.ran_ms


def _has_one_group(timeouts: list[Timeout], statuses: list[GroupStatus]) -> bool:
    """In one group no two ranks have the same number."""
    reports: dict[int | None, set[object]] = defaultdict(set)
    for timeout in timeouts:
        reports[timeout.rank_in_group].add(_essence(timeout))
    in_world = all(status.group == WORLD for status in statuses if status.failed is not None)
    return in_world and all(len(each) == 1 for each in reports.values())


def _name_of(status: GroupStatus) -> str:
    """An older torch numbers its groups on each rank separately. "" is a group with no name."""
    return status.group if status.is_named_alike or status.rank == status.rank_in_group else ""


def _without_shared_names(timeouts: list[Timeout]) -> list[Timeout]:
    """The groups of one split can share a name. It shows when two ranks have the same place."""
    places: dict[tuple[str, int | None], int] = defaultdict(int)
    for timeout in timeouts:
        places[timeout.call.comm, timeout.rank_in_group] += timeout.rank_in_group is not None
    shared = {group for (group, _), count in places.items() if count > 1} - {WORLD}
    return [
        replace(timeout, call=timeout.call._replace(comm=""))
        if timeout.call.comm in shared or timeout.rank is None
        else timeout
        for timeout in timeouts
    ]
