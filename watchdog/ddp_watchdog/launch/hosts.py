"""Reads the lists of hosts that users give to a launcher."""

import contextlib
import itertools
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ddp_watchdog.model.errors import UsageError

_HOST = re.compile(r"(\w[\w.@-]*)(?:(?::|\s+slots=)([1-9]\d*))?(?:\s+\w[\w-]*=\S+)*")


@dataclass(frozen=True)
class Slots:
    """A host, and the most ranks that it may get."""

    host: str
    count: int | None = None  # None for no limit


def short_name(host: str) -> str:
    """Drop the user and the domain, about which a launcher and a host may disagree."""
    name = host.rpartition("@")[2]
    return name if name.replace(".", "").isdecimal() else name.partition(".")[0]


def parse_hosts(entries: list[str], source: str) -> list[Slots]:
    """Read entries such as NAME:RANKS. A host that is listed again gets another slot."""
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
    """List the hosts in a user's mpirun command. What we cannot read is left to that launcher."""
    found: list[Slots] = []
    words: list[str] = []
    for word in mpirun:
        words += word.split("=", 1) if word.startswith("--") else [word]
    for option, value in itertools.pairwise(words):
        name = option.lstrip("-") if option.startswith("-") else ""
        with contextlib.suppress(UsageError):
            if name in ("H", "host", "hosts"):
                found += parse_hosts(value.split(","), option)
            elif name in ("hostfile", "machinefile", "default-hostfile", "f"):
                found += read_hostfile(Path(value))
    return list(dict.fromkeys(slots.host for slots in found))


def is_this_host(host: str) -> bool:
    return short_name(host) in (short_name(socket.gethostname()), "localhost", "127.0.0.1")
