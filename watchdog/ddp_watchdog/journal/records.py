"""Reads the records that ranks keep beside their journals. Ranks themselves never import it."""

from pathlib import Path
from typing import TypeVar

from ddp_watchdog.journal.exit_record import read_dump
from ddp_watchdog.journal.folder import Identity, JournalFolder
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.records import decode

T = TypeVar("T")


def read_record(path: Path, kind: type[T]) -> T | None:
    """Return None for a file that is missing or damaged."""
    with ignoring(ValueError):
        return decode(text, kind) if (text := read_dump(path)) else None
    return None


def read_identities(folder: JournalFolder) -> list[Identity]:
    """Read the identity of each rank in the folder, in the order of their numbers."""
    found: list[Identity | None] = []
    with ignoring(OSError):
        found = [read_record(path, Identity) for path in folder.path.glob("*.identity")]
    return sorted(filter(None, found), key=lambda identity: identity.rank)
