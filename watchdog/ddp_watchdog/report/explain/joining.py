"""Explains a job whose ranks did not get through `init_process_group` or MPI_Init."""

from ddp_watchdog.diagnosis.joining import find_failed_repeat
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Call, Place
from ddp_watchdog.model.frames import place_text
from ddp_watchdog.report.explain.common import Explanation, lost_connections, waiters, waiting_line
from ddp_watchdog.report.phrases import (
    capitalised,
    counted,
    describe_disagreement,
    name_ranks,
)

_FROM_THE_LAUNCHER = (
    "Leave out rank= and world_size=, so that the launcher's RANK and WORLD_SIZE hold."
)


def failed_to_join(conclusion: Conclusion, call: Call) -> Explanation | None:
    """For a verdict about that call which names no late rank. None if there is nothing to add."""
    job, verdict = conclusion.job, conclusion.verdict
    if not verdict.culprits and (repeat := find_failed_repeat(job, call)):
        return _failed_again(conclusion, repeat)
    if not (place := Place.of(call)):
        return None
    places = {n: p for n, r in sorted(job.ranks.items()) for c in r.waits if (p := Place.of(c))}
    line = waiting_line(conclusion, (*verdict.culprits, *places)[0]) if places else call.site
    where = "init_process_group" + (f" at {place_text(line)}" if line else "")
    absent = set(range(place.size)) - {each.rank for each in places.values()}
    evidence = [f"{capitalised(name_ranks(absent))} never came."] if absent else []
    evidence += waiters(conclusion)
    if verdict.culprits:
        return Explanation(
            f"mismatch: {_wrong_places(places, place, job.size)}, in {where}.",
            evidence,
            [_FROM_THE_LAUNCHER],
        )
    if not absent:
        return None
    return Explanation(
        f"undecided: the world has {counted(place.size, 'rank')}, and only "
        f"{name_ranks({p.rank for p in places.values()})} came to {where}.",
        evidence,
        [
            "Check that the world size is the number of processes, that no two have the same rank, "
            "and that every host has started.",
            "If other hosts did start, give their run folders to `ddp report` with this one.",
        ],
    )


def _failed_again(conclusion: Conclusion, repeat: Call) -> Explanation:
    where = "init_process_group" + (f" at {place_text(repeat.site)}" if repeat.site else "")
    return Explanation(
        f"undecided: no rank was late, but making the default group again failed, in {where}.",
        [*lost_connections(conclusion), *waiters(conclusion)],
        [
            "The store still holds the addresses of the earlier group. Keep one default group "
            "for the whole run, or give each a store of its own: "
            'store=dist.PrefixStore("round-2", store).'
        ],
    )


def _wrong_places(places: dict[int, Place], odd: Place, started: int) -> str:
    if len({place.size for place in places.values()}) > 1:
        sizes = {rank: f"a world size of {place.size}" for rank, place in places.items()}
        return describe_disagreement(sizes, "gave")
    if len(twins := [rank for rank, place in places.items() if place.rank == odd.rank]) > 1:
        return f"rank {odd.rank} was given more than once, by the launcher's {name_ranks(twins)}"
    return f"the world size is {odd.size}, but the launcher started only {counted(started, 'rank')}"
