"""Subsets of the ranks. Each has a communicator of its own, and matches its own calls."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

from ddp.horovod.errors import BadValue
from ddp.horovod.negotiation import Negotiator
from ddp.session import current_session

_starts, _additions = itertools.count(1), itertools.count(1)  # no two groups may share a name


class ProcessSet:
    """Some ranks, for `init(process_sets=...)` or `add_process_set`."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        ranks = list(ranks_or_comm) if isinstance(ranks_or_comm, Iterable) else None
        if ranks is None or not all(isinstance(rank, Integral) for rank in ranks):
            raise BadValue(
                f"ProcessSet got {ranks_or_comm!r}.\nGive a list of ranks, such as [0, 2]."
            )
        self.ranks = sorted(map(int, ranks))
        self.process_set_id: int | None = None

    def size(self) -> int | None:
        """None unless the set is registered, as for `rank` and `included`."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This rank's place in the set."""
        return None if self.process_set_id is None else negotiator(self).group.rank

    def included(self) -> bool | None:
        return None if self.process_set_id is None else current_session().rank in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


@dataclass
class _Registered:
    sets: list[ProcessSet]  # all with the same ranks
    talks: Negotiator | None  # None outside the set


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0
_registry: dict[int, _Registered] = {}


def is_initialized() -> bool:
    return bool(_registry)


def start(process_sets: Iterable[ProcessSet | Iterable[int]]) -> None:
    """Collective."""
    if not _registry:
        world, number = current_session().world, next(_starts)
        global_process_set.ranks = list(range(world.size))
        group = world.duplicate("horovod" + f" {number}" * (number > 1))
        _registry[0] = _Registered([global_process_set], Negotiator(group))
    for process_set in map(_as_set, process_sets):
        if (number_of_twin := _find(process_set.ranks)) is None:
            add_process_set(process_set)
        else:
            process_set.process_set_id = number_of_twin
            _registry[number_of_twin].sets.append(process_set)


def stop() -> None:
    for number in list(_registry):
        _forget(number)


def _forget(number: int) -> None:
    for process_set in _registry.pop(number).sets:
        process_set.process_set_id = 0 if process_set is global_process_set else None


def _as_set(given: ProcessSet | Iterable[int]) -> ProcessSet:
    return given if isinstance(given, ProcessSet) else ProcessSet(given)


def _find(ranks: list[int]) -> int | None:
    return next((n for n, entry in _registry.items() if entry.sets[0].ranks == ranks), None)


def negotiator_if_included(process_set: ProcessSet) -> Negotiator | None:
    if not _registry:
        raise BadValue("Horovod has not been initialized.\nCall hvd.init() first.")
    if not isinstance(process_set, ProcessSet):
        raise BadValue(
            f"process_set is {process_set!r}.\nGive a hvd.ProcessSet, as from hvd.add_process_set."
        )
    if process_set.process_set_id is None:
        raise BadValue(
            f"The process set of ranks {process_set.ranks} was never added, or has been removed.\n"
            "Give it to hvd.init(process_sets=[...]) or hvd.add_process_set, on every rank."
        )
    return _registry[process_set.process_set_id].talks


def negotiator(process_set: ProcessSet = global_process_set) -> Negotiator:
    if not (talks := negotiator_if_included(process_set)):
        raise BadValue(
            f"Rank {current_session().rank} is not in the process set of ranks "
            f"{process_set.ranks}.\nPut the call under `if process_set.included():`."
        )
    return talks


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Every rank of the job must call it, also those outside the set."""
    everyone, process_set = negotiator(), _as_set(process_set)
    world, ranks = everyone.group, process_set.ranks
    if len(set(ranks) & set(range(world.size))) < len(ranks):
        raise BadValue(
            f"A process set cannot have the ranks {ranks}.\n"
            f"Give ranks from 0 to {world.size - 1}, each once."
        )
    if (twin := _find(ranks)) is not None:
        raise BadValue(
            f"Process set {twin} has the ranks {ranks} already.\nUse that one, or remove it first."
        )

    def job() -> Negotiator | None:
        name = f"horovod set {next(_additions)}"
        return Negotiator(world.subgroup(name, ranks)) if world.rank in ranks else None

    talks = everyone.call("", ["add_process_set", f"(ranks {ranks})", None], job)
    process_set.process_set_id = number = next(n for n in itertools.count() if n not in _registry)
    _registry[number] = _Registered([process_set], talks)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Every rank of the job must call it. False for the global set, and one that is not there."""
    everyone = negotiator()
    if isinstance(process_set, ProcessSet) and not process_set.process_set_id:
        return False
    if talks := negotiator_if_included(process_set):
        talks.finish_requests()
    everyone.call("", ["remove_process_set", f"(ranks {process_set.ranks})", None], lambda: None)
    if talks:
        talks.close()
    assert process_set.process_set_id
    _forget(process_set.process_set_id)
    return True
