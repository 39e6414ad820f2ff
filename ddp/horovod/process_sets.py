"""Subsets of the ranks. Each has a communicator of its own, and matches its own calls."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

from ddp.horovod.errors import BadValue
from ddp.horovod.negotiation import Negotiator
from ddp.horovod.terms import Terms
from ddp.session import current_session

# These number the communicators' names, since no two may have the same.
_starts = itertools.count(1)
_additions = itertools.count(1)


class ProcessSet:
    """A subset of the ranks, for `init(process_sets=...)` or `add_process_set`.

    `size`, `rank` and `included` return None until the set has been registered by one of those.
    """

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        ranks = list(ranks_or_comm) if isinstance(ranks_or_comm, Iterable) else None
        if ranks is None or not all(isinstance(rank, Integral) for rank in ranks):
            raise BadValue(
                f"ProcessSet got {ranks_or_comm!r}.\nGive a list of ranks, such as [0, 2]."
            )
        self.ranks = sorted(map(int, ranks))
        self.process_set_id: int | None = None

    def size(self) -> int | None:
        """Return the number of ranks in the set."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """Return this rank's place in the set."""
        return None if self.process_set_id is None else negotiator_of(self).group.rank

    def included(self) -> bool | None:
        return None if self.process_set_id is None else current_session().rank in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


@dataclass
class _Registered:
    sets: list[ProcessSet]  # all with the same ranks
    negotiator: Negotiator | None  # None outside the set


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0
_registry: dict[int, _Registered] = {}


def is_initialized() -> bool:
    return bool(_registry)


def start(process_sets: Iterable[ProcessSet | Iterable[int]]) -> None:
    """Collective. Register the global set, if that has not been done, and the given sets."""
    if not _registry:
        world = current_session().world
        number = next(_starts)
        global_process_set.ranks = list(range(world.size))
        group = world.duplicate("horovod" if number == 1 else f"horovod {number}")
        _registry[0] = _Registered([global_process_set], Negotiator(group))
    for process_set in map(_as_set, process_sets):
        existing_id = _find(process_set.ranks)
        if existing_id is None:
            add_process_set(process_set)
        else:
            process_set.process_set_id = existing_id
            _registry[existing_id].sets.append(process_set)


def stop() -> None:
    for number in list(_registry):
        _forget(number)


def _forget(number: int) -> None:
    for process_set in _registry.pop(number).sets:
        process_set.process_set_id = 0 if process_set is global_process_set else None


def _as_set(given: ProcessSet | Iterable[int]) -> ProcessSet:
    return given if isinstance(given, ProcessSet) else ProcessSet(given)


def _find(ranks: list[int]) -> int | None:
    """Return the id of the registered set that has these ranks, if there is one."""
    return next((n for n, entry in _registry.items() if entry.sets[0].ranks == ranks), None)


def require_initialized() -> None:
    if not _registry:
        raise BadValue("Horovod has not been initialized.\nCall hvd.init() first.")


def negotiator_if_included(process_set: ProcessSet) -> Negotiator | None:
    """Return the set's negotiator, or None if this rank is outside the set."""
    require_initialized()
    if not isinstance(process_set, ProcessSet):
        raise BadValue(
            f"process_set is {process_set!r}.\nGive a hvd.ProcessSet, as from hvd.add_process_set."
        )
    if process_set.process_set_id is None:
        raise BadValue(
            f"The process set of ranks {process_set.ranks} was never added, or has been removed.\n"
            "Give it to hvd.init(process_sets=[...]) or hvd.add_process_set, on every rank."
        )
    return _registry[process_set.process_set_id].negotiator


def negotiator_of(process_set: ProcessSet = global_process_set) -> Negotiator:
    """Return the set's negotiator, or raise if this rank is outside the set."""
    if not (negotiator := negotiator_if_included(process_set)):
        raise BadValue(
            f"Rank {current_session().rank} is not in the process set of ranks "
            f"{process_set.ranks}.\nPut the call under `if process_set.included():`."
        )
    return negotiator


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a set. Every rank of the job must call this, also those outside the set."""
    everyone = negotiator_of()
    process_set = _as_set(process_set)
    world = everyone.group
    ranks = process_set.ranks
    if len(set(ranks) & set(range(world.size))) < len(ranks):
        raise BadValue(
            f"A process set cannot have the ranks {ranks}.\n"
            f"Give ranks from 0 to {world.size - 1}, each once."
        )
    if (existing_id := _find(ranks)) is not None:
        raise BadValue(
            f"Process set {existing_id} has the ranks {ranks} already.\n"
            "Use that one, or remove it first."
        )

    def job() -> Negotiator | None:
        name = f"horovod set {next(_additions)}"
        return Negotiator(world.subgroup(name, ranks)) if world.rank in ranks else None

    negotiator = everyone.call("", Terms("add_process_set", f"(ranks {ranks})"), job)
    free_id = next(number for number in itertools.count() if number not in _registry)
    process_set.process_set_id = free_id
    _registry[free_id] = _Registered([process_set], negotiator)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Remove a set. Every rank of the job must call this.

    Returns False for the global set, and for one that is not registered.
    """
    everyone = negotiator_of()
    if isinstance(process_set, ProcessSet) and not process_set.process_set_id:
        return False
    if negotiator := negotiator_if_included(process_set):
        negotiator.finish_requests()
    everyone.call("", Terms("remove_process_set", f"(ranks {process_set.ranks})"), lambda: None)
    if negotiator:
        negotiator.close()
    assert process_set.process_set_id
    _forget(process_set.process_set_id)
    return True
