"""Which ranks hold the lock of a window that another rank waits for."""

from collections import defaultdict
from typing import NamedTuple

from ddp_watchdog.model.evidence import ANY, Call, JobSnapshot, RankSnapshot

_LOCKS = ("win_lock", "win_lock_all")
_UNLOCKS = ("win_unlock", "win_unlock_all")
# Some MPIs return from a lock at once, and take it in the first of these that needs it.
_NEED_A_LOCK = (
    *(f"win_{r}{op}" for op in ("put", "get", "accumulate") for r in ("", "r")),
    *("win_flush", "win_fetch_and_op", "win_compare_and_swap"),
)


class LockWait(NamedTuple):
    """The lock that a rank has asked for, and each holder's call that stands in its way."""

    wanted: Call
    holders: dict[int, Call]


def find_lock_waits(job: JobSnapshot) -> dict[int, LockWait]:
    """Return each waiting rank's lock and its holders. A lock no longer on record is missed."""
    if not any(call.op.startswith("win_") for rank in job.ranks.values() for call in rank.waits):
        return {}
    wanted: dict[int, Call] = {}
    held: dict[str, list[tuple[int, Call]]] = defaultdict(list)
    for number, rank in job.ranks.items():
        locks = _open_locks(rank)
        if awaited := _awaited(rank, locks):
            wanted[number] = awaited
        # Of two ranks that both wait under one lock, it is unknown which has it.
        for lock in filter(lambda lock: lock is not awaited, locks):
            held[lock.comm].append((number, lock))
    waits = {
        number: LockWait(
            lock, {n: h for n, h in held[lock.comm] if n != number and _conflicts(h, lock)}
        )
        for number, lock in wanted.items()
    }
    return {number: wait for number, wait in waits.items() if wait.holders}


def _open_locks(rank: RankSnapshot) -> list[Call]:
    """List the locks that the rank has asked for and not yet released, the latest last."""
    locks: dict[tuple[str, int], Call] = {}
    waits = {call.started for call in rank.waits}
    for call in rank.recent:
        if call.op in _LOCKS and call.comm:
            locks[call.comm, call.peer] = call
        elif call.op in _UNLOCKS and call.started not in waits:
            locks.pop((call.comm, call.peer), None)
    return list(locks.values())


def _awaited(rank: RankSnapshot, locks: list[Call]) -> Call | None:
    for call in rank.waits:
        if call.op in (*_LOCKS, *_UNLOCKS):
            return next((x for x in locks if (x.comm, x.peer) == (call.comm, call.peer)), None)
        if call.op.startswith(_NEED_A_LOCK) and locks:
            return locks[-1]
    return None


def _conflicts(held: Call, wanted: Call) -> bool:
    same_target = held.peer == wanted.peer or ANY in (held.peer, wanted.peer)
    return same_target and "exclusive" in (held.arguments, wanted.arguments)
