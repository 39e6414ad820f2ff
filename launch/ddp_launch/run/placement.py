"""Decides how many ranks each host gets."""

from collections.abc import Collection

from ddp_watchdog.launch.hosts import Slots
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import counted


def room_on(
    hosts: list[Slots], ranks: int, per_host: int | None, left_out: Collection[str]
) -> dict[str, int]:
    """Return how many of the ranks each host could take."""
    kept = (slots for slots in hosts if slots.host not in left_out)
    return {slots.host: min(slots.count or ranks, per_host or ranks) for slots in kept}


def place(
    ranks: int, hosts: list[Slots], per_host: int | None, left_out: Collection[str] = ()
) -> dict[str, int]:
    """Fill each host to `per_host`, or without that, spread the ranks evenly."""
    room = room_on(hosts, ranks, per_host, left_out)
    if sum(room.values()) < ranks:
        raise UsageError(
            f"The hosts have room for {counted(sum(room.values()), 'rank')}, not {ranks}.\n"
            "Lower -n, or give more hosts or more ranks for each."
        )
    placed = dict.fromkeys(room, 0)
    left = ranks
    while left:
        for host in room:
            taken = min(room[host] - placed[host], per_host or 1, left)
            placed[host] += taken
            left -= taken
    return {host: count for host, count in placed.items() if count}
