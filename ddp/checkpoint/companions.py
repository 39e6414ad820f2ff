"""Keeps another host's copies of the files that belong with the checkpoints up to date.

Such a file either grows at its end, as the metrics do, or is replaced as a whole.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.files import replacing


class Change(NamedTuple):
    """The content of a file from `start` to its end."""

    name: str
    start: int
    content: memoryview


class CompanionReader:
    """Reads what is new in some files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        # Each file stays open, so that the one which replaces it cannot get its inode.
        self._open: dict[Path, BinaryIO] = {}

    def changes(self) -> list[Change]:
        found = []
        for path in filter(Path.exists, self._paths):
            file = self._open.get(path)
            if not (file and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
                file = self._open[path] = path.open("rb", buffering=0)
            start = file.tell()
            if content := file.read():
                found.append(Change(path.name, start, memoryview(content)))
        return found


def apply_changes(changes: Iterable[Change], folder: Path) -> None:
    for name, start, content in changes:
        if start:
            with (folder / name).open("ab") as file:
                file.write(content)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as aside:
                aside.write_bytes(content)


def remove_copies(names: Iterable[str], folder: Path) -> None:
    for name in names:
        with ignoring(OSError):
            (folder / name).unlink()
