"""Which hosts a job may use, and how many ranks each gets."""

import contextlib
import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import counted

_HOST = re.compile(r"(\w[\w.@-]*)(?:(?::|\s+slots=)([1-9]\d*))?(?:\s+\w[\w-]*=\S+)*")


@dataclass(frozen=True)
class Slots:
    """A host, and the most ranks that it may get."""

    host: str
    count: int | None = None  # None for no limit


def short_name(host: str) -> str:
    """A launcher and a host may disagree about its domain."""
    name = host.rpartition("@")[2]
    return name if name.replace(".", "").isdecimal() else name.partition(".")[0]


def parse_hosts(entries: list[str], source: str) -> list[Slots]:
    """A host that is listed again gets another slot, as with mpirun."""
    counts: dict[str, list[int | None]] = {}
    for entry in filter(None, (entry.partition("#")[0].strip() for entry in entries)):
        if not (match := _HOST.fullmatch(entry)):
            raise UsageError(f"{source} has {entry!r}.\nWrite each host as NAME or NAME:RANKS.")
        counts.setdefault(match[1], []).append(int(match[2]) if match[2] else None)
    if not counts:
        raise UsageError(f"{source} names no host.\nWrite each host as NAME or NAME:RANKS.")
    return [
        Slots(host, None if each == [None] else sum(count or 1 for count in each))
        for host, each in counts.items()
    ]


def read_hostfile(path: Path) -> list[Slots]:
    try:
        return parse_hosts(path.read_text(errors="replace").splitlines(), str(path))
    except OSError as error:
        raise UsageError(f"Cannot read the host file {path}: {error.strerror}.") from None


def hosts_named_in(mpirun: Sequence[str]) -> list[str]:
    """By the options of a user's own command. What we cannot read is left to that launcher."""
    found: list[Slots] = []
    words = [piece for word in mpirun for piece in word.split("=", word.startswith("--"))]
    for option, value in itertools.pairwise(words):
        name = option.lstrip("-") if option.startswith("-") else ""
        with contextlib.suppress(UsageError):
            if name in ("H", "host", "hosts"):
                found += parse_hosts(value.split(","), option)
            elif name in ("hostfile", "machinefile", "default-hostfile", "f"):
                found += read_hostfile(Path(value))
    return list(dict.fromkeys(slots.host for slots in found))


def place(
    ranks: int, hosts: list[Slots], per_host: int | None, left_out: Collection[str] = ()
) -> dict[str, int]:
    """Fill each host to `per_host`, or without that, spread the ranks evenly."""
    room = {
        slots.host: min(slots.count or ranks, per_host or ranks)
        for slots in hosts
        if slots.host not in left_out
    }
    if sum(room.values()) < ranks:
        raise UsageError(
            f"The hosts have room for {counted(sum(room.values()), 'rank')}, not {ranks}.\n"
            "Lower -n, or give more hosts or more ranks for each."
        )
    placed, left = dict.fromkeys(room, 0), ranks
    while left:
        for host in room:
            taken = min(room[host] - placed[host], per_host or 1, left)
            placed[host] += taken
            left -= taken
    return {host: count for host, count in placed.items() if count}
